//! Calls between coordinators.

pub mod contact;
pub mod incoming;
pub mod outgoing;
pub mod peers;
