//! A job as Slurm would describe it.

use std::collections::BTreeMap;

use nix::unistd::{Group, User};

use super::format::{self, times};
use crate::input::index_list;
use crate::wire::api::{self, LeaseStatus, Outcome};

/// Slurm's `MinJobAge`: how many seconds `squeue` still knows a job that has ended.
pub const MIN_JOB_AGE: u64 = 300;
/// Slurm keeps a priority of zero for held jobs, and has none below that.
const USUAL_PRIORITY: i64 = 10_000;

/// Each state's name and code. Those that never occur here can still be asked for.
#[rustfmt::skip]
const STATES: [(&str, &str); 24] = [
    ("PENDING", "PD"), ("RUNNING", "R"), ("SUSPENDED", "S"), ("COMPLETED", "CD"), ("CANCELLED", "CA"),
    ("FAILED", "F"), ("TIMEOUT", "TO"), ("NODE_FAIL", "NF"), ("PREEMPTED", "PR"), ("BOOT_FAIL", "BF"),
    ("DEADLINE", "DL"), ("OUT_OF_MEMORY", "OOM"), ("COMPLETING", "CG"), ("CONFIGURING", "CF"), ("RESIZING", "RS"),
    ("RESV_DEL_HOLD", "RD"), ("REQUEUED", "RQ"), ("REQUEUE_FED", "RF"), ("REQUEUE_HOLD", "RH"), ("REVOKED", "RV"),
    ("SIGNALING", "SI"), ("SPECIAL_EXIT", "SE"), ("STAGE_OUT", "SO"), ("STOPPED", "ST"),
];

pub fn all_states() -> Vec<String> {
    STATES.map(|(name, _)| name.into()).into()
}

/// The full name of a state that is given by its name or its code.
pub fn state_named(text: &str) -> Option<String> {
    let is_meant =
        |(name, code): &&(&str, &str)| name.eq_ignore_ascii_case(text) || code.eq_ignore_ascii_case(text);
    STATES.iter().find(is_meant).map(|(name, _)| name.to_string())
}

/// The number of an account on this machine, or else its name.
pub fn user_id(name: &str) -> String {
    User::from_name(name).ok().flatten().map_or(name.into(), |user| user.uid.to_string())
}

#[derive(Clone)]
pub struct Job {
    pub lease: api::Lease,
    pub details: api::Job,
    pub request: api::Request,
    /// Set if it stands for several members of its array that have never started: their indexes.
    pub members: Option<Vec<u32>>,
    /// When a pending job is expected to start, if that was asked.
    pub expected_start: Option<u64>,
}

impl Job {
    /// `None` for a lease that a client holds.
    pub fn new(mut lease: api::Lease) -> Option<Job> {
        let (details, request) = (lease.job.take()?, lease.request.take().unwrap_or_default());
        Some(Job { lease, details, request, members: None, expected_start: None })
    }

    /// Makes one job of the members of each array that have never started and are alike, as Slurm lists them.
    pub fn fold_arrays(jobs: Vec<Job>) -> Vec<Job> {
        let (mut folded, mut places) = (Vec::<Job>::new(), BTreeMap::new());
        for mut job in jobs {
            let Some((array, index)) = job.array().filter(|_| job.is_pending() && job.lease.attempt == 0)
            else {
                folded.push(job);
                continue;
            };
            let kind =
                (array, job.lease.status, job.lease.queue.clone(), job.name().to_string(), job.time_limit());
            match places.get(&kind).and_then(|&at: &usize| folded[at].members.as_mut()) {
                Some(members) => members.push(index),
                None => {
                    places.insert(kind, folded.len());
                    job.members = Some(vec![index]);
                    folded.push(job);
                }
            }
        }
        folded
    }

    /// Its array, and its index there.
    pub fn array(&self) -> Option<(u64, u32)> {
        self.details.array.zip(self.details.array_index)
    }

    /// `3`, or `4-9%2`.
    pub fn task_id(&self) -> Option<String> {
        let throttle = self.details.array_throttle.map(|most| format!("%{most}")).unwrap_or_default();
        let several = self.members.as_ref().map(|members| index_list(members) + &throttle);
        several.or(self.details.array_index.map(|index| index.to_string()))
    }

