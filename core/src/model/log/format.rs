//! The versions of what coordinators store and send each other.
//!
//! A cluster has one format, which is in its ledger. Its leader uses nothing of a later one, and
//! raises it once every member and every agent in touch knows that. So builds of several formats can be members together.

use crate::model::{CalendarState, Command, Condition, Ending, Invitation, Policy, Request, Role};

pub type Format = u8;

/// The latest that this build knows. Each has only added to the one before.
pub const FORMAT: Format = 6;
/// That of a ledger that has never been raised. Builds from before it cannot be mixed with later ones.
pub const BASE_FORMAT: Format = 3;
/// That of the last release. Its builds can be members beside this one, and can open a directory that is still in it.
pub const RELEASED_FORMAT: Format = 5;
/// From this one on, each user has records of their own, and no job's end changes other jobs by itself.
pub const PER_USER_FORMAT: Format = 6;
/// From this one on, each attempt has a record of its use, and its agents say how long it ran.
pub const CHARGES_FORMAT: Format = 6;
/// From this one on, a notice says whether the preemptor is a job.
pub const JOB_PREEMPTOR_FORMAT: Format = 6;
/// From this one on, the CA can be rotated, and the ledger counts the uses of join tokens.
pub const ROTATION_FORMAT: Format = 6;
/// From this one on, a job can ask for notifications.
pub const NOTIFY_FORMAT: Format = 6;
/// From this one on, jobs can be updated and requeued, and the ledger keeps the programs of ended jobs for that.
pub const REQUEUE_FORMAT: Format = 6;
/// From this one on, jobs are watched for hangs, restart in place, have spares and keep a timeline.
pub const RESTART_FORMAT: Format = 6;
/// From this one on, the ledger records run times, and backfill reservations bound what predictions may cost them.
pub const PREDICTION_FORMAT: Format = 6;

impl Command {
    /// The first format that has all of it, and what that is for people.
    pub fn format(&self) -> (Format, &'static str) {
        match self {
            Command::Note(_) | Command::Recovered | Command::Recall { .. } | Command::Delivered { .. } => {
                (4, "this")
            }
            Command::IssueCode { .. } | Command::RedeemCode { .. } => (6, "a link that signs in"),
            Command::Halt(_) | Command::Recover { .. } => (6, "a halt"),
            Command::SetCalendar(CalendarState { starts: Some(_), .. })
            | Command::Finish {
                ending:
                    Ending { ran: Some(_), .. } | Ending { used: Some(_), .. } | Ending { killed: Some(_), .. },
                ..
            } => (CHARGES_FORMAT, "this"),
            Command::ChangeCa(_) => (ROTATION_FORMAT, "rotating the CA"),
            Command::RevokeInvitation(_) => (ROTATION_FORMAT, "revoking a join token"),
            Command::UseInvitation(_) | Command::Invite(Invitation { uses: Some(_), .. }) => {
                (ROTATION_FORMAT, "this")
            }
            Command::Notified { .. } => (NOTIFY_FORMAT, "a notification"),
            Command::SubmitJobs(new) if new.spec.notify.is_some() => (NOTIFY_FORMAT, "a notification"),
            Command::Observe { .. } | Command::SetSpares { .. } => (RESTART_FORMAT, "this"),
            Command::Gather { claim: Some(claim), .. } if claim.bound.is_some() => {
                (PREDICTION_FORMAT, "this")
            }
            Command::Grant { origin: Some(origin), .. } if origin.is_short.is_some() => {
                (PREDICTION_FORMAT, "this")
            }
            Command::UpdateJobs(_) => (REQUEUE_FORMAT, "updating a job"),
            Command::Requeue { .. } | Command::RequeueEnded(_) => (REQUEUE_FORMAT, "requeueing a job"),
            Command::DropProgram(_) | Command::Begin(_) => (REQUEUE_FORMAT, "this"),
            Command::Submit { request, .. } if let Some(flag) = later_flag(request) => (6, flag),
            Command::SubmitJobs(new) if let Some(flag) = later_flag(&new.request) => (6, flag),
            Command::SubmitJobs(new) if let Some(flag) = later_job_flag(new) => (6, flag),
            Command::SubmitJobs(new) if new.is_held.is_some() => (6, "--hold"),
            Command::SubmitJobs(new) if new.begin_unix_ms.is_some() => (6, "--begin"),
            Command::SetPolicy(policy) if let Some(key) = later_key(policy) => (6, key),
            Command::ForbidRestart(_) => (6, "forbidding a restart"),
            Command::Kill { .. } => (6, "ending a job without its grace"),
            Command::Disable { .. } | Command::Enable(_) => (6, "disabling a user"),
            Command::Refuse { user: Some(_), .. } | Command::UpdateDependent(_) => (PER_USER_FORMAT, "this"),
            Command::Issue { .. } => (4, "a token that expires"),
            Command::AddCredential { caller, .. }
                if matches!(caller.role, Role::Viewer | Role::QueueAdmin | Role::Login) =>
            {
                (4, "this role")
            }
            Command::SetPolicy(policy) if has_priority_rights(policy) => (6, "priority_over_others"),
            Command::SetPolicy(policy) if has_later_allowance(policy) => {
                (PER_USER_FORMAT, "a policy with max_leases, max_distinct_requests or max_submitted_mib")
            }
            Command::SetPolicy(policy) if has_format_4(policy) => {
                (4, "a policy with admins, [history] or limits on calls, watchers or queued work")
            }
            Command::SubmitJobs(new) if new.spec.on_lost == crate::model::OnLost::Freeze => {
                (6, "--on-lost freeze")
            }
            Command::SubmitJobs(new) if new.spec.first_node_only.is_some() => (6, "a job with steps"),
            Command::SubmitJobs(new) if new.spec.snapshot.is_some() => (6, "--snapshot"),
            Command::SubmitJobs(new) if new.spec.continuations.is_some() => (6, "--on-timeout requeue"),
            Command::SubmitJobs(new) if new.spec.directory.is_some() => (CHARGES_FORMAT, "this"),
            Command::Submit { .. }
            | Command::Refuse { .. }
            | Command::Grant { .. }
            | Command::Claim { .. }
            | Command::Renew { .. }
            | Command::Release { .. }
            | Command::Cancel { .. }
            | Command::Timeout { .. }
            | Command::PutNodes { .. }
            | Command::SetPolicy { .. }
            | Command::AddCredential { .. }
            | Command::Revoke { .. }
            | Command::SubmitJobs { .. }
            | Command::Finish { .. }
            | Command::Checkpointed { .. }
            | Command::Join { .. }
            | Command::Heartbeat { .. }
            | Command::Open { .. }
            | Command::Blame { .. }
            | Command::Silence { .. }
            | Command::RemoveNode { .. }
            | Command::SetCalendar { .. }
            | Command::Gather { .. }
            | Command::EvictForReservation { .. }
            | Command::Evict { .. }
            | Command::Withdraw { .. }
            | Command::SetHealth { .. }
            | Command::Outside { .. }
            | Command::Pause { .. }
            | Command::Resume { .. }
            | Command::Idle { .. }
            | Command::Avoid { .. }
            | Command::ExcludeProgram { .. }
            | Command::GiveUp { .. }
            | Command::Invite { .. }
            | Command::Uninvite { .. }
            | Command::Upgrade { .. } => (BASE_FORMAT, ""),
        }
    }
}

