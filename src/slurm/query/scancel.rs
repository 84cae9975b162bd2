//! `scancel`: ends jobs or steps, or sends them a signal.

use std::io::{self, Write};

use futures_util::{StreamExt, stream};
use nix::sys::signal::Signal;

use super::args::{Args, Syntax};
use super::ids::{self, CALLS_AT_ONCE, JobName};
use super::job::{Job, state_named};
use super::quoted;
use super::squeue::Filter;
use crate::client::{self, Client, SignalTarget};
use crate::input::amounts;
use crate::model::RefusalKind;
use crate::slurm::{Failure, Invocation, Outcome, plain};

pub const SYNTAX: Syntax = Syntax {
    name: "scancel",
    purpose: "Cancels or signals jobs and steps",
    options: "A/account= b/batch ctld f/full H/hurry i/interactive M/clusters/cluster= me n/name/jobname= p/partition= \
        Q/quiet q/qos= s/signal= t/state= u/user= v/verbose w/nodelist= wckey=",
    refused: &[("R/reservation=", "jobs do not name reservations"), ("sibling=", "there is one cluster")],
    variables: &[
        ("SCANCEL_ACCOUNT", "account"),
        ("SCANCEL_BATCH", "batch"),
        ("SCANCEL_FULL", "full"),
        ("SCANCEL_INTERACTIVE", "interactive"),
        ("SCANCEL_NAME", "name"),
        ("SCANCEL_PARTITION", "partition"),
        ("SCANCEL_QOS", "qos"),
        ("SCANCEL_STATE", "state"),
        ("SCANCEL_USER", "user"),
        ("SCANCEL_VERBOSE", "verbose"),
        ("SCANCEL_WCKEY", "wckey"),
    ],
};

pub struct Query {
    named: Vec<JobName>,
    filter: Filter,
    states: Vec<String>,
    signal: Option<Signal>,
    is_for_script: bool,
    is_for_all_processes: bool,
    asks: bool,
    is_verbose: bool,
}

/// A job, with the whole of its array if `with_array` is set, or one of its steps.
struct Target {
    job: Job,
    with_array: bool,
    step: Option<String>,
}

impl Target {
    fn id(&self) -> String {
        let job = if self.with_array { self.job.lease.id.to_string() } else { self.job.id() };
        self.step.as_ref().map_or(job.clone(), |step| format!("{job}.{step}"))
    }
}

impl Query {
    pub fn parse(args: &Args) -> Result<Query, Failure> {
        let signal = |text: &str| {
            amounts::signal("", text)
                .map_err(|_| Failure::bare(format!("Unknown job signal: {}", quoted(text))))
        };
        let state = |text: &String| {
            state_named(text)
                .filter(|state| ["PENDING", "RUNNING", "SUSPENDED"].contains(&state.as_str()))
                .ok_or_else(|| {
                    Failure::bare(format!("Invalid job state specified: {}", quoted(text)))
                        .and_bare("Valid job states are PENDING, RUNNING, and SUSPENDED")
                })
        };
        // A variable may turn a switch off.
        let is_on = |name| {
            args.value(name).is_some_and(|it| !["false", "f", "0"].contains(&it.to_lowercase().as_str()))
        };
        // An empty filter, as from a variable that is not set, must not mean every job.
        let filters = ["account", "name", "nodelist", "partition", "qos", "state", "user", "wckey"];
        let is_blank = |text: &str| text.trim_matches([',', ' ', '\t', '\n']).is_empty();
        if let Some(name) = filters.into_iter().find(|name| args.values(name).any(is_blank)) {
            return Err(Failure::new(format!("--{name} is empty, so nothing was cancelled")));
        }
        let query = Query {
            signal: args.value("signal").map(signal).transpose()?,
            named: JobName::parse_all(args.operands.iter().map(String::as_str))
                .map_err(|text| Failure::new(format!("Invalid job id {}", quoted(text))))?,
            // A job's name may have commas, and here it is no list.
            filter: Filter { names: args.values("name").map(Into::into).collect(), ..Filter::parse(args)? },
            states: args.list("state").iter().map(state).collect::<Result<_, _>>()?,
            is_for_script: is_on("batch"),
            is_for_all_processes: is_on("full"),
            asks: is_on("interactive"),
            is_verbose: is_on("verbose") && !args.has("quiet"),
        };
        match query.named.is_empty() && !query.has_filter() {
            true => Err(Failure::new("No job identification provided")),
            false => Ok(query),
        }
    }

    fn has_filter(&self) -> bool {
        self.filter != Filter::default() || !self.states.is_empty()
    }

    fn ends_jobs(&self) -> bool {
        self.signal.is_none_or(|signal| signal == Signal::SIGKILL)
    }

