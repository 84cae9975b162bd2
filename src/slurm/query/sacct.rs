//! `sacct`: live jobs, joined with the history.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::args::{Args, Syntax};
use super::format::report::Report;
use super::format::times;
use super::ids::{self, CALLS_AT_ONCE, JobName};
use super::job::{Job, state_named};
use super::sacct_fields::{FIELDS, Row};
use super::squeue::Filter;
use super::{print, quoted, steps};
use crate::client::{self, Client, every_page};
use crate::slurm::options::values;
use crate::slurm::{Failure, Invocation, Outcome};
use crate::wire::api::{self, ListHistoryRequest};

const USUAL: &str = "jobid,jobname,partition,account,alloccpus,state,exitcode";
const BRIEF: &str = "jobid,state,exitcode";
const LONG: &str = "jobid,jobidraw,jobname,partition,maxvmsize,maxvmsizenode,maxvmsizetask,avevmsize,maxrss,\
    maxrssnode,maxrsstask,averss,maxpages,maxpagesnode,maxpagestask,avepages,mincpu,mincpunode,mincputask,avecpu,\
    ntasks,alloccpus,elapsed,state,exitcode,avecpufreq,reqcpufreqmin,reqcpufreqmax,reqcpufreqgov,reqmem,\
    consumedenergy,maxdiskread,maxdiskreadnode,maxdiskreadtask,avediskread,maxdiskwrite,maxdiskwritenode,\
    maxdiskwritetask,avediskwrite,reqtres,alloctres,tresusageinave,tresusageinmax,tresusageinmaxnode,\
    tresusageinmaxtask,tresusageinmin,tresusageinminnode,tresusageinmintask,tresusageintot,tresusageoutmax,\
    tresusageoutmaxnode,tresusageoutmaxtask,tresusageoutave,tresusageouttot";

pub const SYNTAX: Syntax = Syntax {
    name: "sacct",
    purpose: "Lists jobs, also those that have ended",
    options: "a/allusers A/account/accounts= array b/brief delimiter= D/duplicates e/helpformat E/endtime= federation \
        h/help i/nnodes= I/ncpus= j/jobs= k/timelimit-min= K/timelimit-max= local l/long L/allclusters \
        M/clusters/cluster= n/noheader noconvert N/nodelist= name= o/format/fields= p/parsable P/parsable2 q/qos= \
        r/partition= s/state= S/starttime= T/truncate u/user/uid= units= v/verbose W/wckey/wckeys= X/allocations",
    refused: &[
        ("json yaml", "`gpulease history --json` prints JSON"),
        ("B/batch-script env-vars", "the history keeps no scripts and no variables"),
        ("c/completion f/file=", "there is no file of completed jobs"),
        ("g/gid/group= x/associations= F/flags= C/constraints= R/reason=", "jobs cannot be chosen by that"),
        ("whole-hetjob?", "there are no heterogeneous jobs"),
    ],
    variables: &[],
};

pub struct Query {
    named: Vec<JobName>,
    filter: Filter,
    is_for_all: bool,
    states: Vec<String>,
    window: RangeInclusive<u64>,
    node_counts: RangeInclusive<u64>,
    cpu_counts: RangeInclusive<u64>,
    time_limits: RangeInclusive<u64>,
    report: Report<Row>,
    unit: Option<char>,
    with_steps: bool,
    with_duplicates: bool,
    unfolds_arrays: bool,
    truncates: bool,
}

fn fatal(problem: String) -> Failure {
    Failure::bare(format!("sacct: fatal: {problem}"))
}

fn counts(args: &Args, name: &str) -> Result<RangeInclusive<u64>, Failure> {
    let Some(text) = args.value(name) else { return Ok(0..=u64::MAX) };
    let invalid =
        || Failure::new(format!("invalid range for --{name}: {}; write it like 2 or 2-4", quoted(text)));
    values::node_count(text).map(|(least, most)| least.into()..=most.into()).ok_or_else(invalid)
}

