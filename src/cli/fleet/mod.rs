//! The commands that show the fleet, and take parts of it out of service.

pub mod bill;
pub mod concerns;
pub mod dashboard;
pub mod health;
pub mod maintenance;
pub mod nodes;
pub mod queues;
pub mod top;
pub mod usage;
pub mod why_idle;
