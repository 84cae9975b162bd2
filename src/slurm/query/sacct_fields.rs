//! The fields of `sacct`.

use super::format::report::{Field, blank};
use super::format::{self, times};
use super::job::{Job, user_id};
use super::steps::Step;
use crate::slurm::CLUSTER;

/// A job, or one of its steps.
pub struct Row {
    pub job: Job,
    pub step: Option<Step>,
    /// It is an attempt after which the job was requeued.
    pub was_requeued: bool,
    /// The letter of `--units`.
    pub unit: Option<char>,
}

impl Row {
    /// As the accounts have it, which know no states between running and ended.
    pub fn state(&self) -> &'static str {
        match (self.job.state(), &self.step) {
            (_, Some(step)) => step.state,
            _ if self.was_requeued => "REQUEUED",
            ("CONFIGURING" | "COMPLETING", _) => "RUNNING",
            (state, _) => state,
        }
    }

    /// For a field that is empty in the row of a step.
    fn of_job(&self, value: impl ToString) -> String {
        if self.step.is_none() { value.to_string() } else { String::new() }
    }

    fn with_step(&self, job_id: String) -> String {
        self.step.as_ref().map_or(job_id.clone(), |step| format!("{job_id}.{}", step.number))
    }

    fn cpus(&self) -> u64 {
        self.step.as_ref().map_or(self.job.cpus(), |step| step.cpus)
    }

    fn node_count(&self) -> String {
        self.step.as_ref().map_or(self.job.node_count(), |step| step.nodes.len() as u64).to_string()
    }

    fn started(&self) -> Option<u64> {
        self.step.as_ref().map_or(self.job.started(), |step| step.started)
    }

    fn elapsed(&self) -> u64 {
        self.step.as_ref().map_or(self.job.elapsed(), Step::elapsed)
    }

    fn waited(&self) -> u64 {
        let until = self.job.started().or(self.job.ended()).unwrap_or_else(times::now);
        self.job.eligible().map_or(0, |eligible| until.saturating_sub(eligible))
    }

    fn size(&self, mib: u64, usual: String) -> String {
        let Some((unit, power)) = self.unit.and_then(|unit| Some((unit, "KMGTP".find(unit)?))) else {
            return usual;
        };
        let amount = mib as f64 * 1_024_f64.powi(1 - power as i32);
        if amount.fract() == 0.0 { format!("{amount}{unit}") } else { format!("{amount:.2}{unit}") }
    }

    /// A job is measured as a whole. Slurm's tools look for the figure in the row of the batch script.
    fn max_rss(&self) -> String {
        let is_shown = self.step.as_ref().map_or(!self.job.is_batch(), Step::is_batch);
        let most = self.job.details.used.as_ref().and_then(|used| used.max_memory_mib).filter(|_| is_shown);
        most.map(|mib| self.size(mib, format!("{}K", mib * 1_024))).unwrap_or_default()
    }

    fn total_cpu(&self) -> String {
        let used = self.job.details.used.as_ref().filter(|_| self.step.as_ref().is_none_or(Step::is_batch));
        times::precise(used.map_or(0.0, |used| used.cpu_seconds()))
    }

    fn tres(&self, cpus: u64) -> String {
        let mut tres = self.job.tres(cpus);
        tres.sort();
        self.of_job(tres.join(","))
    }
}

fn state(row: &Row) -> String {
    match (row.state(), &row.job.details.reason_user) {
        ("CANCELLED", Some(user)) if row.step.is_none() => format!("CANCELLED by {}", user_id(user)),
        (state, _) => state.into(),
    }
}

fn exit_code(row: &Row) -> String {
    match row.state() {
        _ if let Some(step) = &row.step => step.exit_code.clone(),
        // The signal that ended it is shown for the batch script, and not for the job.
        "CANCELLED" | "TIMEOUT" | "PREEMPTED" | "REQUEUED" => "0:0".into(),
        _ => row.job.exit_code(),
    }
}

