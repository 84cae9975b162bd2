//! Load for a live cluster: closed loops of calls, and a fleet of simulated agents with jobs.

mod agent;
mod fleet;
mod loops;
mod sweep;

pub use agent::AGENT_TTL;
pub use fleet::{Fleet, GPUS_PER_AGENT};
pub use loops::{Figures, Timings, measure, measure_cycles};
pub use sweep::{Swept, sweep};
