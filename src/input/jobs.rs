//! What people type about jobs: ids, arrays, dependencies and mounts.

use std::collections::BTreeSet;
use std::fmt;

use crate::model::{Invalid, limits};
use crate::wire::{api, check_mount};

/// `12`, or `12_3` for the job with index 3 of array 12.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct JobId {
    pub id: u64,
    pub index: Option<u32>,
}

impl JobId {
    pub fn parse(text: &str) -> Result<JobId, Invalid> {
        let (id, index) =
            text.trim().split_once('_').map_or((text.trim(), None), |(id, index)| (id, Some(index)));
        match (id.parse(), index.map(str::parse).transpose()) {
            (Ok(id), Ok(index)) => Ok(JobId { id, index }),
            _ => Err(Invalid::value(
                "the id",
                text,
                "is not one; write it like 12, or 12_3 for one job of an array",
            )),
        }
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.id)?;
        self.index.map_or(Ok(()), |index| write!(f, "_{index}"))
    }
}

/// One job or array, or some members of an array: `12`, `12_3` or `12_[3-9,15]`.
#[derive(Clone, Debug)]
pub enum JobRange {
    One(JobId),
    Members { array: u64, indexes: Vec<u32> },
}

impl JobRange {
    /// The job, or the array that the range is of.
    pub fn id(&self) -> u64 {
        match *self {
            JobRange::One(JobId { id, .. }) | JobRange::Members { array: id, .. } => id,
        }
    }

    /// The first id of an array includes all its jobs.
    pub fn includes(&self, lease: &api::Lease) -> bool {
        let index = lease.job.as_ref().filter(|job| job.array == Some(self.id())).map(api::Job::array_index);
        match self {
            JobRange::One(JobId { id, index: None }) => lease.id == *id || index.is_some(),
            JobRange::One(job) => index == job.index,
            JobRange::Members { indexes, .. } => {
                index.is_some_and(|index| indexes.binary_search(&index).is_ok())
            }
        }
    }

    pub fn parse(text: &str) -> Result<JobRange, Invalid> {
        let members = text.trim().strip_suffix(']').and_then(|rest| rest.split_once("_["));
        match members.and_then(|(array, indexes)| Some((array.parse().ok()?, indexes))) {
            Some((array, indexes)) => Ok(JobRange::Members { array, indexes: parse_array(indexes)?.0 }),
            None => JobId::parse(text).map(JobRange::One),
        }
    }
}

/// Whether `name` fits a pattern in which `*` stands for any text.
pub fn fits(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = name.strip_prefix(start).and_then(|rest| rest.strip_suffix(end));
    between
        .and_then(|text| middle.split('*').try_fold(text, |text, part| Some(text.split_once(part)?.1)))
        .is_some()
}

/// Rising `indexes` in the form that [`parse_array`] reads: `1,3-5`.
pub fn index_list(indexes: &[u32]) -> String {
    let runs =
        indexes.chunk_by(|&before, &after| before.checked_add(1) == Some(after)).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
    runs.collect::<Vec<_>>().join(",")
}

/// The indexes of `0-99`, `1,3,8` or `0-15:4`, rising, and the limit after a `%`.
pub fn parse_array(text: &str) -> Result<(Vec<u32>, Option<u32>), Invalid> {
    let bad = |problem: &str| {
        Invalid::value("array", text, format!("{problem}; write it like 0-99, 0-99%8, 0-15:4 or 1,3,8"))
    };
    let number =
        |part: &str| part.trim().parse::<u32>().map_err(|_| bad("has something that is not an index"));
    let (list, throttle) = text.split_once('%').map_or((text, None), |(list, most)| (list, Some(most)));
    let mut indexes = BTreeSet::new();
    for item in list.split(',') {
        let (range, step) = item.split_once(':').unwrap_or((item, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last, step) = (number(first)?, number(last)?, number(step)?);
        if first > last || step == 0 {
            return Err(bad("has a range that is empty"));
        }
        indexes.extend((first..=last).step_by(step as usize).take(limits::ARRAY_JOBS + 1));
        if indexes.len() > limits::ARRAY_JOBS {
            return Err(Invalid::value(
                "array",
                text,
                format!("has more jobs than the limit of {}", limits::ARRAY_JOBS),
            ));
        }
    }
    match throttle.map(number).transpose()? {
        Some(0) => Err(bad("would run none at a time")),
        throttle => Ok((indexes.into_iter().collect(), throttle)),
    }
}

/// One thing that a job waits for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Awaited {
    /// As in [`api::Dependency`].
    pub condition: &'static str,
    pub job: JobId,
    pub delay_minutes: u32,
}

/// A job's dependencies.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct After {
    pub all: Vec<Awaited>,
    /// Any one of them is enough.
    pub needs_one: bool,
}

