//! The scheduler's answers to "why does it wait?" and "what would this policy do?".

use std::fmt;

use super::{Attempt, Cause, LeaseId, LeaseView, Name, Span, UserName};

/// Why a lease is in its state.
#[derive(Clone, Debug)]
pub struct Reason {
    /// The part that anyone may read. It is empty where the last attempt says all.
    pub public: String,
    /// How a job's last attempt ended. That may quote the job's command, a path or its output.
    pub last_attempt: Option<String>,
    /// For programs: what the scheduler has found in the way of a pending job, as one word.
    pub obstacle: Option<&'static str>,
}

impl Reason {
    pub fn public(text: impl Into<String>) -> Reason {
        Reason { public: text.into(), last_attempt: None, obstacle: None }
    }

    pub fn after(self, attempt: &Attempt) -> Reason {
        Reason { last_attempt: Some(attempt.to_string()), ..self }
    }
}

/// Both parts, for the owner.
impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.last_attempt {
            None => f.write_str(&self.public),
            Some(attempt) if self.public.is_empty() => f.write_str(attempt),
            Some(attempt) => write!(f, "requeued ({attempt}); {}", self.public),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Why {
    /// Its `reason` is the binding one, and is always set.
    pub view: LeaseView,
    /// Absent unless it waits, and time limits say when it will have room.
    pub start_in: Option<Span>,
    /// The leader's wall clock.
    pub unix_ms: u64,
    /// Each constraint and how many nodes it ruled out. A node counts once, under the first.
    pub ruled_out: Vec<(String, u64)>,
    /// The nodes that could take their part of it now.
    pub nodes_left: u64,
    /// How many pending jobs come before it, and the first few of them.
    pub ahead: u64,
    pub first_ahead: Vec<LeaseId>,
    /// Changes that were each tried, and would each get it room now.
    pub changes: Vec<String>,
}

/// A lease that would get notice.
#[derive(Clone, Debug)]
pub struct Victim {
    pub lease: LeaseId,
    pub user: UserName,
    pub queue: Name,
    pub cause: Cause,
    /// How long after the policy is applied.
    pub after: Span,
}
