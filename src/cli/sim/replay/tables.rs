//! The figures as tables for people, in a terminal or on the page.

use std::collections::BTreeMap;
use std::io;

use super::Comparison;
use crate::cli::output::{self, or_blank};
use crate::sim::replay::{Figures, SIZES, Waits};

/// A label, and each run's waits under it.
pub type Group<'a> = (String, Vec<Option<&'a Waits>>);

/// To two or three digits: `45s`, `12.5m`, `3.2h`, `11.0d`.
pub fn length(seconds: f64) -> String {
    let units = [(172_800.0, 86_400.0, "d"), (3_600.0, 3_600.0, "h"), (60.0, 60.0, "m")];
    match units.into_iter().find(|(least, ..)| seconds >= *least) {
        Some((_, size, unit)) => format!("{:.1}{unit}", seconds / size),
        None => format!("{seconds:.0}s"),
    }
}

fn percent(part: f64) -> String {
    format!("{:.1}%", 100.0 * part)
}

/// A header, and a row for each figure with a column for each run. Rows of nothing are left out.
pub fn summary(comparison: &Comparison<'_>) -> Vec<Vec<String>> {
    fn if_any(count: usize) -> Option<String> {
        (count > 0).then(|| count.to_string())
    }
    type Row = (&'static str, fn(&Figures) -> Option<String>);
    let rows: [Row; 23] = [
        ("Jobs", |it| Some(it.jobs.to_string())),
        ("Completed", |it| Some(it.completed.to_string())),
        ("Timed out", |it| if_any(it.timed_out)),
        ("Refused", |it| if_any(it.refused)),
        ("Stuck", |it| if_any(it.stuck)),
        ("Jobs lost", |it| Some(it.audit.jobs_lost.to_string())),
        ("Placed on nodes that were down", |it| Some(it.audit.placed_on_down_nodes.to_string())),
        ("Mean wait", |it| it.waits.mean().map(length)),
        ("95th percentile wait", |it| it.waits.percentile(95).map(length)),
        ("Longest wait", |it| it.waits.max().map(length)),
        ("Utilization", |it| Some(percent(it.utilization))),
        ("Utilization while jobs arrive", |it| it.utilization_while_arriving.map(percent)),
        ("Fairness (Jain's index)", |it| it.fairness.map(|index| format!("{index:.3}"))),
        ("Preemptions", |it| Some(it.preemptions.to_string())),
        ("Attempts ended by faults", |it| if_any(it.interruptions)),
        ("GPU-hours", |it| Some(format!("{:.1}", it.gpu_hours))),
        ("GPU-hours lost", |it| Some(format!("{:.1} ({:.2}%)", it.lost_gpu_hours(), it.lost_percent()))),
        ("Starts estimated", |it| {
            if_any(it.estimates.asked)
                .map(|all| format!("{} of {all}", it.estimates.asked - it.estimates.unanswered))
        }),
        ("Estimates: median error", |it| it.estimates.absolute.percentile(50).map(length)),
        ("Estimates: median error by limits alone", |it| {
            it.estimates_by_limits.absolute.percentile(50).map(length)
        }),
        ("Estimates: mean error", |it| it.estimates.absolute.mean().map(length)),
        ("Estimates: 90th percentile error", |it| it.estimates.absolute.percentile(90).map(length)),
        ("Estimates: started no later", |it| it.estimates.kept.map(percent)),
    ];
    let replays = || comparison.replays.iter();
    let header = ["Run".into()].into_iter().chain(replays().map(|replay| replay.name.clone())).collect();
    let rows = rows.into_iter().filter(|(_, cell)| replays().any(|replay| cell(&replay.figures).is_some()));
    let rows = rows.map(|(label, cell)| {
        [label.into()].into_iter().chain(replays().map(|replay| or_blank(cell(&replay.figures)))).collect()
    });
    [header].into_iter().chain(rows).collect()
}

/// The sizes that some job has.
pub fn by_size<'a>(comparison: &'a Comparison<'_>) -> Vec<Group<'a>> {
    let groups = SIZES.iter().enumerate().map(|(class, label)| {
        let waits = comparison.replays.iter().map(|replay| &replay.figures.waits_by_size[class]);
        (label.to_string(), waits.map(|it| (it.count() > 0).then_some(it)).collect::<Vec<_>>())
    });
    groups.filter(|(_, waits)| waits.iter().any(Option::is_some)).collect()
}

/// The queues or the users of any run.
pub fn by_name<'a>(
    comparison: &'a Comparison<'_>,
    of: fn(&Figures) -> &BTreeMap<String, Waits>,
) -> Vec<Group<'a>> {
    let mut groups = BTreeMap::new();
    for (at, replay) in comparison.replays.iter().enumerate() {
        for (name, waits) in of(&replay.figures) {
            let none = || vec![None; comparison.replays.len()];
            groups.entry(name.to_string()).or_insert_with(none)[at] = Some(waits);
        }
    }
    groups.into_iter().collect()
}

/// A header, and a row for each group and run.
pub fn waits(comparison: &Comparison<'_>, by: &str, groups: &[Group<'_>]) -> Vec<Vec<String>> {
    let mut rows = vec![[by, "Run", "Jobs", "Mean wait", "p50", "p95", "Longest"].map(Into::into).to_vec()];
    for (label, waits) in groups {
        for (replay, waits) in
            comparison.replays.iter().zip(waits).filter_map(|(run, it)| Some((run, (*it)?)))
        {
            let lengths = [waits.mean(), waits.percentile(50), waits.percentile(95), waits.max()];
            let names = [label.clone(), replay.name.clone(), waits.count().to_string()];
            rows.push(names.into_iter().chain(lengths.map(|it| or_blank(it.map(length)))).collect());
        }
    }
    rows
}

pub fn print(comparison: &Comparison<'_>) -> io::Result<()> {
    output::table(summary(comparison))?;
    for (by, groups) in
        [("GPUs", by_size(comparison)), ("Queue", by_name(comparison, |it| &it.waits_by_queue))]
    {
        if groups.len() > 1 {
            output::line("")?;
            output::table(waits(comparison, by, &groups))?;
        }
    }
    Ok(())
}
