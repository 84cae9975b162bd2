//! Deterministic simulation of the real ledger, leader and holder, and fuzz targets for parsers.
//!
//! `world` runs them on simulated clocks, messages and disks, and reports what happens as facts.
//! `check` judges the facts, and knows nothing of gpulease. `jobs` does the same for agents.
//! `admin` puts half of the runs under a policy, and a third have an `operator`. A seed decides
//! everything in a run.
//!
//! Left out: openraft, the disk, gRPC and TLS, which the chaos tests cover on real processes.

mod admin;
pub mod check;
pub mod fuzz;
pub mod jobs;
mod operator;
mod rng;
mod witness;
mod world;

pub use check::Totals;
pub use rng::Rng;
pub use world::{Run, simulate};
