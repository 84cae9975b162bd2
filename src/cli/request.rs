//! The flags that say what is wanted.

use crate::input::amounts;
use crate::model::{Invalid, Span, limits};
use crate::wire::{self, api};

// Amounts are read as text, so that each error names its flag and `-1` is a value, not a flag.
#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// GPUs on each node: a whole number, or a fraction of one [default: 1]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    gpus: Option<String>,
    /// A share of one GPU, by its memory
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    gpu_memory: Option<String>,
    /// One MIG instance of this profile, such as 1g.10gb
    #[arg(long, value_name = "PROFILE")]
    mig: Option<String>,
    /// How many nodes; all are granted together or none [default: 1]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    nodes: Option<String>,
    /// Only this node, or any of a list such as n[01-04],big
    #[arg(long, value_name = "NODES")]
    node: Option<String>,
    /// None of these nodes
    #[arg(long, value_name = "NODES")]
    exclude: Option<String>,
    /// Only nodes with these labels or GPU models, such as "(a100|h100)&rack=r1"
    #[arg(long, value_name = "FEATURES")]
    constraint: Option<String>,
    /// Only nodes that have one value of this label, such as rack
    #[arg(long, value_name = "LABEL")]
    within: Option<String>,
    /// CPUs on each node [default for a job: in proportion to its part of the node's GPUs]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    cpus: Option<String>,
    /// Memory on each node [default for a job: in proportion to its part of the node's GPUs]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    memory: Option<String>,
    /// Any of these GPU models, such as A100,H100
    #[arg(long, value_name = "MODELS", value_delimiter = ',')]
    model: Vec<String>,
    /// Only GPUs with at least this much memory
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    min_gpu_memory: Option<String>,
    /// Only GPUs of at least this compute capability, such as 8.0
    #[arg(long, value_name = "X.Y")]
    min_capability: Option<String>,
    /// Only GPUs of at most this compute capability
    #[arg(long, value_name = "X.Y")]
    max_capability: Option<String>,
    /// Higher goes first among your own requests. An admin's, or one that the policy gives that
    /// right, also passes and preempts other users'. One below 0 lets everyone else go first [default: 0]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    priority: Option<String>,
    /// The queue to count in [default: the one that lists you, else default]
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,
    /// The kind of work: training, inference, interactive, best-effort, or one of the policy's
    #[arg(long, value_name = "NAME")]
    class: Option<String>,
    /// What its GPU-hours are billed to, such as a grant; `usage --by project` adds them up
    #[arg(long, value_name = "NAME")]
    project: Option<String>,
    /// How long the job has to save and stop, from its signal until it is killed [default: the policy's, 30s]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    grace: Option<String>,
    /// Time limit. The job is signalled when it is reached, and killed after its grace. Write 2h, or as in Slurm, 90 (minutes) or 1-12:00:00
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    time: Option<String>,
    /// Only on nodes where you have no other job or lease
    #[arg(long)]
    spread: bool,
    /// A name to show in lists
    #[arg(long)]
    name: Option<String>,
    /// A lease ends if it is not renewed for this long [default: 30s]. A job follows --on-lost once its node is silent for this long [default: 60s]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    ttl: Option<String>,
    /// Exit with 3 if it cannot start now; neither queue nor preempt
    #[arg(long)]
    no_wait: bool,
    /// Makes it safe to run the command again: the same key gets the same answer
    #[arg(long, value_name = "KEY")]
    request_id: Option<String>,
}

pub fn read<T>(
    flag: &str,
    text: &Option<String>,
    parse: impl Fn(&str, &str) -> Result<T, Invalid>,
) -> Result<Option<T>, Invalid> {
    text.as_deref().map(|text| parse(flag, text)).transpose()
}

