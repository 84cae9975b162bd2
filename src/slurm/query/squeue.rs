//! `squeue`: the jobs that wait or run, or their steps.

use std::time::Duration;

use futures_util::{StreamExt, stream};

use super::args::{Args, Syntax};
use super::format::listing::Listing;
use super::format::times;
use super::ids::{self, CALLS_AT_ONCE, JobName};
use super::job::{Job, all_states, state_named};
use super::squeue_fields::{OF_JOBS, OF_STEPS, OfJob, OfStep};
use super::{allows, failed_to_load, print, quoted, repeat, steps};
use crate::client::{self, Client};
use crate::slurm::{CLUSTER, Failure, Invocation, Outcome};

const USUAL: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";
const WITH_START: &str = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R";
const ONLY_STATE: &str = "%.18i %.2t";
const STEPS: &str = "%.15i %.8j %.9P %.8u %.9M %N";
const LIVE: [&str; 4] = ["PENDING", "RUNNING", "CONFIGURING", "COMPLETING"];
/// Each expected start costs the leader a search.
const MOST_EXPECTED_STARTS: usize = 100;

pub const SYNTAX: Syntax = Syntax {
    name: "squeue",
    purpose: "Lists jobs",
    options: "A/account/accounts= a/all r/array array-unique federation h/noheader hide i/iterate= j/jobs/job? local \
        l/long M/clusters/cluster= me n/name= noconvert o/format= O/Format= only-job-state p/partition/partitions= \
        q/qos= sibling s/steps/step? S/sort= start t/states= u/user/users= v/verbose w/nodelist/nodes/node=",
    refused: &[
        ("json yaml", "`gpulease ls --json` prints JSON"),
        ("L/licenses=", "there are no licenses"),
        ("R/reservation=", "jobs do not name reservations"),
    ],
    variables: &[
        ("SQUEUE_ACCOUNT", "account"),
        ("SQUEUE_ARRAY", "array"),
        ("SQUEUE_FORMAT", "format"),
        ("SQUEUE_FORMAT2", "Format"),
        ("SQUEUE_NAMES", "name"),
        ("SQUEUE_PARTITION", "partition"),
        ("SQUEUE_QOS", "qos"),
        ("SQUEUE_SORT", "sort"),
        ("SQUEUE_STATES", "states"),
        ("SQUEUE_USERS", "user"),
    ],
};

/// The filters that `squeue`, `scancel` and `sacct` share. An empty one lets every job through.
#[derive(Default, PartialEq)]
pub struct Filter {
    pub accounts: Vec<String>,
    pub names: Vec<String>,
    pub nodes: Vec<String>,
    pub partitions: Vec<String>,
    pub qos: Vec<String>,
    pub wckeys: Vec<String>,
    pub users: Vec<String>,
    pub is_for_caller: bool,
}

impl Filter {
    pub fn parse(args: &Args) -> Result<Filter, Failure> {
        Ok(Filter {
            accounts: args.list("account"),
            names: args.list("name"),
            nodes: args.hosts("nodelist")?,
            partitions: args.list("partition"),
            qos: args.list("qos"),
            wckeys: args.list("wckey"),
            users: args.users("user"),
            is_for_caller: args.has("me"),
        })
    }

    /// Those of `--user`, or the owner of the token for `--me`.
    pub async fn users(&self, client: &Client) -> client::Result<Vec<String>> {
        Ok(if self.is_for_caller { vec![client.who_am_i().await?.user] } else { self.users.clone() })
    }

    pub fn admits(&self, job: &Job, users: &[String]) -> bool {
        allows(users, &job.lease.user)
            && allows(&self.accounts, job.account())
            && allows(&self.names, job.name())
            && allows(&self.partitions, &job.lease.queue)
            && allows(&self.qos, job.qos())
            && allows(&self.wckeys, job.note("wckey").unwrap_or_default())
            && job.is_on_any(&self.nodes)
    }
}

enum Rows {
    Jobs(Listing<OfJob>),
    Steps(Listing<OfStep>),
}

pub struct Query {
    named: Vec<JobName>,
    filter: Filter,
    states: Vec<String>,
    rows: Rows,
    unfolds_arrays: bool,
    interval: Option<Duration>,
    shows_time: bool,
    shows_cluster: bool,
}

fn states(args: &Args) -> Result<Vec<String>, Failure> {
    let read = |text: &String| {
        state_named(text).ok_or_else(|| {
            Failure::new(format!("Invalid job state specified: {}", quoted(text)))
                .and(format!("Valid job states include: {}", all_states().join(",")))
        })
    };
    match args.list("states") {
        given if given.iter().any(|state| state.eq_ignore_ascii_case("all")) => Ok(all_states()),
        given if !given.is_empty() => given.iter().map(read).collect(),
        _ if args.has("start") => Ok(vec!["PENDING".into()]),
        _ => Ok(LIVE.map(Into::into).into()),
    }
}

