//! `--jobs`: a row for each attempt, from which anyone can work out the figures again.

use std::path::Path;

use super::Comparison;
use crate::cli::output::inert;
use crate::model::{Ppm, Time};
use crate::sim::replay::Fate;

const HEADER: [&str; 13] = [
    "run",
    "job",
    "user",
    "queue",
    "gpus",
    "time_limit",
    "submit",
    "attempt",
    "start",
    "end",
    "nodes",
    "why",
    "lost",
];

/// A job that was refused or is stuck has a last row without a start.
pub fn write(file: &Path, comparison: &Comparison<'_>) -> csv::Result<()> {
    let seconds = |micros: u64| Ppm(micros).to_string();
    let mut out = csv::Writer::from_path(file)?;
    out.write_record(HEADER)?;
    for replay in &comparison.replays {
        let mut stints: Vec<_> = replay.run.stints.iter().collect();
        stints.sort_by_key(|stint| stint.job);
        let mut stints = stints.into_iter().peekable();
        for (at, (job, record)) in comparison.setup.jobs.iter().zip(&replay.run.jobs).enumerate() {
            let mut row = |gpus: Ppm, attempt: [String; 6]| {
                let names = [replay.name.as_str(), &job.name, &job.user, &record.queue].map(inert);
                let limit = comparison.setup.time_limits.of(job).map(|limit| seconds(limit.0));
                let asked = [gpus.to_string(), limit.unwrap_or_default(), seconds(job.submit.0)];
                out.write_record(names.iter().chain(&asked).chain(&attempt))
            };
            while let Some(stint) = stints.next_if(|stint| stint.job == at) {
                let [start, end] = [stint.start, stint.end].map(|Time(micros)| seconds(micros));
                let (nodes, why) = (inert(&stint.nodes.join("|")), stint.why.as_str().into());
                row(stint.gpus, [stint.attempt.to_string(), start, end, nodes, why, seconds(stint.lost.0)])?;
            }
            let why = match record.fate {
                Fate::Refused(_) => "refused",
                Fate::Stuck => "stuck",
                Fate::Completed | Fate::TimedOut => continue,
            };
            row(job.shape.least_gpus(), ["", "", "", "", why, ""].map(Into::into))?;
        }
    }
    Ok(out.flush()?)
}
