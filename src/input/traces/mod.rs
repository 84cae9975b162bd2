//! Traces of jobs and of faults, for the simulator. A trace's format is told by its columns.

mod faults;
mod history;
mod sacct;
mod tables;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

pub use faults::{Faults, parse_fault_log, parse_faults};

use super::table::{self, Column, Row};
use super::{FileError, Source, amounts};
use crate::model::{Invalid, Mib, MilliCpus, Span, Time, Trace, TracedJob, limits};
use crate::wire::{self, api, within};

const USER: Column = &["user", "user_name", "username"];
const NEVER_RAN: &str = "never ran";
/// A time from the start of a trace is never this large, so it must be Unix time.
const LEAST_UNIX_TIME: Span = limits::SIM_SPAN;

/// Reads and checks a whole trace of jobs.
pub fn parse_trace(source: &Source) -> Result<Trace, FileError> {
    let mut jobs = Jobs::default();
    let has = |columns: &[Column]| table::count_columns(source, columns);
    let read = if history::is_json(&source.text) {
        history::read
    } else if has(&tables::HELIOS) == tables::HELIOS.len() {
        tables::read_helios
    } else if has(&sacct::SIGNS) >= 2 && has(&tables::PLAIN) < tables::PLAIN.len() {
        sacct::read
    } else if has(&tables::OPENB) > 0 && has(&[tables::SUBMIT]) == 0 {
        tables::read_openb
    } else {
        tables::read_plain
    };
    read(source, &mut jobs)?;
    jobs.finish().map_err(|problem| FileError::new(&source.path, problem))
}

/// When a job was submitted.
#[derive(Clone, Copy)]
enum Moment {
    AfterStart(Span),
    /// From 1970.
    Wall(Span),
}

/// The Unix time of a date and time, in milliseconds. Without an offset, it is in the local time zone.
pub fn wall_time(field: &str, text: &str) -> Result<u64, Invalid> {
    // Only with the year first does a date with slashes parse, and then it is not ambiguous.
    let dashed = text.replacen('/', "-", 2);
    let local = || dashed.parse::<DateTime>().and_then(|time| TimeZone::system().to_timestamp(time));
    let time = dashed.parse::<Timestamp>().or_else(|_| local()).ok();
    time.and_then(|time| u64::try_from(time.as_millisecond()).ok()).ok_or_else(|| {
        Invalid::value(field, text, "is not a date; write it like 2025-03-01T09:00 or 2025-03-01T09:00:00Z")
    })
}

fn moment(field: &str, text: &str) -> Result<Moment, Invalid> {
    if text.contains(['/', ':']) || text.matches('-').count() > 1 {
        return wall_time(field, text).map(|unix_ms| Moment::Wall(Span::millis(unix_ms)));
    }
    match seconds(field, text)? {
        span if span <= LEAST_UNIX_TIME => Ok(Moment::AfterStart(span)),
        span if Timestamp::from_millisecond(span.as_millis() as i64).is_ok() => Ok(Moment::Wall(span)),
        _ => Err(Invalid::value(field, text, "is too large; write seconds, not milliseconds")),
    }
}

/// `90`, `1h30m` or `01:30:00`.
fn seconds(field: &str, text: &str) -> Result<Span, Invalid> {
    match text.contains(':') {
        true => amounts::time_limit(field, text),
        false => amounts::duration(field, &table::with_point(text))
            .or_else(|invalid| whole_seconds(field, text).map_err(|_| invalid)),
    }
}

/// For formats that count whole seconds, where `1.234` can only be a spreadsheet's thousands.
fn whole_seconds(field: &str, text: &str) -> Result<Span, Invalid> {
    amounts::whole(field, text).map(Span::secs)
}

/// The cell of a column that no row may leave empty.
fn needed<T>(
    row: &Row<'_>,
    column: Column,
    parse: fn(&str, &str) -> Result<T, Invalid>,
) -> Result<T, Invalid> {
    row.parse(column, parse)?.ok_or_else(|| Invalid::new(column[0], "is empty"))
}