/// The part of a request that `--gpus` and `--gpu-memory` give, unchecked.
pub fn gpu_part(gpus: &Option<String>, gpu_memory: &Option<String>) -> Result<api::Request, Invalid> {
    let number = |flag: &str, text: &str| {
        text.trim().parse().map_err(|_| Invalid::value(flag, text, "is not a number; write it like 2 or 0.5"))
    };
    Ok(api::Request {
        gpus: read("gpus", gpus, number)?,
        gpu_memory_mib: read("gpu-memory", gpu_memory, amounts::size)?.map(|size| size.0),
        ..api::Request::default()
    })
}

/// `flags`, with what a `script` asks for wherever they say nothing.
pub fn over(flags: api::Request, script: api::Request) -> api::Request {
    let has_gpus = flags.gpus.is_some() || flags.gpu_memory_mib.is_some() || flags.mig.is_some();
    let nice = if flags.signed_priority() == 0 { script.nice } else { flags.nice };
    api::Request {
        gpus: if has_gpus { flags.gpus } else { script.gpus },
        mig: if has_gpus { flags.mig } else { script.mig },
        min_gpu_memory_mib: flags
            .min_gpu_memory_mib
            .or(script.min_gpu_memory_mib.filter(|_| flags.models.is_empty())),
        models: if flags.models.is_empty() { script.models } else { flags.models },
        nodes: flags.nodes.or(script.nodes),
        node: flags.node.or(script.node),
        exclude: flags.exclude.or(script.exclude),
        constraint: flags.constraint.or(script.constraint),
        exclusive: flags.exclusive || script.exclusive,
        class: flags.class.or(script.class),
        nice,
        cpu_milli: flags.cpu_milli.or(script.cpu_milli),
        memory_mib: flags.memory_mib.or(script.memory_mib),
        time_limit_ms: flags.time_limit_ms.or(script.time_limit_ms),
        name: flags.name.or(script.name),
        queue: flags.queue.or(script.queue),
        project: flags.project.or(script.project),
        ..flags
    }
}

impl Args {
    /// The call, checked as the cluster will check it.
    pub fn call(&self) -> Result<api::AcquireRequest, Invalid> {
        self.unchecked().and_then(|call| wire::ask_from("", &call).map(|_| call))
    }

    pub fn unchecked(&self) -> Result<api::AcquireRequest, Invalid> {
        let gpus = gpu_part(&self.gpus, &self.gpu_memory)?;
        let size = |flag, text| Ok::<_, Invalid>(read(flag, text, amounts::size)?.map(|size| size.0));
        let priority = read("priority", &self.priority, amounts::priority)?.unwrap_or(0);
        let request = api::Request {
            mig: self.mig.clone(),
            nodes: read("nodes", &self.nodes, amounts::whole_within(1, limits::NODES_PER_LEASE))?,
            node: self.node.clone(),
            exclude: self.exclude.clone(),
            constraint: self.constraint.clone(),
            within: self.within.clone(),
            cpu_milli: read("cpus", &self.cpus, amounts::cpus)?.map(|cpus| cpus.0),
            memory_mib: size("memory", &self.memory)?,
            models: self.model.clone(),
            min_gpu_memory_mib: size("min-gpu-memory", &self.min_gpu_memory)?,
            min_capability: self.min_capability.clone(),
            max_capability: self.max_capability.clone(),
            priority: priority.max(0).unsigned_abs(),
            nice: priority.min(0).unsigned_abs(),
            ttl_ms: read("ttl", &self.ttl, amounts::duration)?.map(Span::as_millis),
            grace_ms: read("grace", &self.grace, amounts::duration)?.map(Span::as_millis),
            time_limit_ms: read("time", &self.time, amounts::time_limit)?.map(Span::as_millis),
            spread: self.spread,
            name: self.name.clone(),
            queue: self.queue.clone(),
            class: self.class.clone(),
            project: self.project.clone(),
            ..gpus
        };
        Ok(api::AcquireRequest {
            request: Some(request),
            wait: !self.no_wait,
            request_id: self.request_id.clone(),
        })
    }
}
