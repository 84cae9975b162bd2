//! Changes to jobs that have been submitted: `update` and `requeue`.

use minicbor::{Decode, Encode};

use crate::model::{
    GpuNeed, LeaseId, Mib, MilliCpus, Name, NodeName, NodeSet, Priority, Request, Shape, Span, Target,
    UserName, limits,
};

/// What a user wants changed. What is absent stays as it is, and an inner `None` removes the setting.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobChange {
    pub name: Option<Name>,
    /// With the request's `nice`.
    pub priority: Option<(Priority, Option<Priority>)>,
    pub time: Option<TimeChange>,
    pub project: Option<Name>,
    pub queue: Option<Name>,
    pub throttle: Option<Option<u32>>,
    pub begin_unix_ms: Option<Option<u64>>,
    pub gpus: Option<GpuNeed>,
    pub nodes: Option<u32>,
    pub cpus: Option<MilliCpus>,
    pub memory: Option<Mib>,
    pub models: Option<Vec<Name>>,
    /// The shape's `node` and `among`.
    pub named_nodes: Option<(Option<NodeName>, Option<NodeSet>)>,
    pub excluded: Option<Option<NodeSet>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TimeChange {
    To(Span),
    /// To each job's own limit. A job without one stays so.
    Add(Span),
    Remove,
}

impl JobChange {
    /// `request` after the change. Its resources change only if it `is_reshaped`, since a job that holds some keeps them.
    pub fn applied_to(&self, request: &Request, is_reshaped: bool) -> Request {
        let (priority, nice) = self.priority.unwrap_or((request.priority, request.nice));
        Request {
            shape: if is_reshaped { self.reshape(&request.shape) } else { request.shape.clone() },
            name: self.name.clone().or(request.name.clone()),
            priority,
            nice,
            time_limit: match self.time {
                None => request.time_limit,
                Some(TimeChange::To(limit)) => Some(limit),
                Some(TimeChange::Add(more)) => {
                    request.time_limit.map(|limit| Span(limit.0 + more.0).min(limits::MAX_TERM))
                }
                Some(TimeChange::Remove) => None,
            },
            project: self.project.clone().or(request.project.clone()),
            queue: self.queue.clone().or(request.queue.clone()),
            ..request.clone()
        }
    }

    pub fn reshape(&self, shape: &Shape) -> Shape {
        let (node, among) = self.named_nodes.clone().unwrap_or((shape.node.clone(), shape.among.clone()));
        let gpus = self.gpus.unwrap_or(shape.gpus);
        let cpus = self.cpus.unwrap_or(shape.cpus);
        Shape {
            gpus,
            nodes: self.nodes.unwrap_or(shape.nodes),
            // As at submission, a job without GPUs has one CPU unless it asks for others.
            cpus: if gpus == GpuNeed::None && cpus.0 == 0 { MilliCpus(1_000) } else { cpus },
            memory: self.memory.unwrap_or(shape.memory),
            models: self.models.clone().unwrap_or(shape.models.clone()),
            node,
            among,
            excluded: self.excluded.clone().unwrap_or(shape.excluded.clone()),
            ..shape.clone()
        }
    }
}

/// The decision that some jobs ask for this from now on.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct JobUpdate {
    /// In rising order.
    #[n(0)]
    pub jobs: Vec<LeaseId>,
    #[n(1)]
    pub request: Request,
    #[n(2)]
    pub throttle: Option<u32>,
    #[n(3)]
    pub begin_unix_ms: Option<u64>,
    /// Of the call. See [`crate::model::Job::change_key`].
    #[n(4)]
    pub key: u64,
}

/// One call to update.
#[derive(Clone, Debug)]
pub struct Update {
    pub target: Target,
    pub change: JobChange,
    /// The same in each retry of the call.
    pub key: u64,
}

/// One call to requeue.
#[derive(Clone, Debug)]
pub struct Requeue {
    pub target: Target,
    pub only: Option<RequeueOnly>,
    /// The jobs are paused until they are resumed.
    pub is_held: bool,
    /// For the jobs that have ended.
    pub change: JobChange,
    /// The same in each retry of the call.
    pub key: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RequeueOnly {
    /// See [`crate::model::Outcome::is_failure`].
    Failed,
    Running,
}

/// The decision that an ended job, or ended jobs of one array, go back in the queue.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Revival {
    /// The jobs, and what they ask for.
    #[n(0)]
    pub update: JobUpdate,
    #[n(1)]
    pub by: UserName,
    #[n(2)]
    pub is_held: bool,
}
