//! The vocabulary that every other module shares: plain data, with no I/O and no clock.
//!
//! Types that derive `Encode` are stored in the log and in snapshots. Their `#[n(..)]` tags are
//! the format: never renumber or reuse one, and make a new field optional.

mod access;
pub mod frames;
mod hardware;
mod idle_fleet;
mod lease;
pub mod limits;
mod log;
mod name;
pub mod planted;
mod policy;
mod refusal;
mod retained;
mod rotation;
mod shared;
mod trace;
mod units;
mod users;
mod why;

pub use access::{
    AuditEntry, Caller, CallingJob, Credential, Invitation, Role, SecretHash, SignIn, SignInStage,
};
pub use hardware::host_list;
pub use hardware::maintenance::{
    Avoid, Chores, Findings, Health, Marks, Order, Remedy, Symptom, Then, Unit, Upkeep, Verdict, Withdrawal,
};
pub use hardware::mig::{Extent, Instance, Mig, Profile};
pub use hardware::node::{Abilities, BENCH_PREFIX, Capability, Gpu, GpuKind, Host, Hosting, Node, Wiring};
pub use hardware::reconciler::{Reconciler, Step, Want};
pub use hardware::resources::Resources;
pub use hardware::session::{Agent, AttemptIdentity, Heard, Part, Report, Revision, Session};
pub use hardware::states::{Availability, GpuStatus, NodeStatus};
pub use idle_fleet::{Blocker, FleetWhy, PendingGroup};
pub use lease::change::{JobChange, JobUpdate, Requeue, RequeueOnly, Revival, TimeChange, Update};
pub use lease::charge::Charge;
pub use lease::constraint::Constraint;
pub use lease::defaults::HostAmounts;
pub use lease::goodput::{Phase, Stretch, Timeline};
pub use lease::hang::{Diagnosis, EvidenceByNode, Hang, ProcessState, RankEvidence};
pub use lease::holder::Holder;
pub use lease::job::{
    Attempt, Blob, BlobId, Condition, Dependency, Ending, EndingKind, Job, JobAsk, JobSpec, Killed, Leases,
    OnLost, Pause, Program, Progress, Standing, Target,
};
pub use lease::notification::{ArrayReport, FailedMember, News, Notification, Notify, NotifyOn, Recipient};
pub use lease::past_runs::{JobTraits, PastRun, PastRuns};
pub use lease::reliance::less_margins;
pub use lease::request::{Ask, GpuNeed, NodeSet, Priority, Request, RequestKey, Shape};
pub use lease::restart::{Kept, Observation, Observed, Restarts, SlowNode};
pub use lease::slice::{GpuPart, Isolation, Slice};
pub use lease::stall::{Activity, Pace, Stall, Steps};
pub use lease::state::{
    Cause, Claim, DelayBound, FencingToken, Grant, GrantOrigin, Lease, LeaseId, LeaseView, Notice, Outcome,
    State,
};
pub use lease::usage::UsageRecord;
pub use lease::used::Used;
pub use log::command::{Batch, Command, Proposal, Right, Submission};
pub use log::event::{Event, EventKind};
pub use log::format::{
    BASE_FORMAT, CHARGES_FORMAT, FORMAT, Format, JOB_PREEMPTOR_FORMAT, NOTIFY_FORMAT, PER_USER_FORMAT,
    PREDICTION_FORMAT, RELEASED_FORMAT, REQUEUE_FORMAT, RESTART_FORMAT, ROTATION_FORMAT,
};
pub use log::halt::{Counters, Epoch, Evidence, Halt, Receipt};
pub use log::recovery::{Recalled, Restore};
pub use name::{GpuUuid, Name, NodeName, Text, UserName};
pub use policy::account::{Account, AccountOwner, Meter, Tally};
pub use policy::devices::{DevicePolicy, EffectiveGpuConfig, GpuRule, HealthPolicy, Mode, XidClass};
pub use policy::quota::{Gpus, Quota};
pub use policy::recovery::{RecoveryPolicy, SPARE_CLASS, Spare, SpareOwner, SparePool, Spares};
pub use policy::rules::{EffectivePriority, Priorities, QueueNode, Rules};
pub use policy::settings::{Allowance, Policy, Retention, UserLimits};
pub use policy::sharing::{
    Budget, CalendarState, Class, DEFAULT_QUEUE, GpuTime, Groups, Period, PeriodStarts, Queue, QueueChange,
    Reservation, Sharing, Window,
};
pub use refusal::{Invalid, Refusal, RefusalKind};
pub use retained::{Capacity, Retained};
pub use rotation::{CaChange, Rotation, RotationStage};
pub use shared::Shared;
pub use trace::{FaultKind, FaultLog, Outage, Trace, TracedJob};
pub use units::{Mib, MilliCpus, Ppm, Span, Time, count};
pub use users::{Disabled, UserChange};
pub use why::{Reason, Victim, Why};

/// The variable that makes an agent tell a job its ids by Slurm's names.
pub const SLURM_MARK: (&str, &str) = ("SLURM_CLUSTER_NAME", "gpulease");
/// Lists the variables that an agent has set for want of the job's own. A job that the job submits gets its own.
pub const DEFAULTS_VARIABLE: &str = "GPULEASE_DEFAULTS";
