//! The scheduler's answer to "why are GPUs free while jobs wait?".

use super::{LeaseId, Name, Ppm, UserName};

/// It has only what any viewer may read.
#[derive(Clone, Debug, Default)]
pub struct FleetWhy {
    /// Why nothing at all is granted, if that is so.
    pub held_back: Option<&'static str>,
    /// The nodes on which some part of a GPU is not leased, and how many of them the filters were asked about.
    pub idle_nodes: u64,
    pub idle_nodes_examined: u64,
    /// Those that want the most GPUs first.
    pub groups: Vec<PendingGroup>,
    /// Pending jobs that are in no group, since the work and the answer are bounded.
    pub unexamined: u64,
    /// Queued jobs that the scheduler does not try yet, such as those that wait for another job.
    pub not_ready: u64,
}

/// Pending jobs that wait for one reason. All but the counts and the users is said of the first of them.
#[derive(Clone, Debug)]
pub struct PendingGroup {
    pub reason: String,
    pub jobs: u64,
    pub gpus: Ppm,
    pub first: LeaseId,
    /// The first few.
    pub users: Vec<UserName>,
    /// Each constraint, and how many of the examined idle nodes it ruled out.
    pub ruled_out: Vec<(String, u64)>,
    /// The first few, and how many more were found.
    pub in_the_way: Vec<Blocker>,
    pub more_in_the_way: u64,
    /// Settings and commands that bear on the reason. They have not been tried.
    pub remedies: Vec<String>,
}

/// A job or lease that has, or is owed, what a group waits for.
#[derive(Clone, Debug)]
pub struct Blocker {
    pub id: LeaseId,
    pub user: UserName,
    pub name: Option<Name>,
    /// Such as "runs on n1, with no time limit".
    pub detail: String,
}