impl Query {
    pub fn parse(args: &Args) -> Result<Query, Failure> {
        // The value of `-j` and `-s` is optional, so one that stands apart arrives as an operand.
        args.refuse_operands_after((args.has("jobs") || args.has("steps")).into())?;
        let lists =
            args.values("jobs").chain(args.values("steps")).chain(args.operands.iter().map(String::as_str));
        let named = JobName::parse_all(lists)
            .map_err(|text| Failure::new(format!("Invalid job id: {}", quoted(text))))?;
        let rows = match () {
            _ if args.has("steps") => Rows::Steps(Listing::parse(OF_STEPS, args, STEPS, "P,i")?),
            _ if args.has("start") => Rows::Jobs(Listing::parse(OF_JOBS, args, WITH_START, "S")?),
            _ if args.has("long") => Rows::Jobs(Listing::parse(OF_JOBS, args, LONG, "P,t,-p")?),
            _ if args.has("only-job-state") => Rows::Jobs(Listing::parse(OF_JOBS, args, ONLY_STATE, "i")?),
            _ => Rows::Jobs(Listing::parse(OF_JOBS, args, USUAL, "P,t,-p")?),
        };
        Ok(Query {
            named,
            filter: Filter::parse(args)?,
            states: states(args)?,
            rows,
            unfolds_arrays: args.has("array") || args.has("array-unique"),
            interval: args.interval()?,
            shows_time: !args.has("noheader")
                && (args.has("long") || args.has("iterate") || args.has("verbose")),
            shows_cluster: !args.has("noheader") && args.has("clusters"),
        })
    }

    pub async fn run(&self, call: &Invocation) -> Outcome {
        let client = call.client()?;
        match &self.rows {
            Rows::Jobs(listing) => listing.report_unknown(call, "job"),
            Rows::Steps(listing) => listing.report_unknown(call, "job step"),
        }
        repeat(self.interval, async || {
            let jobs = self.jobs(&client).await?;
            let lines = match &self.rows {
                Rows::Jobs(listing) => {
                    let mut jobs = if self.unfolds_arrays { jobs } else { self.fold(jobs) };
                    if listing.sorts_by("Se") || listing.fields().any(|field| "Se".contains(field.0)) {
                        expect_starts(&client, &mut jobs).await;
                    }
                    listing.lines(&jobs, |value, job| value(job))
                }
                Rows::Steps(listing) => {
                    let steps =
                        steps::running(&client, &jobs, &self.named).await.map_err(failed_to_load("steps"))?;
                    listing.lines(&steps, |value, step| value(step))
                }
            };
            let cluster = self.shows_cluster.then(|| format!("CLUSTER: {CLUSTER}"));
            print(self.shows_time.then(times::heading).into_iter().chain(cluster).chain(lines))
        })
        .await
    }

    /// A single member that was asked for by its index is `12_3`, and not `12_[3]`.
    fn fold(&self, jobs: Vec<Job>) -> Vec<Job> {
        let is_picked = |job: &Job| self.named.iter().any(|name| name.indexes.is_some() && name.names(job));
        let mut jobs = Job::fold_arrays(jobs);
        for job in jobs.iter_mut().filter(|job| is_picked(job)) {
            job.members.take_if(|members| members.len() == 1);
        }
        jobs
    }

    async fn jobs(&self, client: &Client) -> Result<Vec<Job>, Failure> {
        let users = self.filter.users(client).await.map_err(failed_to_load("jobs"))?;
        let with_ended = self.states.iter().any(|state| !LIVE.contains(&state.as_str()));
        let jobs = match self.named.is_empty() {
            true => ids::jobs_of(client, &users, with_ended).await,
            false => ids::named_jobs(client, &self.named).await,
        };
        let mut jobs = jobs.map_err(failed_to_load("jobs"))?;
        jobs.retain(Job::is_recent);
        // Slurm fails only if a single id is given.
        if jobs.is_empty() && self.named.len() == 1 {
            return Err(Failure::bare("slurm_load_jobs error: Invalid job id specified"));
        }
        jobs.retain(|job| allows(&self.states, job.state()) && self.filter.admits(job, &users));
        Ok(jobs)
    }
}

pub async fn expect_starts(client: &Client, jobs: &mut [Job]) {
    let waiting =
        jobs.iter_mut().filter(|job| job.is_pending() && job.is_eligible()).take(MOST_EXPECTED_STARTS);
    let expect = async |job: &mut Job| {
        // A job without an estimate is listed all the same.
        let explanation = client.explain(job.lease.id).await.unwrap_or_default();
        job.expected_start = explanation.start_unix_ms.map(|ms| ms / 1_000);
    };
    stream::iter(waiting).for_each_concurrent(CALLS_AT_ONCE, expect).await;
}
