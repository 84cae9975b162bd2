//! The admin's checks, the diagnostic, and resets and reboots.

pub mod checks;
pub mod command;
mod dcgm;
pub mod diagnostic;
mod monitors;
pub mod remediation;
pub mod reset;