/// One job as a file gives it.
struct TraceEntry<'a> {
    submit: Moment,
    run: Span,
    request: api::Request,
    user: Option<&'a str>,
    queue: Option<&'a str>,
    class: Option<&'a str>,
}

/// What a whole job has, over all its nodes.
struct Totals {
    nodes: u64,
    gpus: u64,
    cpus: MilliCpus,
    memory: Mib,
}

/// The jobs that have been read so far.
#[derive(Default)]
struct Jobs {
    trace: Trace,
    is_dated: Option<bool>,
}

impl Jobs {
    fn skip(&mut self, why: &'static str) {
        *self.trace.skipped.entry(why).or_default() += 1;
    }

    /// Every node of a job gets the same, so what does not divide is rounded up.
    fn divide(&mut self, totals: Totals) -> Result<api::Request, Invalid> {
        let nodes = within("nodes", totals.nodes.max(1), 1, limits::NODES_PER_LEASE.into())?;
        self.trace.rounded_up += usize::from(!totals.gpus.is_multiple_of(nodes));
        let each = |total: u64| Some(total.div_ceil(nodes)).filter(|&amount| amount > 0);
        Ok(api::Request {
            nodes: Some(nodes as u32),
            gpus: Some(totals.gpus.div_ceil(nodes) as f64),
            cpu_milli: each(totals.cpus.0),
            memory_mib: each(totals.memory.0),
            ..api::Request::default()
        })
    }

    fn add(&mut self, mut entry: TraceEntry<'_>) -> Result<(), Invalid> {
        let number = within("the number of jobs", self.trace.jobs.len() + 1, 1, limits::SIM_JOBS)?;
        let (submit, is_dated) = match entry.submit {
            Moment::AfterStart(span) => (within("submit", span, Span(0), limits::SIM_SPAN)?, false),
            Moment::Wall(span) => (span, true),
        };
        if *self.is_dated.get_or_insert(is_dated) != is_dated {
            return Err(Invalid::new("submit", "mixes dates with times from the start; use one form"));
        }
        // Even a job that names nothing ran on something.
        if entry.request.gpus == Some(0.0) && entry.request.memory_mib.is_none() {
            entry.request.cpu_milli.get_or_insert(1_000);
        }
        // All but the user is read as a live cluster reads it, so that a name means the same in both.
        let (queue, class) = (entry.queue.map(Into::into), entry.class.map(Into::into));
        let request = wire::request_from(&api::Request { queue, class, ..entry.request })?;
        self.trace.jobs.push(TracedJob {
            name: request.name.unwrap_or_else(|| number.to_string().as_str().into()),
            user: crate::model::UserName::parse("user", entry.user.unwrap_or("user").trim())?,
            submit: Time(submit.0),
            run: within("the run time", entry.run, Span(0), limits::MAX_TERM)?,
            shape: request.shape,
            priority: request.priority,
            time_limit: request.time_limit,
            queue: request.queue,
            class: request.class,
        });
        Ok(())
    }

    fn finish(self) -> Result<Trace, String> {
        let Jobs { mut trace, is_dated } = self;
        trace.jobs.sort_by_key(|job| job.submit);
        let (Some(first), Some(last)) = (trace.jobs.first(), trace.jobs.last()) else {
            return Err("has no job that ran".into());
        };
        if last.submit - first.submit > limits::SIM_SPAN {
            let (first, last, most) = (&first.name, &last.name, limits::SIM_SPAN);
            return Err(format!("has more than {most} between jobs {first} and {last}; check their dates"));
        }
        if is_dated == Some(true) {
            let start = first.submit;
            trace.start_unix_ms = Some(Span(start.0).as_millis());
            trace.jobs.iter_mut().for_each(|job| job.submit = Time((job.submit - start).0));
        }
        Ok(trace)
    }
}