    async fn targets(&self, call: &Invocation, client: &Client) -> Result<Vec<Target>, Failure> {
        let mut users = self.filter.users(client).await?;
        if users.is_empty() && self.named.is_empty() {
            let caller = client.who_am_i().await?;
            users.extend((caller.role != "admin").then_some(caller.user));
        }
        let is_chosen = |job: &Job| {
            let state = if job.is_pending() { "PENDING" } else { "RUNNING" };
            !job.has_ended() && self.filter.admits(job, &users) && super::allows(&self.states, state)
        };
        if self.named.is_empty() {
            let jobs = ids::jobs_of(client, &users, false).await?.into_iter().filter(is_chosen);
            return Ok(jobs.map(|job| Target { job, with_array: false, step: None }).collect());
        }
        let (jobs, mut targets) = (ids::named_jobs(client, &self.named).await?, Vec::new());
        for name in &self.named {
            let named = || jobs.iter().filter(|job| name.names(job));
            let first = named().find(|job| job.details.array == Some(job.lease.id));
            let is_whole =
                name.indexes.is_none() && name.step.is_none() && self.ends_jobs() && !self.has_filter();
            if self.is_verbose && !named().any(is_chosen) {
                call.note(format!("error: Kill job error on job id {name}: Invalid job id specified"));
            }
            let target =
                |job: &Job, with_array| Target { job: job.clone(), with_array, step: name.step.clone() };
            match first.filter(|_| is_whole) {
                Some(first) => targets.push(target(first, true)),
                None => targets.extend(named().filter(|job| is_chosen(job)).map(|job| target(job, false))),
            }
        }
        Ok(targets)
    }

    async fn act(&self, client: &Client, Target { job, with_array, step }: &Target) -> client::Result<()> {
        let number = self.signal.unwrap_or(Signal::SIGKILL) as u32;
        let receivers = match (step.as_deref().map(str::parse), step.as_deref()) {
            (Some(Ok(step)), _) if self.ends_jobs() => return client.cancel_step(&job.lease, step).await,
            (Some(Ok(step)), _) => vec![SignalTarget::Step(step)],
            (_, Some("batch" | "interactive")) if !self.ends_jobs() => vec![SignalTarget::Command],
            (_, Some("extern")) => Vec::new(),
            _ if self.signal.is_none() => return client.cancel(job.lease.id, *with_array).await.map(drop),
            _ if self.ends_jobs() => return client.cancel_now(job.lease.id, *with_array).await.map(drop),
            _ if self.is_for_script && !self.is_for_all_processes => vec![SignalTarget::Command],
            // The command of a job that did not come from Slurm's commands is all that it runs.
            _ if self.is_for_all_processes || job.note("ntasks").is_none() => {
                vec![SignalTarget::AllSteps, SignalTarget::CommandGroup]
            }
            _ => vec![SignalTarget::AllSteps],
        };
        for receiver in receivers {
            client.signal_job(&job.lease, receiver, number).await?;
        }
        Ok(())
    }

    fn is_confirmed(&self, target: &Target) -> io::Result<bool> {
        let verb = if self.ends_jobs() { "Cancel" } else { "Signal" };
        let (id, name, queue) = (target.id(), plain(target.job.name()), plain(&target.job.lease.queue));
        loop {
            write!(io::stdout(), "{verb} job_id={id} name={name} partition={queue} [y/n]? ")?;
            io::stdout().flush()?;
            let mut answer = String::new();
            match (io::stdin().read_line(&mut answer)?, answer.chars().next()) {
                (_, Some('y' | 'Y')) => return Ok(true),
                (0, _) | (_, Some('n' | 'N')) => return Ok(false),
                _ => {}
            }
        }
    }

    pub async fn run(&self, call: &Invocation) -> Outcome {
        let (client, mut targets) = (call.client()?, Vec::new());
        for target in self.targets(call, &client).await? {
            // Only a job that was named by itself is told that it cannot take a signal yet.
            let is_named = target.step.is_none() && target.job.array().is_none() && !self.named.is_empty();
            let is_skipped =
                target.job.is_pending() && (target.step.is_some() || !(self.ends_jobs() || is_named));
            if !is_skipped && (!self.asks || self.is_confirmed(&target)?) {
                targets.push(target);
            }
        }
        // Otherwise those that wait would start in the place of those that end.
        targets.sort_by_key(|target| !target.job.is_pending());
        let client = &client;
        let mut results = stream::iter(&targets)
            .map(|it| async move { (it, self.act(client, it).await) })
            .buffered(CALLS_AT_ONCE);
        let mut failure = None;
        while let Some((target, result)) = results.next().await {
            if self.is_verbose {
                let verb = if self.ends_jobs() { "Terminating" } else { "Signalling" };
                call.note(format!(
                    "{verb} {} {}",
                    if target.step.is_some() { "step" } else { "job" },
                    target.id()
                ));
            }
            let Err(error) = result else { continue };
            // The codes are the low bytes of Slurm's own error numbers.
            let (words, code) = match error.refusal() {
                Some(RefusalKind::NotFound | RefusalKind::Lost) => continue,
                Some(RefusalKind::Forbidden) => (format!("Access/permission denied: {error}"), 210),
                Some(RefusalKind::Conflict) => {
                    (format!("Job can not be altered now, try again later: {error}"), 228)
                }
                Some(_) => (error.to_string(), 1),
                None => return Err(error.into()),
            };
            let before: Failure = failure.unwrap_or(Failure::silent(code));
            failure = Some(before.and(format!("Kill job error on job id {}: {words}", target.id())));
        }
        failure.map_or(Ok(()), Err)
    }
}