/// A flag that the last release does not know.
fn later_flag(request: &Request) -> Option<&'static str> {
    let flags = [
        (request.shape.among.is_some(), "a list of nodes"),
        (request.shape.excluded.is_some(), "--exclude"),
        (request.shape.constraint.is_some(), "--constraint"),
        (request.shape.is_exclusive.is_some(), "--exclusive"),
        (request.project.is_some(), "a project"),
        (request.nice.is_some(), "a priority below 0"),
    ];
    flags.into_iter().find_map(|(is_used, flag)| is_used.then_some(flag))
}

fn later_job_flag(new: &crate::model::Submission) -> Option<&'static str> {
    let has_later_condition = new.after.iter().any(|dependency| dependency.condition > Condition::NotOk);
    let flags = [
        (has_later_condition || new.spec.needs_one_dependency.is_some(), "this kind of dependency"),
        (new.spec.start_delays.is_some(), "this kind of dependency"),
        (new.spec.annotations.is_some(), "a job with annotations"),
        (new.spec.stall.is_some(), "--stall"),
        (new.spec.spares.is_some(), "--spares"),
        (new.spec.runs_once.is_some(), "--no-requeue"),
        (new.spec.warning_lead.is_some(), "a warning of the time limit"),
    ];
    flags.into_iter().find_map(|(is_used, flag)| is_used.then_some(flag))
}

/// A key of the policy that the last release does not know.
fn later_key(policy: &Policy) -> Option<&'static str> {
    let queues = || policy.sharing.queues.values();
    let keys = [
        (queues().any(|queue| queue.nodes.is_some()), "a queue with nodes"),
        (queues().any(|queue| queue.default_time.or(queue.max_time).is_some()), "a queue with a time limit"),
        (policy.max_gpus.is_some() || policy.users.values().any(|user| user.max_gpus.is_some()), "max_gpus"),
        (policy.recovery.is_some(), "a policy with [recovery] or [spares]"),
        (policy.sharing.backfill_slack.is_some(), "backfill_slack"),
        (policy.sharing.groups.is_some(), "a policy with Unix groups"),
        (policy.retention.is_some_and(|it| it.requeue_for.is_some()), "history.requeue_for"),
    ];
    keys.into_iter().find_map(|(is_used, key)| is_used.then_some(key))
}

fn has_format_4(policy: &Policy) -> bool {
    policy.allowance.is_some()
        || policy.retention.is_some()
        || policy.users.values().any(|user| user.allowance.is_some())
        || policy.sharing.queues.values().any(|queue| queue.admins.is_some())
}

fn has_priority_rights(policy: &Policy) -> bool {
    policy.priority_over_others.is_some()
        || policy.users.values().any(|user| user.priority_over_others.is_some())
}

fn has_later_allowance(policy: &Policy) -> bool {
    let mut all = policy.users.values().filter_map(|user| user.allowance).chain(policy.allowance);
    all.any(|set| set.leases.or(set.distinct_requests).or(set.submitted_mib).is_some())
}
