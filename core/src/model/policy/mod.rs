//! The policy that an admin sets, the rules that follow from it at one time, and the accounts that it limits.

pub mod account;
pub mod devices;
pub mod hours;
pub mod quota;
pub mod recovery;
pub mod rules;
pub mod settings;
pub mod sharing;
