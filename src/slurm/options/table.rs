//! Every option of `sbatch`, `srun` and `salloc`, with what becomes of it here.

use super::Tool;
use super::values::Kind::{self, *};

/// Only an option that cannot change what runs may be dropped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Honoured,
    /// With a note that gives this reason.
    Dropped(&'static str),
    Refused(&'static str),
}

#[derive(Debug)]
pub struct Spec {
    /// The long name, without its dashes.
    pub name: &'static str,
    pub short: Option<char>,
    pub kind: Kind,
    pub fate: Fate,
    tools: &'static [Tool],
}

const ALL: &[Tool] = &[Tool::Sbatch, Tool::Srun, Tool::Salloc];
const SBATCH: &[Tool] = &[Tool::Sbatch];
const SRUN: &[Tool] = &[Tool::Srun];
const SALLOC: &[Tool] = &[Tool::Salloc];
const SBATCH_SRUN: &[Tool] = &[Tool::Sbatch, Tool::Srun];
const SBATCH_SALLOC: &[Tool] = &[Tool::Sbatch, Tool::Salloc];
const SRUN_SALLOC: &[Tool] = &[Tool::Srun, Tool::Salloc];

const BINDING: &str = "a job's cores and memory are chosen to be near its GPUs";
const SOCKETS: &str = "nodes are not chosen by their sockets, cores or threads";
const PLACEMENT: &str = "the scheduler keeps a job's nodes as close together as it can";
const CLOCKS: &str = "clocks and power are left as the node has them";
const MEASURED: &str = "every job is measured in the same way";
const BURST_BUFFERS: &str = "there are no burst buffers; copy the files in the script";
const BROADCAST: &str = "programs are not copied to the nodes; use a shared file system";
const SPECIALIZED: &str = "no cores are set aside for the system; remove it, or give --exclusive";
const HOOKS: &str = "run that program from the script or from the task's own command";
const OTHER_USER: &str = "a job runs as its owner; an admin can give --user to `gpulease submit`";
const INTERNAL: &str = "it tunes a part of Slurm that does not exist here";

const fn long(name: &'static str, kind: Kind, tools: &'static [Tool]) -> Spec {
    Spec { name, short: None, kind, fate: Fate::Honoured, tools }
}

const fn both(short: char, name: &'static str, kind: Kind, tools: &'static [Tool]) -> Spec {
    Spec { short: Some(short), ..long(name, kind, tools) }
}

impl Spec {
    const fn dropped(self, why: &'static str) -> Spec {
        Spec { fate: Fate::Dropped(why), ..self }
    }

    const fn refused(self, why: &'static str) -> Spec {
        Spec { fate: Fate::Refused(why), ..self }
    }
}

/// Other spellings, and the option that each means.
pub const ALIASES: [(&str, &str); 4] = [
    ("tasks-per-node", "ntasks-per-node"),
    ("workdir", "chdir"),
    ("cpu_bind", "cpu-bind"),
    ("mem_bind", "mem-bind"),
];

#[rustfmt::skip]
const TABLE: &[Spec] = &[
    long("accel-bind", Text, SRUN).dropped(BINDING),
    both('A', "account", Text, ALL),
    long("acctg-freq", Text, ALL).dropped(MEASURED),
    both('a', "array", Text, SBATCH),
    long("batch", Text, SBATCH).refused("the script runs on the job's first node; give --constraint for all nodes"),
    long("bb", Text, ALL).refused(BURST_BUFFERS),
    long("bbf", Text, ALL).refused(BURST_BUFFERS),
    long("bcast", OptionalText, SRUN).refused(BROADCAST),
    long("bcast-exclude", Text, SRUN).dropped(BROADCAST),
    both('b', "begin", Moment, ALL),
    long("bell", Switch, SALLOC).dropped("the terminal's bell is never rung"),
    both('D', "chdir", Text, ALL),
    long("cluster-constraint", Text, ALL).dropped("there is one cluster"),
    both('M', "clusters", Text, ALL),
    long("comment", Text, ALL),
    long("compress", OptionalText, SRUN).dropped(BROADCAST),
    both('C', "constraint", Text, ALL),
    long("container", Text, ALL).refused("OCI bundles are not run; give --image to `gpulease submit`"),
    long("contiguous", Switch, ALL).dropped(PLACEMENT),
    both('S', "core-spec", Number, ALL).refused(SPECIALIZED),
    long("cores-per-socket", Count, ALL).dropped(SOCKETS),
    long("cpu-bind", Text, SRUN),
    long("cpu-freq", Text, ALL).dropped(CLOCKS),
    long("cpus-per-gpu", Count, ALL),
    both('c', "cpus-per-task", Count, ALL),
    long("deadline", Text, ALL).refused("a job is not removed at a deadline; remove it, and cancel the job if it is late"),
    long("delay-boot", Text, ALL).dropped("nodes are not rebooted for a job"),
    both('d', "dependency", Text, ALL),
    both('X', "disable-status", Switch, SRUN),
    both('m', "distribution", Distribution, ALL),
    long("epilog", Text, SRUN).refused(HOOKS),
    both('e', "error", Text, SBATCH_SRUN),
    long("exact", Switch, SRUN),
    both('x', "exclude", Text, ALL),
    long("exclusive", OptionalWord(&["user", "mcs", "exclusive"]), ALL),
    long("export", Text, SBATCH_SRUN),
    long("export-file", Text, SBATCH),
    both('B', "extra-node-info", Text, ALL).dropped(SOCKETS),
    long("get-user-env", OptionalText, SBATCH_SALLOC),
    long("gid", Text, ALL).refused(OTHER_USER),
    long("gpu-bind", Text, ALL),
    long("gpu-freq", Text, ALL).dropped(CLOCKS),
    both('G', "gpus", Text, ALL),
    long("gpus-per-node", Text, ALL),
    long("gpus-per-socket", Text, ALL).refused("GPUs are not counted by socket; give --gpus-per-node"),
    long("gpus-per-task", Text, ALL),
    long("gres", Text, ALL),
    long("gres-flags", Text, ALL).dropped(BINDING),
    both('h', "help", Switch, ALL),
    long("het-group", Text, SRUN).refused(super::HETEROGENEOUS),
    long("hint", Text, ALL).dropped(BINDING),
    both('H', "hold", Switch, ALL),
    long("ignore-pbs", Switch, SBATCH),
    both('I', "immediate", OptionalText, SRUN_SALLOC),
    both('i', "input", Text, SBATCH_SRUN),
    both('J', "job-name", Text, ALL),
    long("jobid", Text, SRUN),
    both('K', "kill-command", OptionalText, SALLOC),
    both('K', "kill-on-bad-exit", OptionalText, SRUN),
    long("kill-on-invalid-dep", Word(&["yes", "no"]), SBATCH),
    both('l', "label", Switch, SRUN),
    both('L', "licenses", Text, ALL).refused("licenses are not counted; remove it, or limit the jobs with a queue"),
    long("mail-type", MailTypes, ALL),
    long("mail-user", Text, ALL),
    long("mcs-label", Text, ALL).dropped("jobs have no security labels"),
    long("mem", Memory, ALL),
    long("mem-bind", Text, ALL).dropped(BINDING),
    long("mem-per-cpu", Memory, ALL),
    long("mem-per-gpu", Memory, ALL),
    long("mincpus", Count, ALL),
    long("mpi", Text, SRUN),
    long("msg-timeout", Text, SRUN).dropped(INTERNAL),
    long("multi-prog", Switch, SRUN),
    long("network", Text, ALL).dropped("a job uses the node's networks as they are"),
    long("nice", OptionalText, ALL),
    both('Z', "no-allocate", Switch, SRUN).refused("tasks run only in a job"),
    long("no-bell", Switch, SALLOC),
    both('k', "no-kill", OptionalText, ALL),
    long("no-requeue", Switch, SBATCH),
    long("no-shell", Switch, SALLOC),
    both('F', "nodefile", Text, ALL),
    both('w', "nodelist", Text, ALL),
    both('N', "nodes", NodeCount, ALL),
    both('n', "ntasks", Count, ALL),
    long("ntasks-per-core", Count, ALL).dropped("each task has CPUs of its own"),
    long("ntasks-per-gpu", Count, ALL),
    long("ntasks-per-node", Count, ALL),
    long("ntasks-per-socket", Count, ALL).dropped(SOCKETS),
    long("open-mode", Word(&["append", "truncate", "a", "t"]), SBATCH_SRUN),
    both('o', "output", Text, SBATCH_SRUN),
    both('O', "overcommit", Switch, ALL),
    long("overlap", Switch, SRUN),
    both('s', "oversubscribe", Switch, ALL).dropped("jobs never share the CPUs and GPUs that they ask for"),
    long("parsable", Switch, SBATCH),
    both('p', "partition", Text, ALL),
    long("power", Text, ALL).dropped(CLOCKS),
    long("prefer", Text, ALL).dropped("any node that fits may be chosen; --constraint makes it a rule"),
    both('E', "preserve-env", Switch, SRUN),
    long("priority", Text, ALL).dropped("the policy orders the queue; `gpulease update --priority` orders your own jobs"),
    long("profile", Text, ALL).dropped(MEASURED),
    long("prolog", Text, SRUN).refused(HOOKS),
    long("propagate", OptionalText, SBATCH_SRUN),
    long("pty", Switch, SRUN),
    both('q', "qos", Text, ALL),
    both('Q', "quiet", Switch, ALL),
    long("quit-on-interrupt", Switch, SRUN),
    long("reboot", Switch, ALL).refused("nodes are not rebooted for a job"),
    both('r', "relative", Number, SRUN),
    long("requeue", Switch, SBATCH),
    long("reservation", Text, ALL),
    long("resv-ports", OptionalText, SRUN).refused("no ports are reserved for a step; MASTER_PORT is the job's own"),
    long("send-libs", OptionalText, SRUN).dropped(BROADCAST),
    long("signal", Warning, ALL),
    long("slurmd-debug", Text, SRUN).dropped(INTERNAL),
    long("sockets-per-node", Count, ALL).dropped(SOCKETS),
    long("spread-job", Switch, ALL),
    long("switches", Text, ALL).dropped(PLACEMENT),
    long("task-epilog", Text, SRUN).refused(HOOKS),
    long("task-prolog", Text, SRUN).refused(HOOKS),
    long("test-only", Switch, SBATCH_SRUN),
    long("thread-spec", Number, ALL).refused(SPECIALIZED),
    both('T', "threads", Count, SRUN).dropped(INTERNAL),
    long("threads-per-core", Count, ALL).dropped(SOCKETS),
    both('t', "time", Time, ALL),
    long("time-min", Time, ALL).dropped("a job always gets all of its --time"),
    long("tmp", Memory, ALL).dropped("nodes are not chosen by their disks"),
    long("uid", Text, ALL).refused(OTHER_USER),
    both('u', "unbuffered", Switch, SRUN),
    long("usage", Switch, ALL),
    long("use-min-nodes", Switch, ALL),
    both('v', "verbose", Switch, ALL),
    both('V', "version", Switch, ALL),
    both('W', "wait", Switch, SBATCH),
    both('W', "wait", Number, SRUN),
    long("wait-all-nodes", Word(&["0", "1"]), SBATCH_SALLOC),
    long("wckey", Text, ALL),
    long("whole", Switch, SRUN),
    long("wrap", Text, SBATCH),
    long("x11", OptionalText, SRUN_SALLOC).refused("X11 is not forwarded; use `gpulease ssh` with -X"),
];

/// The options of `tool`, in the order of their names.
pub fn options_of(tool: Tool) -> impl Iterator<Item = &'static Spec> + Clone {
    TABLE.iter().filter(move |spec| spec.tools.contains(&tool))
}