fn time_limits(args: &Args) -> Result<RangeInclusive<u64>, Failure> {
    let read = |text| match values::time_limit(text) {
        Some(limit) => Ok(limit.map_or(u64::MAX, |limit| limit.as_millis() / 1_000)),
        None => Err(Failure::new(format!("Invalid time limit: {}", quoted(text)))),
    };
    let least = args.value("timelimit-min").map(read).transpose()?;
    // The least alone means exactly that.
    let most = args.value("timelimit-max").map(read).transpose()?.or(least);
    Ok(least.unwrap_or(0)..=most.unwrap_or(u64::MAX))
}

/// Slurm's defaults depend on whether jobs and states are named. An end that means now is left open, so that
/// a clock that is behind the leader's hides no job.
fn window(args: &Args) -> Result<RangeInclusive<u64>, Failure> {
    let given = |name| args.value(name).map(times::parse).transpose();
    let (start, end) = (given("starttime")?, given("endtime")?);
    let end = end.or(start.filter(|_| args.has("state"))).filter(|end| *end < times::now());
    let usual_start = match () {
        _ if args.has("jobs") => 0,
        _ if args.has("state") => times::now(),
        _ => times::midnight(),
    };
    match start.unwrap_or(usual_start)..=end.unwrap_or(u64::MAX) {
        window if window.is_empty() => {
            let (start, end) = (times::moment(*window.start()), times::moment(*window.end()));
            Err(Failure::new(format!("Start time ({start}) requested is after end time ({end}).")))
        }
        window => Ok(window),
    }
}

impl Query {
    pub fn parse(args: &Args) -> Result<Query, Failure> {
        args.refuse_operands_after(0)?;
        let sets = [("brief", BRIEF), ("long", LONG)].into_iter().filter(|(name, _)| args.has(name));
        let chosen: Vec<_> = sets.map(|(_, fields)| fields).chain(args.values("format")).collect();
        let format = match chosen.is_empty() {
            true => std::env::var("SACCT_FORMAT").unwrap_or(USUAL.into()),
            false => chosen.join(","),
        };
        let state = |text: &String| {
            state_named(text).ok_or_else(|| fatal(format!("unrecognized job state value '{}'", quoted(text))))
        };
        let unit = |text: &str| {
            let unit = text
                .chars()
                .next()
                .map(|unit| unit.to_ascii_uppercase())
                .filter(|unit| "KMGTP".contains(*unit));
            unit.ok_or_else(|| fatal("Invalid unit type; write K, M, G, T or P".into()))
        };
        Ok(Query {
            named: JobName::parse_all(args.values("jobs"))
                .map_err(|text| fatal(format!("Bad job/step specified: {}", quoted(text))))?,
            filter: Filter::parse(args)?,
            is_for_all: args.has("allusers"),
            states: args.list("state").iter().map(state).collect::<Result<_, _>>()?,
            window: window(args)?,
            node_counts: counts(args, "nnodes")?,
            cpu_counts: counts(args, "ncpus")?,
            time_limits: time_limits(args)?,
            report: Report::parse(FIELDS, &format, args)?,
            unit: args.value("units").map(unit).transpose()?,
            with_steps: !args.has("allocations"),
            with_duplicates: args.has("duplicates"),
            unfolds_arrays: args.has("array"),
            truncates: args.has("truncate"),
        })
    }

    pub async fn run(&self, call: &Invocation) -> Outcome {
        let (client, is_partial) = (call.client()?, Cell::new(false));
        let mut users = if self.is_for_all { Vec::new() } else { self.filter.users(&client).await? };
        if users.is_empty() && !self.is_for_all && self.named.is_empty() {
            let caller = client.who_am_i().await?;
            users.extend((caller.role != "admin").then_some(caller.user));
        }
        let jobs = self.jobs(&client, &users, &is_partial).await?;
        let is_picked = self.named.iter().any(|name| name.indexes.is_some());
        let mut rows = Vec::new();
        for (job, was_requeued) in self.records(jobs, self.unfolds_arrays || is_picked) {
            let row = Row { job, step: None, was_requeued, unit: self.unit };
            if self.admits(&row, &users) {
                rows.push(self.truncated(row));
            }
        }
        if self.with_steps {
            rows = self.with_steps(&client, rows).await?;
        }
        if is_partial.get() {
            call.note("warning: the leader is still copying the history, so jobs may be missing");
        }
        print(self.report.lines(&rows))
    }