    /// `12`, `12_3` or `12_[4-9%2]`.
    pub fn id(&self) -> String {
        match (self.details.array.zip(self.task_id()), &self.members) {
            (Some((array, tasks)), Some(_)) => format!("{array}_[{tasks}]"),
            (Some((array, task)), None) => format!("{array}_{task}"),
            (None, _) => self.lease.id.to_string(),
        }
    }

    pub fn name(&self) -> &str {
        let program =
            self.details.command.as_deref().and_then(|command| command.split(' ').next()?.rsplit('/').next());
        self.request.name.as_deref().or(program).unwrap_or("(null)")
    }

    /// What `sbatch`, `srun` or `salloc` has noted. Only the job's owner and admins get these.
    pub fn note(&self, key: &str) -> Option<&str> {
        self.details.annotations.get(&format!("slurm.{key}")).map(String::as_str)
    }

    /// The script with its path, or else the start of the command line.
    pub fn command(&self) -> Option<&str> {
        if self.is_batch() { self.note("command") } else { self.details.command.as_deref() }
    }

    pub fn constraint(&self) -> Option<&str> {
        self.note("constraint").or(self.request.constraint.as_deref())
    }

    pub fn account(&self) -> &str {
        self.request.project.as_deref().unwrap_or_default()
    }

    pub fn qos(&self) -> &str {
        self.note("qos").or(self.request.class.as_deref()).unwrap_or("normal")
    }

    /// The name and the number of its account's group on this machine.
    pub fn group(&self) -> (String, String) {
        let gid = User::from_name(&self.details.run_as).ok().flatten().map(|user| user.gid);
        let group = gid.and_then(|gid| Group::from_gid(gid).ok()?).map(|group| group.name);
        let number = gid.map_or("N/A".into(), |gid| gid.to_string());
        (group.unwrap_or(number.clone()), number)
    }

    pub fn is_batch(&self) -> bool {
        self.note("stdout").is_some()
    }

    pub fn is_held(&self) -> bool {
        self.lease.status() == LeaseStatus::Paused
    }

    pub fn is_pending(&self) -> bool {
        self.is_held() || self.lease.status() == LeaseStatus::Queued
    }

    pub fn has_ended(&self) -> bool {
        self.lease.status() == LeaseStatus::Ended
    }

    /// Whether it holds its nodes now.
    pub fn is_active(&self) -> bool {
        !self.is_pending() && !self.has_ended()
    }

    /// Whether it waits for nothing but resources, or has stopped waiting.
    pub fn is_eligible(&self) -> bool {
        let is_deferred =
            self.is_pending() && ["dependency", "begin_time"].contains(&self.details.reason_code());
        !(self.is_held() || is_deferred)
    }

    /// Whether Slurm's controller would still know it.
    pub fn is_recent(&self) -> bool {
        self.ended().is_none_or(|ended| ended + MIN_JOB_AGE > times::now())
    }

