//! What the log carries: explicit decisions, which the ledger checks and never second-guesses.

use minicbor::{Decode, Encode};

use crate::model::{
    Agent, AuditEntry, Avoid, Blob, CaChange, CalendarState, Caller, Cause, Claim, Dependency, Disabled,
    Ending, Format, GpuNeed, GpuUuid, GrantOrigin, Halt, Health, Invitation, JobSpec, JobUpdate, Lease,
    LeaseId, Mib, Name, Node, NodeName, Part, Policy, Program, Recalled, Refusal, Request, RequestKey,
    SecretHash, Shared, Slice, Span, Text, Unit, UserName, Withdrawal,
};

/// One Raft entry.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Proposal {
    /// Starts a new epoch, which shuts out every batch planned before it.
    #[n(0)]
    Open {
        /// Becomes the first admin's token in a ledger that has none.
        #[n(0)]
        founder: SecretHash,
        #[n(1)]
        unix_ms: u64,
    },
    #[n(1)]
    Batch(#[n(0)] Batch),
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Batch {
    #[n(0)]
    pub epoch: u64,
    /// From 1 in each epoch.
    #[n(1)]
    pub sequence: u64,
    /// Added to cluster time before the commands run.
    #[n(2)]
    pub elapsed: Span,
    /// The leader's wall clock, for display, calendars and the fading of past use.
    #[n(3)]
    pub unix_ms: u64,
    #[n(4)]
    pub commands: Vec<Command>,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Command {
    /// Queues a lease under the next id.
    #[n(0)]
    Submit {
        #[n(0)]
        user: UserName,
        #[n(1)]
        request: Request,
        #[n(2)]
        key: Option<RequestKey>,
    },
    /// Remembers a refusal, so that a late copy of the request is not granted after all.
    #[n(1)]
    Refuse {
        #[n(0)]
        key: RequestKey,
        #[n(1)]
        refusal: Refusal,
        /// Whose request it was.
        #[n(2)]
        user: Option<UserName>,
    },
    #[n(2)]
    Grant {
        #[n(0)]
        lease: LeaseId,
        #[n(1)]
        slices: Vec<Slice>,
        #[n(2)]
        origin: Option<Box<GrantOrigin>>,
    },
    /// Gives `victims` notice, drops the claims of `displaced`, and holds the room for `lease`. For a job that keeps
    /// nodes between two attempts, the claim takes the place of those.
    #[n(3)]
    Claim {
        #[n(0)]
        lease: LeaseId,
        #[n(1)]
        claim: Claim,
        #[n(2)]
        victims: Vec<LeaseId>,
        #[n(3)]
        displaced: Vec<LeaseId>,
        /// With `None`, the ledger checks that the others asked for a lower priority.
        #[n(4)]
        right: Option<Right>,
    },
    #[n(4)]
    Renew(#[n(0)] LeaseId),
    /// The holder has stopped, or the pending job has given up.
    #[n(5)]
    Release(#[n(0)] LeaseId),
    /// Someone other than the holder wants a running lease to end, so it gets notice. A job can be
    /// cancelled in any state, and is not requeued after that.
    #[n(6)]
    Cancel {
        #[n(0)]
        lease: LeaseId,
        #[n(1)]
        by: UserName,
    },
    /// Acts on the lease's deadline, which has passed.
    #[n(7)]
    Timeout(#[n(0)] LeaseId),
    /// Adds nodes, or replaces idle ones of the same names.
    #[n(8)]
    PutNodes(#[n(0)] Vec<Node>),
    #[n(9)]
    SetPolicy(#[n(0)] Box<Policy>),
    #[n(10)]
    AddCredential {
        #[n(0)]
        hash: SecretHash,
        #[n(1)]
        caller: Caller,
    },
    #[n(11)]
    Revoke(#[n(0)] SecretHash),
    /// Queues a job, or an array of them, under the next ids.
    #[n(12)]
    SubmitJobs(#[n(0)] Box<Submission>),
    /// An attempt has no processes left on one of its nodes.
    #[n(13)]
    Finish {
        #[n(0)]
        part: Part,
        #[n(1)]
        ending: Ending,
    },
    #[n(14)]
    Checkpointed {
        #[n(0)]
        part: Part,
        #[n(1)]
        count: u64,
    },
    /// An agent is new, or has restarted, or has found other hardware.
    #[n(15)]
    Join {
        #[n(0)]
        agent: Agent,
        #[n(1)]
        node: Node,
    },
    #[n(16)]
    Heartbeat(#[n(0)] NodeName),
    /// The node's agent has shown that nothing runs there but what is wanted.
    #[n(17)]
    Open(#[n(0)] NodeName),
    /// The node's agent cannot take work.
    #[n(18)]
    Blame {
        #[n(0)]
        node: NodeName,
        #[n(1)]
        problem: Text,
    },
    /// Acts on a node's silence.
    #[n(19)]
    Silence(#[n(0)] NodeName),
    /// Gives up the jobs of a node that is silent, and forgets it once nothing is charged to it.
    #[n(20)]
    RemoveNode(#[n(0)] NodeName),
    /// The calendar has moved on. Use is counted from the first of these.
    #[n(21)]
    SetCalendar(#[n(0)] CalendarState),
    /// Sets, moves or with `None` drops the room that a pending job gathers.
    #[n(22)]
    Gather {
        #[n(0)]
        lease: LeaseId,
        #[n(1)]
        claim: Option<Claim>,
    },
    /// Gives a running lease notice, for the reservation of this name.
    #[n(23)]
    EvictForReservation {
        #[n(0)]
        lease: LeaseId,
        #[n(1)]
        reservation: Name,
    },
    /// Gives a lease notice for its hardware's sake, unless it has one.
    #[n(24)]
    Evict {
        #[n(0)]
        lease: LeaseId,
        #[n(1)]
        cause: Cause,
    },
    /// Takes a GPU offline or drains a node, or with `None` ends that.
    #[n(25)]
    Withdraw {
        #[n(0)]
        unit: Unit,
        #[n(1)]
        withdrawal: Option<Withdrawal>,
        #[n(2)]
        by: UserName,
    },
    #[n(26)]
    SetHealth {
        #[n(0)]
        unit: Unit,
        #[n(1)]
        health: Health,
        /// The operator who has overruled the verdict.
        #[n(2)]
        by: Option<UserName>,
    },
    /// So much of a GPU's memory is used by processes outside gpulease.
    #[n(27)]
    Outside {
        #[n(0)]
        gpu: GpuUuid,
        #[n(1)]
        amount: Mib,
    },
    #[n(28)]
    Pause {
        #[n(0)]
        lease: LeaseId,
        #[n(1)]
        by: UserName,
    },
    /// With `gpus`, the job asks for those from now on.
    #[n(29)]
    Resume {
        #[n(0)]
        lease: LeaseId,
        #[n(1)]
        gpus: Option<GpuNeed>,
    },
    #[n(30)]
    Idle {
        #[n(0)]
        lease: LeaseId,
        #[n(1)]
        node: NodeName,
        #[n(2)]
        is_idle: bool,
    },
    #[n(31)]
    Avoid {
        #[n(0)]
        lease: LeaseId,
        #[n(1)]
        avoid: Avoid,
    },
    /// Keeps all jobs of a program from these places, and from no others.
    #[n(32)]
    ExcludeProgram {
        #[n(0)]
        program: Program,
        #[n(1)]
        places: Vec<Avoid>,
    },
    /// Stops waiting for processes that will not die. The node is closed until they have.
    #[n(33)]
    GiveUp(#[n(0)] Part),
    /// Also forgets those that have expired.
    #[n(34)]
    Invite(#[n(0)] Invitation),
    /// Ends the invitation of this coordinator.
    #[n(35)]
    Uninvite(#[n(0)] u64),
    /// Every member can read this format, so it may be used from now on.
    #[n(36)]
    Upgrade(#[n(0)] Format),
    /// For the audit trail.
    #[n(37)]
    Note(#[n(0)] AuditEntry),
    /// Adds a credential that expires, and forgets those that expired long ago.
    #[n(38)]
    Issue {
        #[n(0)]
        hash: SecretHash,
        #[n(1)]
        caller: Caller,
        #[n(2)]
        expires_unix_ms: u64,
    },
    /// Ends the recovery from a restore.
    #[n(39)]
    Recovered,
    /// Ends a job that has succeeded since the backup, and pauses one that may be done.
    #[n(40)]
    Recall {
        #[n(0)]
        node: NodeName,
        #[n(1)]
        attempt: Recalled,
    },
    /// A webhook has had the events up to this one.
    #[n(41)]
    Delivered {
        #[n(0)]
        hook: u64,
        #[n(1)]
        event: u64,
    },
    /// These notifications of the user have been sent, or given up.
    #[n(80)]
    Notified {
        #[n(0)]
        user: UserName,
        #[n(1)]
        numbers: Vec<u64>,
    },
    /// Adds a sign-in code for the holder of `token`.
    #[n(42)]
    IssueCode {
        #[n(0)]
        code: SecretHash,
        #[n(1)]
        token: SecretHash,
        #[n(2)]
        life: Span,
    },
    /// Uses up a sign-in code, and adds the session that a browser gets for it.
    #[n(43)]
    RedeemCode {
        #[n(0)]
        code: SecretHash,
        #[n(1)]
        session: SecretHash,
        #[n(2)]
        life: Span,
    },
    /// The cluster has lost changes, or has learned more of those that it has lost.
    #[n(44)]
    Halt(#[n(0)] Halt),
    /// Ends a halt, and starts a recovery that lasts for `wait` at least.
    #[n(45)]
    Recover {
        #[n(0)]
        wait: Span,
    },
    /// Drops those of a job's dependencies that have been met, or ends the job if one never can be.
    #[n(46)]
    UpdateDependent(#[n(0)] LeaseId),
    /// Cancels a job without its grace, even if that has begun.
    #[n(47)]
    Kill {
        #[n(0)]
        lease: LeaseId,
        #[n(1)]
        by: UserName,
    },
    /// Revokes the user's tokens, and refuses new ones.
    #[n(48)]
    Disable {
        #[n(0)]
        user: UserName,
        #[n(1)]
        disabled: Disabled,
    },
    #[n(49)]
    Enable(#[n(0)] UserName),
    /// Makes the attempt under way the job's last.
    #[n(50)]
    ForbidRestart(#[n(0)] LeaseId),
    /// A machine has joined with this invitation.
    #[n(51)]
    UseInvitation(#[n(0)] SecretHash),
    #[n(52)]
    RevokeInvitation(#[n(0)] SecretHash),
    #[n(53)]
    ChangeCa(#[n(0)] CaChange),
    #[n(60)]
    UpdateJobs(#[n(0)] Box<JobUpdate>),
    /// Gives a running job notice, after which it queues again.
    #[n(61)]
    Requeue {
        #[n(0)]
        lease: LeaseId,
        #[n(1)]
        by: UserName,
        #[n(2)]
        key: u64,
    },
    #[n(62)]
    RequeueEnded(#[n(0)] Box<crate::model::Revival>),
    /// Removes the command and environment of an ended job, which can then no longer be requeued.
    #[n(63)]
    DropProgram(#[n(0)] LeaseId),
    /// The time has come before which the job was not to start.
    #[n(64)]
    Begin(#[n(0)] LeaseId),
    /// Notes what a job's nodes have shown of its attempt under way.
    #[n(54)]
    Observe {
        #[n(0)]
        lease: LeaseId,
        #[n(1)]
        observation: Box<crate::model::Observation>,
    },
    /// Charges the owner for its spares so far, and replaces them.
    #[n(55)]
    SetSpares {
        #[n(0)]
        owner: crate::model::SpareOwner,
        #[n(1)]
        spares: Vec<crate::model::Spare>,
    },
}

/// By what right a claim takes room from others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Right {
    /// With that of its class and queues.
    #[n(0)]
    Priority,
    #[n(1)]
    Guarantee,
    #[n(2)]
    Reserve,
    #[n(3)]
    Loan,
    #[n(4)]
    Defragment,
    #[n(5)]
    Idle,
    #[n(6)]
    Spare,
}

/// To follow "preempted by lease 7".
impl std::fmt::Display for Right {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Right::Priority => "",
            Right::Guarantee => ", whose queue takes back its guarantee",
            Right::Reserve => ", whose class takes back its reserve",
            Right::Loan => ", whose backfill reservation it had borrowed",
            Right::Defragment => ", to move elsewhere",
            Right::Spare => ", which needs the spare node that it had borrowed",
            Right::Idle => ", since its GPUs were idle",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Submission {
    #[n(0)]
    pub user: UserName,
    #[n(1)]
    pub request: Request,
    #[n(2)]
    pub key: Option<RequestKey>,
    #[n(3)]
    pub spec: JobSpec,
    /// Those of the spec that the ledger lacks.
    #[n(4)]
    pub blobs: Vec<Shared<Blob>>,
    /// Empty unless it is an array.
    #[n(5)]
    pub indexes: Vec<u32>,
    #[n(6)]
    pub after: Vec<Dependency>,
    /// Its jobs are paused from the start. It is never false.
    #[n(7)]
    pub is_held: Option<bool>,
    #[n(8)]
    pub begin_unix_ms: Option<u64>,
}

impl Command {
    /// A grant that passed nobody.
    pub fn grant(lease: LeaseId, slices: Vec<Slice>) -> Command {
        Command::Grant { lease, slices, origin: None }
    }

    /// What cancels `lease`, unless it is ending in that way already. A client's lease keeps its grace in
    /// any case, since nothing can kill its holder.
    pub fn to_cancel(lease: &Lease, by: &UserName, skips_grace: bool) -> Option<Command> {
        let cancel = Command::Cancel { lease: lease.id, by: by.clone() };
        match &lease.job {
            _ if lease.outcome().is_some() => None,
            Some(job) if skips_grace && lease.held().is_some() => {
                (!job.is_killed()).then(|| Command::Kill { lease: lease.id, by: by.clone() })
            }
            Some(job) => job.pending_termination.is_none().then_some(cancel),
            None if lease.is_queued() => Some(Command::Release(lease.id)),
            None => lease.is_running().then_some(cancel),
        }
    }

    /// A rough size, in items of at most a few hundred bytes, by which batches are bounded.
    pub fn weight(&self) -> usize {
        let of_slices = |slices: &[Slice]| slices.iter().map(|slice| 1 + slice.gpus.len()).sum();
        1 + match self {
            Command::Submit { request, .. } => {
                request.shape.models.len() + request.shape.listed_bytes() / 256
            }
            Command::UpdateJobs(update) => update.jobs.len() + update.request.shape.listed_bytes() / 256,
            Command::RequeueEnded(revival) => {
                revival.update.jobs.len() + revival.update.request.shape.listed_bytes() / 256
            }
            Command::Grant { slices, .. } => of_slices(slices),
            Command::Claim { claim, victims, .. } => of_slices(&claim.slices) + victims.len(),
            Command::PutNodes(nodes) => nodes.iter().map(|node| 1 + node.gpus.len()).sum(),
            Command::SetPolicy(policy) => {
                policy.users.len() + policy.sharing.queues.len() + policy.devices.rules.len()
            }
            Command::Gather { claim: Some(claim), .. } => of_slices(&claim.slices),
            Command::SubmitJobs(new) => {
                let bytes: usize = new.blobs.iter().map(|blob| blob.bytes.len()).sum();
                new.indexes.len()
                    + new.indexes.len().max(1) * new.after.len()
                    + (bytes + new.request.shape.listed_bytes()) / 256
            }
            Command::Join { node, .. } => {
                let instances =
                    node.gpus.iter().flat_map(|gpu| &gpu.mig).map(|mig| 4 + mig.possible.len() / 4);
                node.gpus.len() * (1 + node.gpus.len() / 16) + instances.sum::<usize>()
            }
            Command::SetSpares { spares, .. } => spares.iter().map(|it| 1 + it.slice.gpus.len()).sum(),
            Command::Observe { observation, .. } => match &**observation {
                crate::model::Observation::Evidence(_, ranks) => ranks.len(),
                _ => 2,
            },
            Command::Avoid { avoid, .. } => avoid.gpus.len() / 4,
            Command::ExcludeProgram { places, .. } => places.iter().map(|it| 1 + it.gpus.len() / 4).sum(),
            Command::Finish { .. } | Command::Blame { .. } | Command::Note(_) | Command::Recall { .. } => 2,
            Command::Evict { .. } | Command::Withdraw { .. } | Command::SetHealth { .. } => 2,
            _ => 0,
        }
    }
}
