//! The commands and their flags. `docs/commands.md` is the manual.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};

use super::admin::policy;
use super::admin::{bench, cluster, login, tokens};
use super::daemons::{agent, serve, up};
use super::fleet::{health, maintenance, usage};
use super::jobs::list;
use super::jobs::select::Selection;
use super::jobs::{control, history, run, submit};
use super::leases::{guard, hold, replay};
use super::tunnels::{port_forward, ssh};
use super::{csv, request, sim};
use crate::input::{JobId, amounts};
use crate::model::{Invalid, Span, limits};
use crate::wire::within;

const EXIT_CODES: &str = "Exit codes: 0 done; 1 refused or failed; 2 bad usage or input; 3 no room, or the wait \
                          timed out; 4 the lease is lost or the token stale; 5 the cluster is unreachable.";

/// Leases GPUs and runs jobs through a Raft log: no GPU is given twice, and a preempted job gets time to checkpoint.
#[derive(Parser)]
#[command(name = "gpulease", version, after_help = EXIT_CODES)]
pub struct Cli {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args)]
#[command(next_help_heading = "Options for every command")]
pub struct Global {
    /// Print JSON, and nothing else, on stdout
    #[arg(long, global = true)]
    pub json: bool,
    /// The client config [default: $GPULEASE_CONFIG, else that of a default `up`, of `login`, or of the system]
    #[arg(long, global = true, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Give up on a call after this long [default: 10s]; if given, it also bounds the wait for a grant or an end
    #[arg(long, global = true, value_name = "DURATION", allow_hyphen_values = true, value_parser = positive_duration)]
    pub timeout: Option<Duration>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Start a cluster on this machine, or resume it
    Up(up::Args),
    /// Make a cluster of several machines, change its members, back it up or restore it
    #[command(subcommand)]
    Cluster(cluster::Command),
    /// Run one coordinator
    Serve(serve::Args),
    /// Offer this machine's GPUs, and run jobs on them
    Agent(agent::Args),
    /// Run a command on a node as if it ran here, and exit with its code
    Run(run::Args),
    /// Queue a script or a command, and print its id
    Submit(submit::SubmitArgs),
    /// Print a job's output, of all its attempts
    Logs {
        /// The job; 12_3 is index 3 of array 12
        #[arg(value_parser = JobId::parse)]
        id: JobId,
        /// Go on until it has ended
        #[arg(long, short)]
        follow: bool,
        /// Only that of this one of its nodes, from 0
        #[arg(long, value_name = "N")]
        rank: Option<u32>,
        /// Only the last so many lines of its latest attempt, from each node
        #[arg(long, short = 'n', value_name = "N", value_parser = clap::value_parser!(u32).range(0..=1_000_000))]
        tail: Option<u32>,
    },
    /// Wait until jobs or whole arrays have ended, and exit with the code of the first that has failed
    Wait(Selection),
    /// End a job or a whole array; what is running gets its signal and its grace
    Cancel {
        /// Kill what is running at once, without its grace, and wait until it is gone
        #[arg(long)]
        now: bool,
        #[command(flatten)]
        jobs: Selection,
    },
    /// Keep a job or a whole array from running; what is running gets its signal and its grace
    Pause(Selection),
    /// Put a paused job or array back in the queue, perhaps with more GPU memory
    Resume(control::ResumeArgs),
    /// Change a job's time limit, priority, name or queue, an array's throttle, or a queued job's resources
    Update(super::jobs::change::UpdateArgs),
    /// Run a running or an ended job again, under the same id
    Requeue(super::jobs::change::RequeueArgs),
    /// Run another command inside a running job
    Exec {
        /// The job; 12_3 is index 3 of array 12
        #[arg(value_parser = JobId::parse)]
        id: JobId,
        /// On this one of its nodes
        #[arg(long, value_name = "N", default_value_t = 0)]
        rank: u32,
        /// The command [default: a shell]
        #[arg(trailing_var_arg = true, value_name = "CMD")]
        command: Vec<String>,
    },
    /// Run tasks on the nodes of a running job, and exit with the highest of their codes
    Step(super::jobs::step::Args),
    /// List a running job's steps, signal them or cancel one
    Steps(super::jobs::steps::Args),
    /// Reach a job's ports, such as Jupyter's, on this machine
    PortForward(port_forward::Args),
    /// Open a shell or run a command inside a running job, with OpenSSH
    Ssh(ssh::Args),
    /// Print the lines for ~/.ssh/config with which ssh, scp, rsync and VS Code reach job 12 as gpulease-12
    SshConfig,
    /// Connect stdin and stdout to an SSH server inside a job; this is the ProxyCommand of ssh-config
    SshProxy(ssh::ProxyArgs),
    /// From inside a job: say that it has just saved its work
    Checkpointed,
    /// Lease GPUs: wait for the grant and print the lease
    Acquire(request::Args),
    /// Restart a lease's TTL
    Renew {
        /// The lease
        id: u64,
        /// Only if it is held under this fencing token
        #[arg(long, value_name = "N")]
        token: Option<u64>,
    },
    /// Give a lease back
    Release {
        /// The lease
        id: u64,
        /// Only if this is its fencing token
        #[arg(long, value_name = "N")]
        token: Option<u64>,
        /// End it at once, without its grace: kill a job, or as an admin vouch that another user's work has stopped
        #[arg(long)]
        force: bool,
    },
    /// Exit with 0 if a lease is held under a fencing token right now, else with 4
    Check {
        /// The lease
        id: u64,
        /// The fencing token
        #[arg(long, value_name = "N")]
        token: u64,
    },
    /// Run a command here under a lease: renew it, pass a notice on as a signal, kill it on a loss
    Hold(hold::Args),
    #[command(hide = true)]
    Guard(guard::Args),
    /// List jobs and leases
    Ls(list::Args),
    /// Show one job or lease, or sum up an array
    Show {
        /// Its id; 12_3 is index 3 of array 12
        #[arg(value_parser = JobId::parse)]
        id: JobId,
    },
    /// List the jobs that have ended, by user, queue and time
    History(history::HistoryArgs),
    /// Say why a job waits, when it may start, and what would start it now; or why GPUs are idle while jobs wait
    Why {
        /// The job or lease; 12_3 is index 3 of array 12. Without one, the whole fleet is explained
        #[arg(value_parser = JobId::parse)]
        id: Option<JobId>,
    },
    /// Show the queues: their shares, guarantees, borrowing and budgets
    Queues(csv::Format),
    /// Show the GPU-hours of users, queues or classes
    Usage(usage::Args),
    /// Show the fleet, the queues and the jobs, live; q ends it
    Top,
    /// Print a link that opens the dashboard and signs you in, once
    Dashboard,
    /// List GPUs
    Gpus,
    /// List nodes
    Nodes,
    /// List the GPUs and nodes that are out of service or suspected, with why and what would help
    Health {
        #[command(subcommand)]
        command: Option<health::Command>,
    },
    /// Print what has happened
    Events {
        /// Keep printing new events
        #[arg(long, short)]
        follow: bool,
        /// Start after the event with this index
        #[arg(long, value_name = "INDEX")]
        after: Option<u64>,
    },
    /// Show the coordinators
    Status,
    /// Say what an agent would find and could enforce here, and what the nodes lack
    Doctor(super::doctor::Args),
    /// Take one GPU out of service, or put it back
    #[command(subcommand)]
    Gpu(maintenance::GpuCommand),
    /// Add, drain, resume or remove nodes
    #[command(subcommand)]
    Node(NodeCommand),
    /// Show, check or apply the policy
    #[command(subcommand)]
    Policy(policy::Command),
    /// Make, list or revoke bearer tokens
    #[command(subcommand)]
    Token(tokens::Command),
    /// Shut a user out, or let them in again
    #[command(subcommand)]
    User(super::admin::users::Command),
    /// On a login node: get a token for your Unix account
    Login(login::Socket),
    /// Make this machine a login node, on which every account can get a token
    LoginServer(login::ServerArgs),
    /// Show whose token is in use, and its role
    Whoami,
    /// List who has done what with more than a user's rights
    Audit(history::AuditArgs),
    /// Ask for each request of a trace, in order, without waiting or preempting
    Replay(replay::Args),
    /// Measure acquire-and-release cycles
    Bench(bench::Args),
    /// Try the scheduler on a trace, without a cluster
    #[command(subcommand)]
    Sim(sim::Command),
    /// Install Slurm's commands, run one of them (`slurm squeue --me`), or turn a slurm.conf into a policy
    #[command(subcommand)]
    Slurm(super::slurm::Command),
    /// Print the script that completes these commands in a shell
    Completions {
        /// The shell
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Write a manual page for each command
    Man {
        /// Where, such as ~/.local/share/man/man1
        dir: PathBuf,
    },
}

#[derive(Subcommand)]
pub enum NodeCommand {
    /// Add the nodes of a CSV file, or change idle ones
    Import {
        /// Columns: name, gpus, and optionally model, gpu_memory, cpus, memory, capability, uuids
        file: PathBuf,
        /// Only check
        #[arg(long)]
        dry_run: bool,
    },
    /// Give nodes no more work
    Drain(maintenance::DrainArgs),
    /// End the drain of nodes; their health verdicts and offline GPUs stay
    Resume(maintenance::NodeList),
    /// Forget a node without leases, or a silent one, whose jobs you vouch have stopped
    Remove {
        /// The node
        name: String,
    },
}

pub fn positive_duration(text: &str) -> Result<Duration, Invalid> {
    within("it", amounts::duration("the value", text)?, Span::millis(1), limits::MAX_TERM).map(Into::into)
}
