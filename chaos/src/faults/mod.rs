//! The faults, and the order in which a seed deals them.

mod inject;
mod upkeep;

use clap::ValueEnum;
use fastrand::Rng;

use crate::history::Micros;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Fault {
    /// SIGKILL.
    KillLeader,
    KillFollower,
    KillAll,
    /// Kills the leader while a holder is under notice.
    KillInGrace,
    /// A coordinator dies while it writes, syncs or renames its own snapshot.
    KillInSnapshot,
    /// A follower dies while it saves the leader's snapshot.
    KillInInstall,
    /// A coordinator dies in the first writes to its log after a snapshot.
    KillInCompaction,
    /// SIGSTOP, then SIGCONT.
    PauseLeader,
    PauseHolder,
    /// Clients still reach it.
    IsolateLeader,
    /// The leader's links to the other coordinators refuse, so that they take it for crashed. Clients still reach it.
    RefuseLeader,
    /// The link between the leader and one follower refuses, or is cut.
    BadLink,
    /// Cuts off a random minority.
    Partition,
    /// One coordinator cannot send, or receive, or call, or be called.
    OneWayPartition,
    /// Two sides that reach each other only through one coordinator.
    BridgePartition,
    /// Clients cannot reach the cluster, or cannot hear it.
    CutClients,
    /// Each link takes up to 60 ms each way.
    Delay,
    /// Resets connections, several times.
    Reset,
    /// Each wall clock moves to anywhere within an hour of the truth, and stays.
    ClockJump,
    /// Each coordinator's syncs take up to 60 ms.
    SlowDisk,
    /// The leader's syncs hang.
    StalledDisk,
    /// Writes or syncs fail with EIO.
    FailingDisk,
    /// Writes fail with ENOSPC.
    FullDisk,
    /// One coordinator loses what it had not synced.
    PowerLoss,
    PowerLossAll,
    /// A follower comes back with an empty directory.
    WipeFollower,
    /// A follower comes back with an old copy of its directory.
    PutBackFollower,
    /// SIGTERM and a new start for each coordinator in turn.
    RollingRestart,
    /// `cluster transfer`.
    TransferLeader,
    /// A coordinator, dead or alive, is removed, and a new one joins in its place.
    ReplaceMember,
    /// Each coordinator makes itself a new certificate, and every connection is reset.
    RenewCertificates,
    /// `cluster rotate-ca`, in the course of which the leader, another coordinator or all are killed.
    RotateCa,
    /// `cluster backup`, whose file must be whole.
    Backup,
    /// The greedy user submits and cancels more jobs than the ledger keeps of one user.
    Flood,
}

/// Faults that leave the cluster serving, so that another can come on top.
const BACKDROPS: [Fault; 3] = [Fault::Delay, Fault::SlowDisk, Fault::ClockJump];

impl Fault {
    pub fn name(self) -> String {
        self.to_possible_value().expect("none is skipped").get_name().into()
    }
}

/// One or two faults at once, and then a recovery.
#[derive(Debug, PartialEq)]
pub struct Step {
    pub backdrop: Option<Fault>,
    pub fault: Fault,
    /// For the choice of targets and times.
    pub rng: Rng,
}

/// Every one of `faults` in a random order. A fault that is listed twice comes twice.
pub fn deal(faults: &[Fault], rng: &mut Rng) -> Vec<Step> {
    let mut deck = faults.to_vec();
    rng.shuffle(&mut deck);
    let backdrops: Vec<_> = BACKDROPS.into_iter().filter(|backdrop| faults.contains(backdrop)).collect();
    let step = |fault| {
        let backdrop =
            rng.choice(&backdrops).copied().filter(|&backdrop| backdrop != fault && rng.u8(..4) == 0);
        Step { backdrop, fault, rng: rng.fork() }
    };
    deck.into_iter().map(step).collect()
}

/// What injecting a fault did.
#[derive(Clone)]
pub struct Injected {
    detail: String,
    killed_leader: Option<Micros>,
    /// How long to leave it before healing.
    hold_ms: std::ops::Range<u64>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_deals_every_fault_and_always_in_the_same_order() {
        let steps = |seed| deal(Fault::value_variants(), &mut Rng::with_seed(seed));
        assert_eq!(steps(1), steps(1));
        assert_ne!(steps(1), steps(2));
        assert!(Fault::value_variants().iter().all(|&fault| steps(1).iter().any(|step| step.fault == fault)));
    }
}
