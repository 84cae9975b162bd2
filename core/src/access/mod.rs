//! Who may do what. Every such decision is in this module.
//!
//! | Question | Answered by |
//! |---|---|
//! | May this role make this call at all? | [`Needs::check`]. The server lists what each RPC needs |
//! | May the caller change or read this lease, or speak for this node? | The functions in this file |
//! | May the caller ask for this priority, grace, queue and class? | [`admit`] |
//! | How much may the caller have? | `limits.rs` |
//!
//! The module is in the core because the leader must decide on the ledger that it is about to change.

mod admission;
mod limits;
mod roles;

pub use admission::{admit, admit_change};
pub use roles::Needs;

use crate::model::{Caller, Lease, NodeName, Refusal, RefusalKind, Role, Rules, UserName};

/// Owners and admins may change a lease, and read its command, its logs and how its attempts ended.
pub fn is_owner_or_admin(caller: &Caller, owner: &str) -> bool {
    *caller.user == *owner || caller.role == Role::Admin
}

pub fn check_owner(caller: &Caller, lease: &Lease) -> Result<(), Refusal> {
    if !is_owner_or_admin(caller, &lease.user) {
        return Err(Refusal::not_yours(lease));
    }
    match caller.job.as_ref().zip(lease.request.shape.run_as.as_ref()) {
        Some((job, account)) if job.account != *account => {
            let message = format!(
                "job {} runs as {account}, and a job's own credentials reach only the jobs that run as {}",
                lease.id, job.account
            );
            Err(Refusal::new(RefusalKind::Forbidden, message))
        }
        _ => Ok(()),
    }
}

/// Whether `caller` may stop, pause and resume other users' work in the queue of `lease`.
pub fn oversees(rules: &Rules, caller: &Caller, lease: &Lease) -> bool {
    match caller.role {
        Role::Admin => true,
        Role::QueueAdmin | Role::Operator => rules.is_admin(&caller.user, rules.queue_node_of(lease)),
        Role::User | Role::Viewer | Role::Agent | Role::Login => false,
    }
}

pub fn check_speaks_for(caller: &Caller, node: &NodeName) -> Result<(), Refusal> {
    if caller.role == Role::Admin || (caller.role == Role::Agent && *caller.user == **node) {
        return Ok(());
    }
    let message = format!(
        "this token is not for node {node}; an admin makes one with `gpulease token create --role agent --user {node}`"
    );
    Err(Refusal::new(RefusalKind::Forbidden, message))
}

/// The Unix account that a job runs as. A user's job runs as the user. An admin's runs as the account that was
/// `asked` for, or else as the one that the admin is `logged_in` to. What a job submits runs as that job does.
pub fn job_account(
    caller: &Caller,
    asked: Option<&str>,
    logged_in: Option<&str>,
) -> Result<UserName, Refusal> {
    let own = caller.job.as_ref().map_or(&caller.user, |job| &job.account);
    match (caller.role, asked) {
        (Role::Admin, _) => Ok(UserName::parse("user", asked.or(logged_in).unwrap_or(&caller.user))?),
        (_, Some(account)) if account != &**own => {
            let message =
                format!("{}'s jobs run as {own}; only an admin may choose another account", caller.user);
            Err(Refusal::new(RefusalKind::Forbidden, message))
        }
        _ => Ok(own.clone()),
    }
}

pub fn may_run_as_root(caller: &Caller) -> bool {
    caller.role == Role::Admin || caller.job.as_ref().is_some_and(|job| job.is_by_admin)
}