impl After {
    /// `ok:12`, `any:12:13,notok:14`, `start:12+30`, `each:12`, `singleton`, or alternatives such as `ok:12?ok:13`.
    /// Slurm's words will do too, such as `afterok:12`. An id without a word has the condition `usual`.
    pub fn parse(text: &str, usual: &'static str) -> Result<After, Invalid> {
        let bad = |problem: &str| Invalid::value("after", text, problem);
        let malformed = || {
            bad("is not a dependency; write it like ok:12, any:12, notok:12, start:12, each:12 or singleton")
        };
        if text.contains(',') && text.contains('?') {
            return Err(bad("has both , and ?; a job needs all of its dependencies, or any one"));
        }
        let (mut condition, mut all) = (usual, Vec::new());
        for item in text.to_lowercase().split([',', '?']).map(str::trim) {
            if item == "singleton" {
                all.push(Awaited {
                    condition: "singleton",
                    job: JobId { id: 0, index: None },
                    delay_minutes: 0,
                });
                continue;
            }
            let mut parts = item.split(':').peekable();
            if let Some(word) =
                parts.next_if(|_| item.contains(':') && !item.starts_with(|c: char| c.is_ascii_digit()))
            {
                condition = match word.replace(['-', '_'], "").trim() {
                    "ok" | "afterok" => "ok",
                    "any" | "afterany" => "any",
                    "notok" | "afternotok" => "notok",
                    "start" | "after" => "start",
                    "each" | "aftercorr" => "each",
                    _ => return Err(malformed()),
                };
            }
            for part in parts {
                let (id, delay) =
                    part.split_once('+').filter(|_| condition == "start").unwrap_or((part, "0"));
                let job = JobId::parse(id.trim_end_matches("_*")).map_err(|_| malformed())?;
                all.push(Awaited { condition, job, delay_minutes: delay.parse().map_err(|_| malformed())? });
            }
        }
        Ok(After { all, needs_one: text.contains('?') })
    }

    /// Whether it waits for all earlier jobs of its name.
    pub fn is_singleton(&self) -> bool {
        !self.needs_one && self.all.iter().any(|awaited| awaited.condition == "singleton")
    }
}

/// `USR1@5m`: that signal for every process, so long before the time limit.
pub fn parse_warning(text: &str) -> Result<api::Warning, Invalid> {
    let malformed = || Invalid::value("warn", text, "is not a signal and a time; write it like USR1@5m");
    let (signal, lead) = text.split_once('@').ok_or_else(malformed)?;
    Ok(api::Warning {
        signal: super::amounts::signal("warn", signal)? as u32,
        lead_ms: super::amounts::duration("warn", lead)?.as_millis(),
        ..api::Warning::default()
    })
}

/// How often `end`, `requeue` or `requeue:N` lets a job go on after its time limit.
pub fn parse_on_timeout(text: &str) -> Result<u32, Invalid> {
    match text.trim().to_lowercase().as_str() {
        "end" => Ok(0),
        "requeue" => Ok(limits::DEFAULT_CONTINUATIONS),
        other => other.strip_prefix("requeue:").and_then(|most| most.parse().ok()).ok_or_else(|| {
            Invalid::value(
                "on-timeout",
                text,
                "is unknown; write end, requeue, or requeue:20 for twenty times",
            )
        }),
    }
}

/// `SOURCE[:TARGET][:ro]`. A relative source is taken from the working directory.
pub fn parse_mount(text: &str) -> Result<api::Mount, Invalid> {
    let malformed = || Invalid::value("mount", text, "is not of the form SOURCE:TARGET or SOURCE:TARGET:ro");
    let (paths, read_only) = match text.rsplit_once(':') {
        Some((paths, "ro")) => (paths, true),
        Some((paths, "rw")) => (paths, false),
        _ => (text, false),
    };
    let (source, target) = match paths.split(':').collect::<Vec<_>>()[..] {
        [source] => (source, None),
        [source, target] => (source, Some(target)),
        _ => return Err(malformed()),
    };
    let source = std::path::absolute(source).map_err(|_| malformed())?.to_string_lossy().into_owned();
    let mount = api::Mount { target: target.unwrap_or(&source).into(), source, read_only };
    check_mount(&mount).map(|()| mount)
}

#[test]
fn a_star_stands_for_any_text() {
    let fitting = |pattern| ["train", "train-2", "pretrain", "a"].map(|name| fits(pattern, name));
    assert_eq!(fitting("train"), [true, false, false, false]);
    assert_eq!(fitting("train*"), [true, true, false, false]);
    assert_eq!(fitting("*r*n"), [true, false, true, false]);
    assert_eq!(fitting("a*a"), [false; 4]);
}
