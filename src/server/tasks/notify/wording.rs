//! The words of a mail and of a chat message.

use jiff::tz::TimeZone;
use serde_json::{Value, json};

use super::Message;
use crate::config::ChatFormat;
use crate::input;
use crate::model::{ArrayReport, News, Notification, Outcome, Span, count};

/// Discord takes 2,000 characters, and the last lines need some.
const CHAT_BYTES: usize = 1_700;

/// Sets off what a user has written.
type Quote = fn(&str) -> String;

fn in_quotes(text: &str) -> String {
    format!("\"{text}\"")
}

/// As code, which chats do not format. Slack reads links and mentions even there, so their marks are replaced.
fn as_code(text: &str) -> String {
    let harmless = |c| match c {
        '`' => '\'',
        '<' => '\u{2039}',
        '>' => '\u{203a}',
        '@' => '\u{ff20}',
        ':' => '\u{a789}',
        other => other,
    };
    format!("`{}`", text.chars().map(harmless).collect::<String>())
}

fn ending(outcome: Outcome, exit_code: Option<u8>) -> String {
    match (outcome, exit_code) {
        (Outcome::Failed, Some(code @ 1..)) => format!("failed with code {code}"),
        (Outcome::TimedOut, _) => "timed out".into(),
        (Outcome::Cancelled | Outcome::Preempted, _) => format!("was {}", outcome.as_str()),
        _ => outcome.as_str().into(),
    }
}

fn counts(report: &ArrayReport) -> String {
    let all = [(report.succeeded, "succeeded"), (report.failed, "failed"), (report.cancelled, "cancelled")];
    let parts: Vec<_> =
        all.iter().filter(|(jobs, _)| *jobs > 0).map(|(jobs, how)| format!("{jobs} {how}")).collect();
    parts.join(", ")
}

fn headline(notification: &Notification, quote: Quote) -> String {
    let Notification { id, array_size, name, news, .. } = notification;
    let what = match (news, array_size) {
        (News::Started, None) => "started".into(),
        (News::Started, Some(size)) => format!("started, with {}", count(size, "job")),
        (News::Preempted, None) => "was preempted, and is queued again".into(),
        (News::Preempted, Some(_)) => "had its first job preempted".into(),
        (News::Quiet(span), _) => format!("has made no progress for {span}, and may have hung"),
        (News::Hung, _) => "hung, and starts again".into(),
        (News::Ended { outcome, exit_code, ran }, _) => {
            let ran = ran.map(|ran| format!(" after {}", Span::secs(ran.as_millis().div_ceil(1_000))));
            ending(*outcome, *exit_code) + &ran.unwrap_or_default()
        }
        (News::ArrayEnded(report), _) => format!("ended: {}", counts(report)),
    };
    let name = name.as_ref().map(|name| format!(" {}", quote(name))).unwrap_or_default();
    format!("{} {id}{name} {what}", if array_size.is_some() { "Array" } else { "Job" })
}

/// An array's failures, what to do about a hang, and whether later notifications were dropped.
fn details(notification: &Notification) -> Vec<String> {
    let (id, mut lines) = (notification.id, Vec::new());
    if let News::ArrayEnded(report) = &notification.news {
        let named = report.failures.iter();
        lines.extend(named.map(|it| format!("  {id}_{} {}", it.index, ending(it.outcome, it.exit_code))));
        if let more @ 1.. = (report.failed as usize).saturating_sub(report.failures.len()) {
            lines.push(format!("  and {more} more, which `gpulease show {id}` names"));
        }
    }
    match notification.news {
        News::Quiet(_) => lines.extend([
            format!("  It runs on, and holds its GPUs. `gpulease logs {id} --tail 20` shows its last output."),
            format!("  If it has hung, `gpulease requeue {id}` starts it again. A job with --stall needs no such help."),
        ]),
        News::Hung => lines.push(format!(
            "  You need not act. `gpulease show {id}` compares its ranks, and `gpulease logs {id}` has the evidence."
        )),
        _ => {}
    }
    if notification.dropped_after > 0 {
        let dropped = count(notification.dropped_after, "later notification");
        lines.push(format!("Too many were waiting, so {dropped} could not be kept; see `gpulease history`"));
    }
    lines
}

/// The subject and the body.
pub(super) fn mail(message: &Message, zone: &TimeZone) -> (String, String) {
    let subject = match &message.notifications[..] {
        [only] => headline(only, in_quotes),
        all => format!("{} about jobs of {}", count(all.len(), "notification"), message.user),
    };
    let mut lines = Vec::new();
    for notification in &message.notifications {
        let time = input::date(notification.unix_ms - notification.unix_ms % 1_000, zone);
        lines.push(format!("{time}  {}", headline(notification, in_quotes)));
        lines.extend(notification.reason.iter().map(|reason| format!("  {reason}")));
        lines.extend(details(notification));
    }
    let id = message.notifications[0].id;
    lines.push(format!(
        "\n{} asked for this mail when submitting. `gpulease show {id}` and `gpulease logs {id}` say more.\n",
        message.user
    ));
    // A mail program would decode what follows "=?", and so show text that nobody has checked.
    (format!("[gpulease] {}", subject.replace("=?", "= ?")), lines.join("\n"))
}

pub(super) fn chat(message: &Message, format: ChatFormat) -> Value {
    let user = as_code(&message.user);
    let lines = message.notifications.iter().flat_map(|notification| {
        [format!("{user}: {}", headline(notification, as_code))].into_iter().chain(details(notification))
    });
    let (mut lines, mut text) = (lines.peekable(), String::new());
    while let Some(line) = lines.next_if(|line| text.len() + line.len() < CHAT_BYTES) {
        text += &(line + "\n");
    }
    if let more @ 1.. = lines.count() {
        text += &format!("and {}; see `gpulease history`", count(more, "more line"));
    }
    match format {
        ChatFormat::Slack => json!({"text": text.trim_end()}),
        ChatFormat::Discord => json!({"content": text.trim_end(), "allowed_mentions": {"parse": []}}),
    }
}
