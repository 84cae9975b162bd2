//! Decides which pending jobs start, where they run, and which running jobs they preempt.
//!
//! `docs/scheduling.md` has the rules for users. Here, "job" also covers a lease that a client holds.
//!
//! # One pass
//!
//! Whenever something changes that could let a job start, the [`Planner`] walks down the queue:
//!
//! 1. `queue` gives the next pending job. Equal requests share a line, and only the first of each line is tried.
//!    Lines that differ only in their amounts form a family, whose groups are ranked and skipped as a whole.
//! 2. `quota` checks the job against the limits, budgets and reserves of its user, queue and class.
//! 3. `place` looks for free resources. If there are enough, the job is granted them.
//! 4. Otherwise `preempt` looks for victims. If there are enough, they get notice, and the job gets a **claim**:
//!    resources that are certain to be its own when their graces end.
//! 5. Otherwise the job is passed over. Before a later job takes resources that this job could use, this job
//!    gets a `backfill` reservation, which later jobs may use only if they do not delay it.
//!
//! Before the walk, `planner/recovery` restarts the gangs that have kept their nodes, and chooses the spares.
//!
//! `prediction` says how long a job will run, for the order in step 1, the backfill in step 5 and estimated starts.
//! `explain` says why a job waits, from what steps 2 to 4 returned. `index` lets steps 3 and 4 skip most nodes.
//!
//! # Algorithms
//!
//! | Part | Algorithm | Source |
//! |---|---|---|
//! | Order | Hierarchical fair share over use that decays with a half-life, and ageing | Kay and Lauder, "A fair share scheduler", 1988 |
//! | Short jobs first | Least predicted GPU time, for as long as a job has not waited much longer than it will run | Compare QSSF in Hu et al., "Characterization and prediction of deep learning workloads", 2021 |
//! | Run times | The user's past jobs, weighted by likeness and recency, given the time that the job has run | Compare Gu et al., "Tiresias", 2019 |
//! | Many different requests | Best-first branch and bound over a radix tree that has the least amounts of each subtree | |
//! | Backfill | EASY backfill, with reservations for the first few blocked jobs | Lifka, "The ANL/IBM SP scheduling system", 1995 |
//! | Backfill by prediction | A prediction lets a job in, and only its time limit ends it | Compare Tsafrir, Etsion and Feitelson, "Backfilling using system-generated predictions", 2007 |
//! | Packing | Least added fragmentation, judged by the recent mix of requests | Compare Weng et al., "Beware of fragmentation", 2023 |
//! | Victims | Branch and bound over one node's jobs, for the lowest priority and then the least work lost | |
//!
//! # Where to add
//!
//! | What | Where |
//! |---|---|
//! | A reason why a node cannot take a job | `place/filter.rs`, its words in `explain/wording.rs`, and what lifts it in `explain/remedies.rs` |
//! | A right to preempt, or a shield against it | `preempt/rules.rs`. Read `preempt/cycles.rs` first |
//! | A limit on what a user or queue may hold | `quota/caps.rs`, its words in `obstacle.rs`, and what lifts it in `explain/remedies.rs` |

mod backfill;
mod candidate;
mod explain;
mod index;
mod obstacle;
mod place;
mod planner;
mod prediction;
mod preempt;
mod queue;
mod quota;
mod spares;

use candidate::Candidate;
pub use explain::reason::view;
pub use obstacle::Obstacle;
pub use place::availability::Survey;
pub use place::free_slices::Placement;
pub use planner::Planner;
pub use planner::preview::preview;
pub use planner::standby::Standby;
pub use prediction::Basis;
pub use spares::{is_ready as is_spare_ready, readiness as spare_readiness};

/// Nodes whose index entries are out of date.
type Stale = std::collections::BTreeSet<crate::model::NodeName>;
