//! Puts into words what the filters, quotas and preemption rules have returned. It has no rules of its own.

pub mod blockers;
pub mod reason;
pub mod remedies;
pub mod wording;
