//! What a job's owner asks to be told.

use std::collections::BTreeSet;

use super::{api, within};
use crate::model::{Invalid, Name, Notify, NotifyOn, Recipient, limits};

/// Whether `text` is a plain mail address, or the part of one before its `@`. Quotes and comments are left
/// out, and so are `%` and `!`, with which some servers relay a mail to another domain.
pub fn is_plain_address(text: &str) -> bool {
    let is_made_of = |part: &str, marks: &str| {
        part.split('.').all(|word| {
            !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
        })
    };
    match text.split_once('@') {
        Some((local, domain)) => local.len() <= 64 && is_made_of(local, "_-+'") && is_made_of(domain, "-"),
        None => text.len() <= 64 && is_made_of(text, "_-+'"),
    }
}

fn recipient_from(text: &str) -> Result<Recipient, Invalid> {
    let text = Name::parse("notify-to", text.trim())?;
    match text.strip_prefix("chat:") {
        Some(name) => Name::parse("the chat's name", name).map(Recipient::Chat),
        None if is_plain_address(&text) => Ok(Recipient::Mail(text)),
        // It is not quoted, since a webhook's address is a secret.
        None if text.contains("://") => Err(Invalid::new(
            "notify-to",
            "cannot be a URL; ask an admin to list the webhook, and write chat:NAME",
        )),
        None => {
            Err(Invalid::value("notify-to", &text, "is not a recipient; write ada@example.org or chat:NAME"))
        }
    }
}

fn events_from(text: &str) -> Result<Vec<NotifyOn>, Invalid> {
    Ok(match text.trim().to_lowercase().as_str() {
        "start" | "started" | "begin" => vec![NotifyOn::Start],
        "end" | "ended" => vec![NotifyOn::End],
        "fail" | "failed" => vec![NotifyOn::Fail],
        "preempt" | "preempted" => vec![NotifyOn::Preempt],
        "all" => NotifyOn::ALL.into(),
        "none" => Vec::new(),
        _ => {
            return Err(Invalid::value(
                "notify",
                text,
                "is unknown; write start, end, fail, preempt, all or none",
            ));
        }
    })
}

/// The recipients are as the user wrote them. The server completes them, and checks that they are allowed.
pub(super) fn notify_from(call: &api::SubmitJobRequest) -> Result<Option<Box<Notify>>, Invalid> {
    within("the number of recipients", call.notify_to.len(), 0, limits::RECIPIENTS)?;
    let to = call.notify_to.iter().map(|text| recipient_from(text)).collect::<Result<Vec<_>, _>>()?;
    let mut on = BTreeSet::new();
    for text in &call.notify {
        on.extend(events_from(text)?);
    }
    if call.notify.is_empty() && !to.is_empty() {
        on.insert(NotifyOn::End);
    }
    Ok((!on.is_empty()).then(|| Box::new(Notify { on: on.into_iter().collect(), to })))
}