    /// For each job, what the history and the ledger have of it, by the number of the attempt.
    async fn jobs(
        &self,
        client: &Client,
        users: &[String],
        is_partial: &Cell<bool>,
    ) -> client::Result<Vec<Vec<Job>>> {
        // The ledger is read first, so a job that ends meanwhile is in at least one of the two.
        let live = match self.named.is_empty() {
            true => ids::jobs_of(client, users, true).await?,
            false => ids::named_jobs(client, &self.named).await?,
        };
        let since = ListHistoryRequest {
            since_unix_ms: Some(self.window.start().saturating_mul(1_000)),
            ..Default::default()
        };
        let is_known =
            |id| !self.with_duplicates && live.iter().any(|job| job.lease.id == id && job.array().is_none());
        let mut ids: Vec<_> = self.named.iter().map(|name| name.id).filter(|id| !is_known(*id)).collect();
        ids.sort_unstable();
        ids.dedup();
        let searches: Vec<_> = match users {
            _ if !self.named.is_empty() => {
                let by_id = ids.iter().map(|&id| ListHistoryRequest { id: Some(id), ..since.clone() });
                by_id
                    .chain(ids.iter().map(|&id| ListHistoryRequest { array: Some(id), ..since.clone() }))
                    .collect()
            }
            [] => vec![since],
            users => users
                .iter()
                .map(|user| ListHistoryRequest { user: Some(user.clone()), ..since.clone() })
                .collect(),
        };
        let searches = stream::iter(&searches).map(|search| ended(client, search, is_partial));
        let past: Vec<_> = searches.buffered(CALLS_AT_ONCE).try_collect().await?;
        let mut by_id = BTreeMap::<_, BTreeMap<_, _>>::new();
        for job in past.into_iter().flatten().filter_map(Job::new).chain(live) {
            if self.named.is_empty() || self.named.iter().any(|name| name.names(&job)) {
                // A job that waits again comes after the attempt that it has had.
                let place = (
                    job.lease.attempt + u32::from(job.started().is_none()),
                    job.lease.ended_unix_ms.unwrap_or(u64::MAX),
                );
                by_id.entry(job.lease.id).or_default().insert(place, job);
            }
        }
        Ok(by_id.into_values().map(|records| records.into_values().collect()).collect())
    }

    /// The newest record of each job, after its earlier ones for `--duplicates`. Each says whether it was requeued.
    fn records(&self, jobs: Vec<Vec<Job>>, unfolds_arrays: bool) -> Vec<(Job, bool)> {
        let (mut records, mut newest) = (Vec::new(), Vec::new());
        for mut of_one in jobs {
            let Some(last) = of_one.pop() else { continue };
            if self.with_duplicates {
                let is_recorded = |number| of_one.iter().any(|job| job.lease.attempt == number);
                let earlier = last
                    .details
                    .past
                    .iter()
                    .filter(|it| it.number <= last.restarts() && !is_recorded(it.number));
                records.extend(earlier.map(|attempt| (as_of(&last, attempt), true)));
                records.extend(of_one.into_iter().map(|job| (job, false)));
            }
            newest.push(last);
        }
        let newest = if unfolds_arrays { newest } else { Job::fold_arrays(newest) };
        records.extend(newest.into_iter().map(|job| (job, false)));
        records.sort_by_key(|(job, _)| (job.lease.id, job.started().unwrap_or(u64::MAX)));
        records
    }

