//! The rules that an admin sets for everyone.

use std::collections::BTreeMap;

use minicbor::{Decode, Decoder, Encode, decode};

use crate::model::{DevicePolicy, Outcome, Ppm, Priority, RecoveryPolicy, Sharing, Span, UserName, limits};

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Policy {
    #[n(0)]
    pub default_grace: Span,
    #[n(1)]
    pub max_grace: Span,
    #[n(2)]
    pub max_priority: Priority,
    /// The part of the pool's GPUs that one user may hold.
    #[n(3)]
    pub max_share: Ppm,
    /// Treats every request as if it asked to be spread.
    #[n(4)]
    pub spread: bool,
    #[n(5)]
    pub users: BTreeMap<UserName, UserLimits>,
    #[cbor(n(6), decode_with = "decode_sharing", nil = "first_sharing")]
    pub sharing: Sharing,
    #[n(7)]
    #[cbor(default)]
    pub devices: DevicePolicy,
    #[n(8)]
    pub allowance: Option<Allowance>,
    #[n(9)]
    pub retention: Option<Retention>,
    /// Whether the priority that a user asks for passes and preempts other users' work. Absent for no.
    #[n(10)]
    pub priority_over_others: Option<bool>,
    /// The most GPUs that one user may hold.
    #[n(11)]
    pub max_gpus: Option<Ppm>,
    /// Absent for [`RecoveryPolicy::DEFAULT`].
    #[n(12)]
    pub recovery: Option<Box<RecoveryPolicy>>,
}

/// How much one user may ask of the coordinators.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Allowance {
    /// Jobs and leases that wait.
    #[n(0)]
    pub queued: Option<u32>,
    /// In a second.
    #[n(1)]
    pub calls: Option<u32>,
    /// Streams of events, and calls that wait for a lease to change.
    #[n(2)]
    pub watchers: Option<u32>,
    /// Leases that clients hold or wait for. Jobs do not count.
    #[n(3)]
    pub leases: Option<u32>,
    /// Among the jobs and leases that wait. The scheduler tries each in every pass.
    #[n(4)]
    pub distinct_requests: Option<u32>,
    /// Of the distinct commands, scripts and environments of live jobs.
    #[n(5)]
    pub submitted_mib: Option<u32>,
}

/// How much history is kept. What is absent has its default in [`limits`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Retention {
    #[n(0)]
    pub keep: Option<Span>,
    #[n(1)]
    pub max_jobs: Option<u32>,
    #[n(2)]
    pub keep_audit: Option<Span>,
    /// How long after its end a job can be requeued.
    #[n(3)]
    pub requeue_for: Option<Span>,
}

impl Allowance {
    /// What a user has where the policy sets nothing.
    pub(crate) const DEFAULT: Allowance = Allowance {
        queued: Some(limits::QUEUED),
        calls: Some(limits::CALLS),
        watchers: Some(limits::WATCHERS),
        leases: Some(limits::CLIENT_LEASES),
        distinct_requests: Some(limits::DISTINCT_REQUESTS),
        submitted_mib: Some(limits::SUBMITTED_MIB),
    };

    pub(crate) fn or(self, other: Allowance) -> Allowance {
        Allowance {
            queued: self.queued.or(other.queued),
            calls: self.calls.or(other.calls),
            watchers: self.watchers.or(other.watchers),
            leases: self.leases.or(other.leases),
            distinct_requests: self.distinct_requests.or(other.distinct_requests),
            submitted_mib: self.submitted_mib.or(other.submitted_mib),
        }
    }
}

/// Exceptions for one user.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct UserLimits {
    #[n(0)]
    pub max_priority: Option<Priority>,
    #[n(1)]
    pub max_share: Option<Ppm>,
    #[n(2)]
    pub spread: Option<bool>,
    #[n(3)]
    pub allowance: Option<Allowance>,
    #[n(4)]
    pub priority_over_others: Option<bool>,
    #[n(5)]
    pub max_gpus: Option<Ppm>,
}

/// Formats 1 and 2 have no such field.
fn first_sharing() -> Option<Sharing> {
    Some(Sharing::before_predictions())
}

fn decode_sharing<C>(decoder: &mut Decoder<'_>, context: &mut C) -> Result<Sharing, decode::Error> {
    Sharing::decode(decoder, context)
}

impl Default for Policy {
    fn default() -> Policy {
        Policy {
            default_grace: Span::secs(30),
            max_grace: Span::secs(600),
            max_priority: 100,
            max_share: Ppm::WHOLE,
            spread: false,
            users: BTreeMap::new(),
            sharing: Sharing::default(),
            devices: DevicePolicy::default(),
            allowance: None,
            retention: None,
            priority_over_others: None,
            max_gpus: None,
            recovery: None,
        }
    }
}

impl Policy {
    /// See [`Sharing::before_predictions`].
    pub fn before_predictions() -> Policy {
        Policy { sharing: Sharing::before_predictions(), ..Policy::default() }
    }

    pub fn recovery(&self) -> &RecoveryPolicy {
        static DEFAULT: RecoveryPolicy = RecoveryPolicy::DEFAULT;
        self.recovery.as_deref().unwrap_or(&DEFAULT)
    }

    pub fn max_share_of(&self, user: &UserName) -> Ppm {
        self.users.get(user).and_then(|user| user.max_share).unwrap_or(self.max_share)
    }

    pub fn max_gpus_of(&self, user: &UserName) -> Option<Ppm> {
        self.users.get(user).and_then(|user| user.max_gpus).or(self.max_gpus)
    }

    /// How long a job that has ended with `outcome` can be requeued.
    pub fn requeue_time(&self, outcome: Outcome) -> Span {
        let set = self.retention.and_then(|it| it.requeue_for).unwrap_or(limits::REQUEUE_FOR);
        if outcome.is_ok() { set.min(limits::REQUEUE_SUCCEEDED_FOR) } else { set }
    }

    pub fn spreads(&self, user: &UserName) -> bool {
        self.users.get(user).and_then(|user| user.spread).unwrap_or(self.spread)
    }
}
