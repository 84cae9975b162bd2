//! Bugs that can be switched on in a debug build, to show that the checkers catch them.
//!
//! In a release build [`Bug::is_planted`] is the constant `false`, and the bugs are compiled out.

use std::sync::OnceLock;

/// Names the bug that a debug build of `gpulease serve` plants.
pub const VARIABLE: &str = "GPULEASE_PLANT";

static PLANTED: OnceLock<Bug> = OnceLock::new();

macro_rules! bugs {
    ($($(#[$doc:meta])* $bug:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Bug {
            $($(#[$doc])* $bug,)*
        }

        pub const BUGS: &[(&str, Bug)] = &[$(($name, Bug::$bug),)*];
    };
}

bugs! {
    /// The leader answers as soon as it has proposed a batch.
    AckBeforeCommit = "ack-before-commit",
    /// The log is written and not synced.
    SkipSync = "skip-sync",
    /// A coordinator that believes that it leads reads without asking a quorum.
    StaleRead = "stale-read",
    /// An election restarts every TTL.
    RefillTtl = "refill-ttl",
    /// The first grant after an election repeats the last token.
    ReuseToken = "reuse-token",
    /// Snapshots lack the request ids of leases.
    ForgetRequestIds = "forget-request-ids",
    /// A lease under notice is evicted after a quarter of its grace.
    EarlyEviction = "early-eviction",
    /// A claimant is granted its room while the victims still hold it.
    DoubleGrant = "double-grant",
    /// A TTL is no deadline.
    NeverExpire = "never-expire",
    /// A new leader does not know who was waiting.
    ForgetWaiters = "forget-waiters",
    /// A holder counts from when a renewal was answered, not from when it was sent.
    CountFromAnswer = "count-from-answer",
    /// The ledger applies a batch of any epoch and in any order.
    AcceptStaleBatch = "accept-stale-batch",
    /// A holder is told to rely on its whole TTL, however short its grace.
    IgnoreGrace = "ignore-grace",
    /// A holder is left no margin for drift or for stopping.
    NoMargin = "no-margin",
    /// A node that was silent gets work as soon as its agent is heard again.
    ReopenAtOnce = "reopen-at-once",
    /// An agent acts on whichever desired state came last.
    OldStamp = "old-stamp",
    /// An agent lets a fenced job run on without renewals.
    NoFence = "no-fence",
    /// An agent lets a job that should freeze run on without renewals.
    NoFreeze = "no-freeze",
    /// Any answer to a report thaws a frozen job, even one that has been given up.
    ThawOnAnyAnswer = "thaw-on-any-answer",
    /// A guarantee shields nobody from the claims of other queues.
    NoShield = "no-shield",
    /// A GPU that is offline or sick is granted like any other.
    IgnoreMarks = "ignore-marks",
    /// Anyone may join a shared GPU that has the memory.
    MixSharers = "mix-sharers",
    /// Every user's priority passes and preempts other users.
    PriorityForAll = "priority-for-all",
    /// The ended leases of all users are in one queue, so one user's flood pushes out the others'.
    SharedRecords = "shared-records",
    /// A job counts as hung as soon as one of its nodes is quiet.
    HangOnOneNode = "hang-on-one-node",
    /// A gang that is to restart gives up its nodes, so that a pending job can get in between.
    LetWaiterIn = "let-waiter-in",
    /// An attempt that restarts in place gets the fencing token of the one before.
    RestartKeepsToken = "restart-keeps-token",
    /// Every failure counts as following progress, and uses no retry.
    RestartForEver = "restart-for-ever",
    /// A gang that gets no replacement never lets go of its other nodes.
    KeepNodesForEver = "keep-nodes-for-ever",
    /// A replacement may be outside the gang's `--within`.
    ReplaceAnywhere = "replace-anywhere",
    /// A spare is lent to jobs with any grace.
    LendSparesToAll = "lend-spares-to-all",
    /// A node that one job has failed on twice is kept from all jobs until an operator clears it.
    CondemnSuspect = "condemn-suspect",
    /// A drain with a deadline waits for that deadline, though the gang has just saved its work.
    DrainIgnoresCheckpoint = "drain-ignores-checkpoint",
}

impl Bug {
    #[inline(always)]
    pub fn is_planted(self) -> bool {
        cfg!(debug_assertions) && PLANTED.get() == Some(&self)
    }
}

/// A restore then skips its own audit, so that it takes an outside checker to catch the bug.
pub fn any() -> bool {
    cfg!(debug_assertions) && PLANTED.get().is_some()
}

/// Plants one bug for the rest of the process's life.
#[cfg(debug_assertions)]
pub fn plant(name: &str) -> Result<(), String> {
    let known = BUGS.iter().find(|(known, _)| *known == name);
    let (_, bug) = known.ok_or_else(|| format!("there is no planted bug {name:?}"))?;
    PLANTED.set(*bug).map_err(|_| "a bug is planted already".into())
}