    fn admits(&self, row: &Row, users: &[String]) -> bool {
        let job = &row.job;
        let overlaps = |from: Option<u64>, until: Option<u64>| {
            from.is_some_and(|from| from <= *self.window.end())
                && until.is_none_or(|until| until >= *self.window.start())
        };
        let was_in = |state: &String| match state.as_str() {
            "PENDING" if *self.window.end() == u64::MAX && *self.window.start() == 0 => job.is_pending(),
            "RUNNING" if *self.window.end() == u64::MAX && *self.window.start() == 0 => job.is_active(),
            "PENDING" => {
                overlaps(Some(job.submitted()), job.started().or(job.ended()).map(|it| it.saturating_sub(1)))
            }
            "RUNNING" => overlaps(job.started(), job.ended().map(|it| it.saturating_sub(1))),
            state => state == row.state() && job.ended().is_some_and(|ended| self.window.contains(&ended)),
        };
        let is_in_window = match self.states.is_empty() {
            true => overlaps(Some(job.submitted()), job.ended()),
            false => self.states.iter().any(was_in),
        };
        is_in_window
            && self.filter.admits(job, users)
            && self.node_counts.contains(&job.node_count())
            && self.cpu_counts.contains(&job.cpus())
            && self.time_limits.contains(&job.time_limit().unwrap_or(u64::MAX))
    }

    /// For `--truncate`: counts only the time within the window.
    fn truncated(&self, mut row: Row) -> Row {
        if self.truncates {
            let [start, end] = [self.window.start(), self.window.end()].map(|it| it.saturating_mul(1_000));
            let lease = &mut row.job.lease;
            lease.started_unix_ms = lease.started_unix_ms.map(|ms| ms.clamp(start, end));
            lease.ended_unix_ms =
                lease.ended_unix_ms.or((end < u64::MAX).then_some(end)).map(|ms| ms.min(end));
        }
        row
    }

    /// Puts the rows of each job's steps after its own. Of a job that has ended, only the script is left.
    async fn with_steps(&self, client: &Client, rows: Vec<Row>) -> client::Result<Vec<Row>> {
        let steps_of = async |row: Row| {
            let steps = steps::of_job(client, &row.job, &self.named).await?;
            let of_step = |step| Row { job: row.job.clone(), step: Some(step), ..row };
            let steps: Vec<_> = steps.into_iter().map(of_step).collect();
            client::Result::Ok([row].into_iter().chain(steps))
        };
        let rows: Vec<_> = stream::iter(rows).map(steps_of).buffered(CALLS_AT_ONCE).try_collect().await?;
        Ok(rows.into_iter().flatten().collect())
    }
}

async fn ended(
    client: &Client,
    search: &ListHistoryRequest,
    is_partial: &Cell<bool>,
) -> client::Result<Vec<api::Lease>> {
    every_page(|page| async move {
        let found = client.history(ListHistoryRequest { page, ..search.clone() }).await?;
        is_partial.set(is_partial.get() || found.is_partial);
        Ok((found.jobs, found.next_page))
    })
    .await
}

/// The job as it was at the end of an earlier attempt.
fn as_of(job: &Job, attempt: &api::Attempt) -> Job {
    let charges = || job.details.charges.iter().filter(|charge| charge.attempt == attempt.number);
    let started = charges().map(|charge| charge.began_unix_ms).min().unwrap_or(job.lease.submitted_unix_ms);
    let mut earlier = job.clone();
    earlier.lease = api::Lease {
        status: api::LeaseStatus::Ended.into(),
        outcome: api::Outcome::Cancelled.into(),
        attempt: attempt.number,
        slices: attempt
            .nodes
            .iter()
            .map(|node| api::Slice { node: node.clone(), ..Default::default() })
            .collect(),
        started_unix_ms: Some(started),
        ended_unix_ms: Some(started + charges().map(|charge| charge.run_ms).sum::<u64>()),
        ..earlier.lease
    };
    (earlier.details.exit_code, earlier.details.used) = (attempt.exit_code, None);
    earlier
}
