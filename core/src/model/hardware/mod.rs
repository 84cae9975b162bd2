//! Nodes and GPUs: what they have, what is left of them, and what their agents report.

pub mod host_list;
pub mod links;
pub mod maintenance;
pub mod mig;
pub mod node;
pub mod reconciler;
pub mod resources;
pub mod session;
pub mod sharers;
pub mod states;