    pub fn state(&self) -> &'static str {
        match (self.lease.status(), self.lease.outcome(), self.details.reason_code()) {
            (LeaseStatus::Queued | LeaseStatus::Paused | LeaseStatus::Unspecified, ..) => "PENDING",
            (LeaseStatus::Running, ..) if self.details.is_pulling_image => "CONFIGURING",
            (LeaseStatus::Running, ..) => "RUNNING",
            (LeaseStatus::Stopping, ..) => "COMPLETING",
            (_, Outcome::Succeeded | Outcome::Released, _) => "COMPLETED",
            (_, Outcome::Cancelled | Outcome::Expired, _) => "CANCELLED",
            (_, Outcome::TimedOut, _) => "TIMEOUT",
            (_, _, "node_lost" | "fault") => "NODE_FAIL",
            (_, Outcome::Preempted, _) => "PREEMPTED",
            (_, _, "out_of_memory" | "over_lease") => "OUT_OF_MEMORY",
            (_, Outcome::Failed | Outcome::Unspecified, _) => "FAILED",
        }
    }

    pub fn state_code(&self) -> &'static str {
        STATES.iter().find(|(name, _)| *name == self.state()).map_or("", |(_, code)| code)
    }

    pub fn reason(&self) -> &'static str {
        match (self.state(), self.details.reason_code()) {
            (_, "dependency_unmet") => "DependencyNeverSatisfied",
            ("PENDING", "paused") if self.details.reason_user() == self.lease.user => "JobHeldUser",
            ("PENDING", _) if self.is_held() => "JobHeldAdmin",
            ("PENDING", "begin_time") => "BeginTime",
            ("PENDING", "dependency") => "Dependency",
            ("PENDING", "throttle") => "JobArrayTaskLimit",
            ("PENDING", "user_limit") => "QOSMaxGRESPerUser",
            ("PENDING", "queue_limit" | "guaranteed") => "QOSGrpGRES",
            ("PENDING", "budget") => "QOSGrpGRESMinutes",
            ("PENDING", "behind") => "Priority",
            ("PENDING", "reservation" | "class_reserve") => "Reservation",
            ("PENDING", "excluded") => "ReqNodeNotAvail",
            ("PENDING", _) => "Resources",
            ("TIMEOUT", _) => "TimeLimit",
            ("NODE_FAIL", _) => "NodeDown",
            ("OUT_OF_MEMORY", _) => "OutOfMemory",
            ("FAILED", "hung") => "InactiveLimit",
            ("FAILED", code) if code == "not_started" || self.details.was_killed => "JobLaunchFailure",
            ("FAILED", _) => "NonZeroExitCode",
            _ => "None",
        }
    }

    /// The status of its command, and the signal that killed that.
    pub fn exit(&self) -> (u32, u32) {
        match (self.details.exit_code, self.state()) {
            (_, "OUT_OF_MEMORY") => (0, 125),
            (Some(code @ 129..), _) if self.details.was_killed => (0, code - 128),
            // A hung job has failed, however it then exits.
            (None | Some(0), "FAILED") => (1, 0),
            (code, _) => (code.unwrap_or(0), 0),
        }
    }

    pub fn exit_code(&self) -> String {
        format!("{}:{}", self.exit().0, self.exit().1)
    }

    pub fn priority(&self) -> i64 {
        let priority = USUAL_PRIORITY + self.lease.effective_priority - i64::from(self.request.nice);
        if self.is_held() { 0 } else { priority.max(1) }
    }

    pub fn restarts(&self) -> u32 {
        self.lease.attempt.saturating_sub(u32::from(!self.is_pending()))
    }

    /// What it still waits for.
    pub fn dependency(&self) -> Option<String> {
        let describe = |awaited: &api::Dependency| match awaited.condition.as_str() {
            "singleton" => "singleton(unfulfilled)".into(),
            condition => {
                let kind = if condition == "start" { "" } else { condition };
                format!(
                    "after{kind}:{}{}(unfulfilled)",
                    awaited.id,
                    if awaited.with_array { "_*" } else { "" }
                )
            }
        };
        let between =
            if self.note("dependency").is_some_and(|given| given.contains('?')) { "?" } else { "," };
        let awaited: Vec<String> = self.details.awaits.iter().map(describe).collect();
        (self.is_pending() && !awaited.is_empty()).then(|| awaited.join(between))
    }

    /// A file of its output, with the marks in its name filled in.
    pub fn output_file(&self, stream: &str) -> Option<String> {
        let pattern = self.note(stream).or(self.note("stdout"))?;
        let (array, index) = self.array().unwrap_or((self.lease.id, u32::MAX - 1));
        let (mut path, mut rest) = (String::new(), pattern);
        while let Some((before, after)) = rest.split_once('%') {
            let mut marked = after.trim_start_matches(|c: char| c.is_ascii_digit()).chars();
            let width = after[..after.len() - marked.as_str().len()].parse().unwrap_or(0).min(10);
            path += before;
            path += &match marked.next() {
                Some('j' | 'J') => format!("{:0width$}", self.lease.id),
                Some('A') => format!("{array:0width$}"),
                Some('a') => format!("{index:0width$}"),
                Some('x') => self.name().into(),
                Some('u') => self.details.run_as.clone(),
                Some('N') if let Some(node) = self.nodes().next() => node.into(),
                Some('%') => "%".into(),
                _ => format!("%{}", &after[..after.len() - marked.as_str().len()]),
            };
            rest = marked.as_str();
        }
        Some(std::path::Path::new(self.details.directory()).join(path + rest).to_string_lossy().into())
    }
}

