//! The rows of `show` on goodput, hangs, restarts and spares.

use crate::cli::output::{self, joined, or_blank};
use crate::model::{Span, count};
use crate::wire::api::{self, Lease};

type Row = (&'static str, String);

/// `--json` has the rest of each.
const STRETCHES: usize = 12;
const RANKS: usize = 8;
const NODES: usize = 8;

/// "97.3%". It is left out for a job on one node that has lost no time, where it says nothing.
pub fn goodput(lease: &Lease) -> Option<String> {
    let job = lease.job.as_ref()?;
    let is_telling = job.recovery.is_some() || job.timeline.as_ref()?.lost_ms() > 0;
    // Rounded down, so that only a job that has lost nothing has 100%.
    lease.goodput.filter(|_| is_telling).map(|part| format!("{:.1}%", (part * 1e3 + 1e-6).floor() / 10.0))
}

fn phase_in_words(phase: &str) -> &str {
    match phase {
        "kept" => "kept work",
        "redone" => "lost work",
        "restart" => "restarting",
        other => other,
    }
}

fn timeline_rows(timeline: &api::Timeline) -> Vec<Row> {
    let losses = timeline.losses().into_iter().filter(|(_, ms)| *ms > 0);
    let losses = losses.map(|(cause, ms)| format!("{} {}", phase_in_words(cause), output::elapsed(ms)));
    let earlier = timeline.stretches.len().saturating_sub(STRETCHES);
    let mut rows = vec![
        ("lost time", joined(losses, ", ")),
        ("timeline", or_blank((earlier > 0).then(|| format!("{earlier} earlier, which --json lists")))),
    ];
    rows.extend(timeline.stretches[earlier..].iter().map(|stretch| {
        let (from, length) = (output::when(stretch.from_unix_ms), output::elapsed(stretch.length_ms));
        ("timeline", format!("{from}  {:10}  {length}", phase_in_words(&stretch.phase)))
    }));
    rows
}

fn stall(stall: &api::Stall) -> String {
    let limit = stall.limit_ms.map_or("auto".into(), |ms| Span::millis(ms).to_string());
    limit + &or_blank(stall.start_ms.map(|ms| format!(", and {} for a start or a save", Span::millis(ms))))
}

fn some_of(names: impl ExactSizeIterator<Item = String>) -> String {
    let more = names.len().saturating_sub(NODES);
    joined(names.take(NODES), ", ") + &or_blank((more > 0).then(|| format!(" and {more} more")))
}

fn spares(recovery: &api::Recovery, is_at_work: bool) -> String {
    let ready = recovery.spares.iter().filter(|spare| spare.is_ready).count();
    let name = |spare: &api::Spare| spare.node.clone() + if spare.is_ready { "" } else { " (not ready)" };
    match (recovery.wanted_spares, recovery.spares.len()) {
        (0, _) => String::new(),
        (wanted, 0) if is_at_work => format!("0 of {wanted} ready: no other node is suitable"),
        (wanted, 0) => wanted.to_string(),
        (wanted, _) => format!("{ready} of {wanted} ready: {}", some_of(recovery.spares.iter().map(name))),
    }
}

fn hang_rows(hang: &api::Hang) -> Vec<Row> {
    let mut rows = vec![("last hang", format!("attempt {}: {}", hang.attempt, hang.diagnosis))];
    rows.extend(hang.ranks.iter().take(RANKS).map(|rank| {
        let facts = [
            Some(rank.state.clone()),
            rank.step.map(|step| format!("step {step}")),
            rank.collective.map(|collective| format!("collective {collective}")),
            rank.quiet_ms.map(|ms| format!("quiet for {}", output::elapsed(ms))),
            rank.frame.as_ref().map(|frame| format!("in {frame}")),
        ];
        (
            "evidence",
            format!("rank {} on {}: {}", rank.rank, rank.node, joined(facts.into_iter().flatten(), ", ")),
        )
    }));
    let has_more = hang.ranks.len() > RANKS;
    rows.push((
        "evidence",
        or_blank(has_more.then_some("--json has more ranks, and the attempt's log has all")),
    ));
    rows
}

fn recovery_rows(lease: &Lease, recovery: &api::Recovery) -> Vec<Row> {
    let times = |number: u32| or_blank((number > 0).then(|| count(number, "time")));
    let replaced = (recovery.replaced_nodes > 0).then(|| count(recovery.replaced_nodes, "node"));
    let slow_node = recovery.slow_node.as_ref().map(|slow| {
        let (step, usual) = (Span::millis(slow.step_ms), Span::millis(slow.usual_step_ms));
        format!("{}: {step} for a step, against {usual} on the others", slow.node)
    });
    let avoided =
        recovery.avoided.iter().map(|it| format!("{} for {}", it.node, output::elapsed(it.left_ms)));
    let kept = recovery.kept.as_ref().map(|kept| {
        format!("{}, for {} at most", some_of(kept.nodes.iter().cloned()), output::elapsed(kept.left_ms))
    });
    let is_at_work = kept.is_some() || lease.is_held();
    let mut rows = vec![
        ("keeps", or_blank(kept)),
        ("spares", spares(recovery, is_at_work)),
        ("last progress", or_blank(recovery.quiet_since_unix_ms.map(output::when))),
        ("slow node", or_blank(slow_node)),
        ("avoids", some_of(avoided)),
        ("restarted in place", times(recovery.restarts_in_place)),
        ("replaced", or_blank(replaced)),
        ("hung", times(recovery.hangs)),
    ];
    rows.extend(recovery.last_hang.iter().flat_map(hang_rows));
    rows
}

/// Those that are blank are not shown.
pub fn rows(lease: &Lease, job: &api::Job) -> Vec<Row> {
    let mut rows = vec![("stall", or_blank(job.stall.as_ref().map(stall)))];
    rows.extend(job.recovery.iter().flat_map(|recovery| recovery_rows(lease, recovery)));
    if let Some((goodput, timeline)) = goodput(lease).zip(job.timeline.as_ref()) {
        let since_start = output::elapsed(timeline.kept_ms + timeline.lost_ms());
        rows.push(("goodput", format!("{goodput} of {since_start}")));
        rows.extend((timeline.lost_ms() > 0).then(|| timeline_rows(timeline)).into_iter().flatten());
    }
    rows
}
