//! The fields of `squeue`.

use super::format::listing::{Cell, Field, cell};
use super::format::{memory, or_null, times};
use super::job::{Job, user_id};
use super::steps::Step;
use crate::slurm::CLUSTER;

pub type OfJob = fn(&Job) -> Cell;
pub type OfStep = fn(&Step) -> Cell;

fn null(_: &Job) -> Cell {
    cell("(null)")
}

fn not_applicable(_: &Job) -> Cell {
    cell("N/A")
}

fn nodes_or_reason(job: &Job) -> Cell {
    match job.state() {
        "PENDING" | "FAILED" | "TIMEOUT" | "OUT_OF_MEMORY" => cell(format!("({})", job.reason())),
        _ => Cell::whole(job.node_list()),
    }
}

fn time_left(job: &Job) -> Cell {
    Cell::duration(job.time_limit().map(|limit| limit.saturating_sub(job.elapsed())), "UNLIMITED")
}

fn pending_time(job: &Job) -> Cell {
    cell(job.started().or(job.ended()).unwrap_or_else(times::now).saturating_sub(job.submitted()))
}

#[rustfmt::skip]
pub const OF_JOBS: &[Field<OfJob>] = &[
    Field('a', "Account", "ACCOUNT", |job| cell(or_null(Some(job.account())))),
    Field('A', "JobID", "JOBID", |job| cell(job.lease.id)),
    Field('b', "tres-per-node gres", "TRES_PER_NODE", |job| cell(job.gres().unwrap_or("N/A".into()))),
    Field('B', "BatchHost", "EXEC_HOST", |job| cell(job.nodes().next().unwrap_or("n/a"))),
    Field('c', "MinCpus", "MIN_CPUS", |job| cell(job.cpus_per_task())),
    Field('C', "NumCPUs MaxCPUs", "CPUS", |job| cell(job.cpus())),
    Field('d', "MinTmpDisk", "MIN_TMP_DISK", |_| cell(0)),
    Field('D', "NumNodes MaxNodes", "NODES", |job| cell(job.node_count())),
    Field('e', "EndTime", "END_TIME", |job| Cell::moment(job.end(), if job.is_active() { "NONE" } else { "N/A" })),
    Field('E', "Dependency", "DEPENDENCY", |job| cell(or_null(job.dependency()))),
    Field('f', "Feature", "FEATURES", |job| cell(or_null(job.constraint()))),
    Field('F', "ArrayJobID", "ARRAY_JOB_ID", |job| cell(job.details.array.unwrap_or(job.lease.id))),
    Field('g', "GroupName", "GROUP", |job| cell(job.group().0)),
    Field('G', "GroupID", "GROUP", |job| cell(job.group().1)),
    Field('h', "OverSubscribe", "OVER_SUBSCRIBE", |job| cell(if job.request.exclusive { "NO" } else { "OK" })),
    Field('H', "Sockets", "SOCKETS_PER_NODE", |_| cell("*")),
    Field('i', "JobArrayID", "JOBID", |job| cell(job.id())),
    Field('I', "Cores", "CORES_PER_SOCKET", |_| cell("*")),
    Field('j', "Name", "NAME", |job| cell(job.name())),
    Field('J', "Threads", "THREADS_PER_CORE", |_| cell("*")),
    Field('k', "Comment", "COMMENT", |job| cell(or_null(job.note("comment")))),
    Field('K', "ArrayTaskID", "ARRAY_TASK_ID", |job| cell(job.task_id().unwrap_or("N/A".into()))),
    Field('l', "TimeLimit", "TIME_LIMIT", |job| Cell::duration(job.time_limit(), "UNLIMITED")),
    Field('L', "TimeLeft", "TIME_LEFT", time_left),
    Field('m', "MinMemory", "MIN_MEMORY", |job| Cell::ranked(memory(job.request.memory_mib()), job.request.memory_mib() as i64)),
    Field('M', "TimeUsed", "TIME", |job| Cell::duration(Some(job.elapsed()), "")),
    Field('n', "ReqNodes", "REQ_NODES", |job| cell(job.request.node())),
    Field('N', "NodeList Nodes", "NODELIST", |job| Cell::whole(job.node_list())),
    Field('o', "Command", "COMMAND", |job| cell(or_null(job.command()))),
    Field('O', "Contiguous", "CONTIGUOUS", |_| cell(0)),
    Field('p', "Priority", "PRIORITY", |job| Cell::ranked(format!("{:.14}", job.priority() as f64 / f64::from(u32::MAX)), job.priority())),
    Field('P', "Partition", "PARTITION", |job| cell(&job.lease.queue)),
    Field('q', "QOS", "QOS", |job| cell(job.qos())),
    Field('Q', "PriorityLong", "PRIORITY", |job| cell(job.priority())),
    Field('r', "Reason", "REASON", |job| cell(job.reason())),
    Field('R', "ReasonList", "NODELIST(REASON)", nodes_or_reason),
    Field('s', "SelectJobInfo", "", |_| cell("")),
    Field('S', "StartTime", "START_TIME", |job| Cell::moment(job.start(), "N/A")),
    Field('t', "StateCompact", "ST", |job| cell(job.state_code())),
    Field('T', "State", "STATE", |job| cell(job.state())),
    Field('u', "UserName", "USER", |job| cell(&job.lease.user)),
    Field('U', "UserID", "UID", |job| cell(user_id(&job.details.run_as))),
    Field('v', "Reservation", "RESERVATION", null),
    Field('V', "SubmitTime", "SUBMIT_TIME", |job| Cell::moment(Some(job.submitted()), "")),
    Field('w', "WCKey", "WCKEY", |job| cell(or_null(job.note("wckey")))),
    Field('W', "Licenses", "LICENSES", null),
    Field('x', "ExcNodes", "EXC_NODES", |job| cell(job.request.exclude())),
    Field('X', "CoreSpec", "CORE_SPEC", not_applicable),
    Field('y', "Nice", "NICE", |job| cell(job.request.nice)),
    Field('Y', "SchedNodes", "SCHEDNODES", null),
    Field('z', "SCT", "S:C:T", |_| cell("*:*:*")),
    Field('Z', "WorkDir", "WORK_DIR", |job| cell(or_null(job.details.directory.as_deref()))),
    Field(' ', "AccrueTime", "ACCRUE_TIME", |job| Cell::moment(job.eligible(), "N/A")),
    Field(' ', "admin_comment", "ADMIN_COMMENT", null),
    Field(' ', "BatchFlag", "BATCH_FLAG", |job| cell(u8::from(job.is_batch()))),
    Field(' ', "Cluster", "CLUSTER", |_| cell(CLUSTER)),
    Field(' ', "cpus-per-task", "CPUS_PER_TASK", |job| cell(job.cpus_per_task())),
    Field(' ', "cpus-per-tres", "CPUS_PER_TRES", not_applicable),
    Field(' ', "Deadline", "DEADLINE", not_applicable),
    Field(' ', "EligibleTime", "ELIGIBLE_TIME", |job| Cell::moment(job.eligible(), "N/A")),
    Field(' ', "exit_code", "EXIT_CODE", |job| cell(job.exit().0 << 8 | job.exit().1)),
    Field(' ', "HetJobID", "HET_JOB_ID", not_applicable),
    Field(' ', "HetJobOffset", "HET_JOB_OFFSET", not_applicable),
    Field(' ', "mem-per-tres", "MEM_PER_TRES", not_applicable),
    Field(' ', "NumTasks", "TASKS", |job| cell(job.tasks())),
    Field(' ', "PendingTime", "PENDING_TIME", pending_time),
    Field(' ', "Requeue", "REQUEUE", |job| cell(u8::from(!job.details.no_requeue))),
    Field(' ', "RestartCnt", "RESTART_COUNT", |job| cell(job.restarts())),
    Field(' ', "StdErr", "STDERR", |job| cell(or_null(job.output_file("stderr")))),
    Field(' ', "StdIn", "STDIN", |job| cell(job.note("stdin").unwrap_or("/dev/null"))),
    Field(' ', "StdOut", "STDOUT", |job| cell(or_null(job.output_file("stdout")))),
    Field(' ', "system_comment", "SYSTEM_COMMENT", |job| cell(or_null(job.lease.reason.as_deref()))),
    Field(' ', "tres-alloc tres", "TRES_ALLOC", |job| cell(job.tres(job.cpus()).join(","))),
    Field(' ', "tres-per-job", "TRES_PER_JOB", not_applicable),
    Field(' ', "tres-per-socket", "TRES_PER_SOCKET", not_applicable),
    Field(' ', "tres-per-task", "TRES_PER_TASK", not_applicable),
];

#[rustfmt::skip]
pub const OF_STEPS: &[Field<OfStep>] = &[
    Field('A', "NumTasks", "TASKS", |step| cell(step.tasks)),
    Field('i', "StepID", "STEPID", |step| cell(step.id())),
    Field('j', "StepName", "NAME", |step| cell(&step.name)),
    Field('l', "TimeLimit", "TIME_LIMIT", |step| Cell::duration(step.job.time_limit(), "UNLIMITED")),
    Field('M', "TimeUsed", "TIME", |step| Cell::duration(Some(step.elapsed()), "")),
    Field('N', "Nodes", "NODELIST", |step| Cell::whole(step.node_list())),
    Field('P', "Partition", "PARTITION", |step| cell(&step.job.lease.queue)),
    Field('S', "StartTime", "START_TIME", |step| Cell::moment(step.started, "N/A")),
    Field('u', "UserName", "USER", |step| cell(&step.job.lease.user)),
    Field('U', "UserID", "UID", |step| cell(user_id(&step.job.details.run_as))),
    Field(' ', "JobID", "JOBID", |step| cell(step.job.lease.id)),
    Field(' ', "StepState", "STATE", |_| cell("RUNNING")),
];
