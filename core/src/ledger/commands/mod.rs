//! Applies each kind of command. Every function checks everything first, and only then changes the ledger.

pub mod admin;
pub mod claims;
pub mod dependencies;
pub mod halt;
pub mod invitations;
pub mod jobs;
pub mod leases;
pub mod maintenance;
pub mod pauses;
pub mod recovery;
pub mod restarts;
pub mod rotation;
pub mod sessions;
pub mod sign_ins;
mod updates;
pub mod users;