/// Its times, in Unix seconds.
impl Job {
    pub fn submitted(&self) -> u64 {
        self.lease.submitted_unix_ms / 1_000
    }

    pub fn eligible(&self) -> Option<u64> {
        self.details.begin_unix_ms.map(|ms| ms / 1_000).or(self.is_eligible().then(|| self.submitted()))
    }

    pub fn started(&self) -> Option<u64> {
        self.lease.started_unix_ms.filter(|_| !self.is_pending()).map(|ms| ms / 1_000)
    }

    pub fn ended(&self) -> Option<u64> {
        self.lease.ended_unix_ms.map(|ms| ms / 1_000)
    }

    /// When it has started, or is expected to.
    pub fn start(&self) -> Option<u64> {
        self.started().or(self.expected_start).or(self.details.begin_unix_ms.map(|ms| ms / 1_000))
    }

    /// When it has ended, or will reach its time limit.
    pub fn end(&self) -> Option<u64> {
        self.ended().or(self.start().zip(self.time_limit()).map(|(start, limit)| start + limit))
    }

    pub fn time_limit(&self) -> Option<u64> {
        self.request.time_limit_ms.map(|ms| ms.div_ceil(1_000))
    }

    /// Of its latest attempt.
    pub fn elapsed(&self) -> u64 {
        self.started().map_or(0, |started| self.ended().unwrap_or_else(times::now).saturating_sub(started))
    }
}

/// Its resources: those that it was granted, or else those that it asks for.
impl Job {
    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        self.lease.slices.iter().filter(|_| !self.is_pending()).map(|slice| slice.node.as_str())
    }

    pub fn node_list(&self) -> String {
        format::nodes(self.nodes())
    }

    pub fn is_on_any(&self, nodes: &[String]) -> bool {
        nodes.is_empty() || self.nodes().any(|node| super::allows(nodes, node))
    }

    pub fn node_count(&self) -> u64 {
        self.request.nodes.unwrap_or(1).into()
    }

    pub fn tasks(&self) -> u64 {
        self.note("ntasks").and_then(|count| count.parse::<u32>().ok()).map_or(self.node_count(), Into::into)
    }

    pub fn cpus_per_task(&self) -> u64 {
        self.note("cpus_per_task").and_then(|count| count.parse::<u32>().ok()).unwrap_or(1).into()
    }

    pub fn requested_cpus(&self) -> u64 {
        self.request.cpu_milli().div_ceil(1_000).max(1) * self.node_count()
    }

    pub fn cpus(&self) -> u64 {
        let granted = self.lease.slices.iter().map(|slice| slice.cpu_milli.div_ceil(1_000)).sum();
        if self.is_pending() || granted == 0 { self.requested_cpus() } else { granted }
    }

    /// On each node. Part of a GPU counts as one.
    fn gpus(&self) -> u64 {
        let is_part = self.request.gpu_memory_mib.is_some() || self.request.mig.is_some();
        self.request.gpus.map_or(is_part.into(), |gpus| gpus.ceil() as u64)
    }

    /// `gres:gpu:a100:2`.
    pub fn gres(&self) -> Option<String> {
        let model = if let [model] = &self.request.models[..] { format!("{model}:") } else { String::new() };
        (self.gpus() > 0).then(|| format!("gres:gpu:{model}{}", self.gpus()))
    }

    pub fn memory_mib(&self) -> u64 {
        self.request.memory_mib() * self.node_count()
    }

    /// Slurm's trackable resources with this many CPUs, in the order of `squeue` and `scontrol`.
    pub fn tres(&self, cpus: u64) -> Vec<String> {
        let memory = (self.memory_mib() > 0).then(|| format!("mem={}", format::memory(self.memory_mib())));
        let gpus = (self.gpus() > 0).then(|| format!("gres/gpu={}", self.gpus() * self.node_count()));
        let nodes = Some(format!("node={}", self.node_count()));
        [Some(format!("cpu={cpus}")), memory, nodes, Some(format!("billing={cpus}")), gpus]
            .into_iter()
            .flatten()
            .collect()
    }
}