fn allocated_tres(row: &Row) -> String {
    match &row.step {
        Some(step) if step.gpus > 0 => {
            format!("cpu={},gres/gpu={},node={}", step.cpus, step.gpus, step.nodes.len())
        }
        Some(step) => format!("cpu={},node={}", step.cpus, step.nodes.len()),
        None => row.started().map(|_| row.tres(row.cpus())).unwrap_or_default(),
    }
}

fn node_list(row: &Row) -> String {
    let list = row.step.as_ref().map_or(row.job.node_list(), Step::node_list);
    if list.is_empty() { "None assigned".into() } else { list }
}

fn time_limit(row: &Row, form: fn(u64) -> String) -> String {
    row.of_job(row.job.time_limit().map_or("UNLIMITED".into(), form))
}

#[rustfmt::skip]
pub const FIELDS: &[Field<Row>] = &[
    Field("Account", 10, |row| row.job.account().into()),
    Field("AdminComment", 15, blank),
    Field("AllocCPUS", 10, |row| row.cpus().to_string()),
    Field("AllocNodes", 10, |row| if row.started().is_some() { row.node_count() } else { "0".into() }),
    Field("AllocTRES", 10, allocated_tres),
    Field("AssocID", 7, |_| "0".into()),
    Field("AveCPU", 10, blank), Field("AveCPUFreq", 10, blank), Field("AveDiskRead", 14, blank),
    Field("AveDiskWrite", 14, blank), Field("AvePages", 10, blank), Field("AveRSS", 10, blank),
    Field("AveVMSize", 10, blank), Field("BlockID", 16, blank),
    Field("Cluster", 10, |_| CLUSTER.into()),
    Field("Comment", 14, |row| row.of_job(row.job.note("comment").unwrap_or_default())),
    Field("Constraints", 19, |row| row.of_job(row.job.constraint().unwrap_or_default())),
    Field("ConsumedEnergy", 14, blank), Field("ConsumedEnergyRaw", 17, blank), Field("Container", 19, blank),
    Field("CPUTime", 10, |row| times::long(row.elapsed() * row.cpus())),
    Field("CPUTimeRAW", 10, |row| (row.elapsed() * row.cpus()).to_string()),
    Field("DBIndex", -10, blank), Field("DerivedExitCode", 15, blank),
    Field("Elapsed", 10, |row| times::long(row.elapsed())),
    Field("ElapsedRaw", 10, |row| row.elapsed().to_string()),
    Field("Eligible", 19, |row| times::moment_or(row.job.eligible(), "Unknown")),
    Field("End", 19, |row| times::moment_or(row.step.as_ref().map_or(row.job.ended(), |step| step.ended), "Unknown")),
    Field("ExitCode", 8, exit_code),
    Field("Flags", 19, blank),
    Field("GID", 6, |row| row.of_job(row.job.group().1)),
    Field("Group", 9, |row| row.of_job(row.job.group().0)),
    Field("JobID", -12, |row| row.with_step(row.job.id())),
    Field("JobIDRaw", -12, |row| row.with_step(row.job.lease.id.to_string())),
    Field("JobName", 10, |row| row.step.as_ref().map_or(row.job.name(), |step| &step.name).into()),
    Field("Layout", 9, blank), Field("MaxDiskRead", 12, blank), Field("MaxDiskReadNode", 15, blank),
    Field("MaxDiskReadTask", 15, blank), Field("MaxDiskWrite", 12, blank), Field("MaxDiskWriteNode", 16, blank),
    Field("MaxDiskWriteTask", 16, blank), Field("MaxPages", 8, blank), Field("MaxPagesNode", 12, blank),
    Field("MaxPagesTask", 14, blank),
    Field("MaxRSS", 10, Row::max_rss),
    Field("MaxRSSNode", 10, blank), Field("MaxRSSTask", 10, blank), Field("MaxVMSize", 10, blank),
    Field("MaxVMSizeNode", 14, blank), Field("MaxVMSizeTask", 14, blank), Field("McsLabel", 12, blank),
    Field("MinCPU", 10, blank), Field("MinCPUNode", 10, blank), Field("MinCPUTask", 10, blank),
    Field("NCPUS", 10, |row| row.cpus().to_string()),
    Field("NNodes", 8, Row::node_count),
    Field("NodeList", 15, node_list),
    Field("NTasks", 8, |row| row.step.as_ref().map(|step| step.tasks.to_string()).unwrap_or_default()),
    Field("Partition", 10, |row| row.of_job(&row.job.lease.queue)),
    Field("Planned", 10, |row| row.of_job(times::long(row.waited()))),
    Field("Priority", 10, |row| row.of_job(row.job.priority())),
    Field("QOS", 10, |row| row.of_job(row.job.qos())),
    Field("QOSRAW", 6, blank),
    Field("Reason", 22, |row| row.of_job(if row.started().is_none() { row.job.reason() } else { "None" })),
    Field("ReqCPUFreq", 10, |_| "Unknown".into()), Field("ReqCPUFreqGov", 13, |_| "Unknown".into()),
    Field("ReqCPUFreqMax", 13, |_| "Unknown".into()), Field("ReqCPUFreqMin", 13, |_| "Unknown".into()),
    Field("ReqCPUS", 8, |row| row.step.as_ref().map_or(row.job.requested_cpus(), |step| step.cpus).to_string()),
    Field("ReqMem", 10, |row| row.of_job(row.size(row.job.memory_mib(), format::memory(row.job.memory_mib())))),
    Field("ReqNodes", 8, Row::node_count),
    Field("ReqTRES", 10, |row| row.tres(row.job.requested_cpus())),
    Field("Reservation", 20, blank), Field("ReservationId", 8, blank),
    Field("Reserved", 10, |row| row.of_job(times::long(row.waited()))),
    Field("Restarts", 8, |row| row.of_job(row.job.restarts())),
    Field("ResvCPU", 10, |row| row.of_job(times::long(row.waited() * row.cpus()))),
    Field("ResvCPURAW", 10, |row| row.of_job(row.waited() * row.cpus())),
    Field("Start", 19, |row| times::moment_or(row.started(), if row.job.has_ended() { "None" } else { "Unknown" })),
    Field("State", 10, state),
    Field("StdErr", 20, |row| row.of_job(row.job.output_file("stderr").unwrap_or_default())),
    Field("StdOut", 20, |row| row.of_job(row.job.output_file("stdout").unwrap_or_default())),
    Field("Submit", 19, |row| times::moment(row.job.submitted())),
    Field("SubmitLine", 20, blank),
    Field("Suspended", 10, |_| times::long(0)),
    Field("SystemComment", 15, |row| row.of_job(row.job.lease.reason())),
    Field("SystemCPU", 10, blank),
    Field("Timelimit", 10, |row| time_limit(row, times::long)),
    Field("TimelimitRaw", 10, |row| time_limit(row, |seconds| seconds.div_ceil(60).to_string())),
    Field("TotalCPU", 10, Row::total_cpu),
    Field("TRESUsageInAve", 14, blank), Field("TRESUsageInMax", 14, blank), Field("TRESUsageInMaxNode", 18, blank),
    Field("TRESUsageInMaxTask", 18, blank), Field("TRESUsageInMin", 14, blank), Field("TRESUsageInMinNode", 18, blank),
    Field("TRESUsageInMinTask", 18, blank), Field("TRESUsageInTot", 14, blank), Field("TRESUsageOutAve", 15, blank),
    Field("TRESUsageOutMax", 15, blank), Field("TRESUsageOutMaxNode", 19, blank), Field("TRESUsageOutMaxTask", 19, blank),
    Field("TRESUsageOutMin", 15, blank), Field("TRESUsageOutMinNode", 19, blank), Field("TRESUsageOutMinTask", 19, blank),
    Field("TRESUsageOutTot", 15, blank),
    Field("UID", 6, |row| row.of_job(user_id(&row.job.details.run_as))),
    Field("User", 9, |row| row.of_job(&row.job.lease.user)),
    Field("UserCPU", 10, blank),
    Field("WCKey", 10, |row| row.of_job(row.job.note("wckey").unwrap_or_default())),
    Field("WCKeyID", 10, blank),
    Field("WorkDir", 20, |row| row.of_job(row.job.details.directory())),
];
