//! The ways in which a call is turned down, each worded once.

use std::fmt::Display;

use minicbor::{Decode, Encode};

use super::{FencingToken, Lease, LeaseId, Priority, Span, State, UserName, limits};

/// Input that is wrong whatever the state of the cluster.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field} {problem}")]
pub struct Invalid {
    pub field: String,
    pub problem: String,
}

impl Invalid {
    pub fn new(field: &str, problem: impl Into<String>) -> Invalid {
        Invalid { field: field.into(), problem: problem.into() }
    }

    /// Quotes the start of `text`, escaped.
    pub fn value(field: &str, text: &str, problem: impl Display) -> Invalid {
        let shown: String = text.chars().take(40).collect();
        let more = if shown.len() < text.len() { "..." } else { "" };
        Invalid::new(field, format!("{shown:?}{more} {problem}"))
    }
}

/// Why the cluster turned a call down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
#[non_exhaustive]
pub enum RefusalKind {
    /// The input is wrong.
    #[n(0)]
    Invalid,
    /// The bearer token is missing, unknown, expired or revoked.
    #[n(1)]
    Unauthenticated,
    /// The caller's role or the policy does not allow it.
    #[n(2)]
    Forbidden,
    /// There is no such thing, or no longer a record of it.
    #[n(3)]
    NotFound,
    /// It does not fit now, and was not to wait or has waited long enough.
    #[n(4)]
    NoRoom,
    /// It would not fit even in an idle fleet.
    #[n(5)]
    NeverFits,
    /// The lease has ended, or the fencing token is stale.
    #[n(6)]
    Lost,
    /// It clashes with what the cluster already has.
    #[n(7)]
    Conflict,
}

impl RefusalKind {
    /// The name in the API and in `--json` output, such as `no_room`.
    pub fn as_str(self) -> &'static str {
        match self {
            RefusalKind::Invalid => "invalid",
            RefusalKind::Unauthenticated => "unauthenticated",
            RefusalKind::Forbidden => "forbidden",
            RefusalKind::NotFound => "not_found",
            RefusalKind::NoRoom => "no_room",
            RefusalKind::NeverFits => "never_fits",
            RefusalKind::Lost => "lost",
            RefusalKind::Conflict => "conflict",
        }
    }

    /// A kind from a newer server reads as a conflict.
    #[doc(hidden)]
    pub fn named(name: &str) -> RefusalKind {
        use RefusalKind::*;
        let all = [Invalid, Unauthenticated, Forbidden, NotFound, NoRoom, NeverFits, Lost, Conflict];
        all.into_iter().find(|kind| kind.as_str() == name).unwrap_or(Conflict)
    }
}

/// A call that was turned down, and so changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct Refusal {
    /// For programs.
    #[n(0)]
    pub kind: RefusalKind,
    /// For people: the cause and, where there is one, the fix.
    #[n(1)]
    pub message: String,
}

impl From<Invalid> for Refusal {
    fn from(invalid: Invalid) -> Refusal {
        Refusal::new(RefusalKind::Invalid, invalid)
    }
}

#[doc(hidden)]
impl Refusal {
    pub fn new(kind: RefusalKind, message: impl Display) -> Refusal {
        Refusal { kind, message: message.to_string() }
    }

    pub fn needs_format(what: &str, needed: super::Format, format: super::Format) -> Refusal {
        let advice = "upgrade every coordinator and agent, and start no coordinator with --max-format; \
                      `gpulease status` says more";
        let message =
            format!("{what} needs format {needed}, and the cluster is in format {format}: {advice}");
        Refusal::new(RefusalKind::Conflict, message)
    }

    pub fn no_such_lease(id: LeaseId) -> Refusal {
        Refusal::new(RefusalKind::NotFound, format!("there is no lease {id}; `gpulease ls` lists them"))
    }

    pub fn no_such_node(name: &str) -> Refusal {
        Refusal::new(RefusalKind::NotFound, format!("there is no node {name}; `gpulease nodes` lists them"))
    }

    pub fn forgotten(kind: RefusalKind, id: LeaseId) -> Refusal {
        let kept = limits::ENDED_LEASES.per_user;
        Refusal::new(kind, format!("lease {id} has ended, and only each user's last {kept} to end are kept"))
    }

    pub fn forgotten_array(first: LeaseId) -> Refusal {
        let kept = limits::ENDED_LEASES.per_user;
        let message = format!(
            "part of array {first} has been forgotten, since only each user's last {kept} jobs to end are kept"
        );
        Refusal::new(RefusalKind::NotFound, message)
    }

    /// `lease` has ended, or is not held under `token`.
    pub fn lost(lease: &Lease, token: Option<FencingToken>) -> Refusal {
        let label = lease.label();
        let message = match (&lease.state, token) {
            (State::Ended { outcome, .. }, _) => format!("{label} has ended: {}", outcome.as_str()),
            (State::Queued { .. }, _) | (_, None) => format!("{label} is still queued, and has no token"),
            (_, Some(token)) => format!("token {token} is stale: {label} is held under another"),
        };
        Refusal::new(RefusalKind::Lost, message)
    }

    pub fn not_yours(lease: &Lease) -> Refusal {
        let message =
            format!("{} belongs to {}; only they or an admin may do this", lease.label(), lease.user);
        Refusal::new(RefusalKind::Forbidden, message)
    }

    pub fn admins_only(user: &UserName) -> Refusal {
        Refusal::new(RefusalKind::Forbidden, format!("this needs an admin's token, and {user}'s is not one"))
    }

    pub fn operators_only(user: &UserName) -> Refusal {
        let message = format!("this needs an operator's or an admin's token, and {user}'s is not one");
        Refusal::new(RefusalKind::Forbidden, message)
    }

    pub fn priority_over_cap(asked: Priority, cap: Priority, user: &UserName) -> Refusal {
        let message = format!("priority {asked} is above {user}'s cap of {cap} (max_priority in the policy)");
        Refusal::new(RefusalKind::Forbidden, message)
    }

    /// For a call that the present state does not allow.
    pub fn conflict<T>(message: impl std::fmt::Display) -> Result<T, Refusal> {
        Err(Refusal::new(RefusalKind::Conflict, message))
    }

    pub fn grace_over_cap(asked: Span, cap: Span) -> Refusal {
        let message = format!("grace {asked} is above the cap of {cap} (max_grace in the policy)");
        Refusal::new(RefusalKind::Forbidden, message)
    }

    pub fn request_id_reused() -> Refusal {
        Refusal::new(
            RefusalKind::Conflict,
            "this request id was used for a different request; choose a new one",
        )
    }

    pub fn full(kind: RefusalKind, what: &str, limit: usize) -> Refusal {
        Refusal::new(kind, format!("the cluster is at its limit of {limit} {what}"))
    }
}
