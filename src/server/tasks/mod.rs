//! What a coordinator does in the background.

pub mod backups;
pub mod certificate;
pub mod comparison;
pub mod formats;
pub mod groups;
pub mod notify;
pub mod rotation;
pub mod webhooks;
