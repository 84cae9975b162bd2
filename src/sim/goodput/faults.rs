//! Draws the faults of one run, from a rate or from the log of another fleet.

use fastrand::Rng;

use crate::model::{FaultKind, FaultLog, Span, Time};

/// Faults come to places and not to named nodes, so that all runs have the same ones wherever the job is put.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fault {
    pub at: Time,
    /// The job's nodes are the first places, in the order of their ranks. The rest of the fleet follows.
    pub place: usize,
    pub kind: FaultKind,
    /// Set if the node is out of service for so long.
    pub repair: Option<Span>,
}

#[derive(Clone, Debug)]
pub enum FaultSource {
    Rate(Rate),
    /// It has some length, and some servers.
    Log(FaultLog),
}

/// Faults that come independently of each other.
#[derive(Clone, Copy, Debug)]
pub struct Rate {
    /// The mean time between two faults of one node.
    pub node_mtbf: Span,
    /// The weights of [`FaultKind::ALL`]. Not all are zero.
    pub mix: [u32; 4],
    /// The mean time for which a sick or lost node is out.
    pub repair: Span,
}

/// In whole milliseconds, which is what the ledger's timeline counts in.
pub(super) fn exponential(rng: &mut Rng, mean: Span) -> Span {
    Span::millis((-(1.0 - rng.f64()).ln() * mean.as_millis() as f64).ceil() as u64)
}

impl FaultSource {
    /// The mean time between two faults among so many nodes.
    pub fn mtbf(&self, nodes: usize) -> Span {
        let of_one_node = match self {
            FaultSource::Rate(rate) => rate.node_mtbf.0 as f64,
            FaultSource::Log(log) => log.length.0 as f64 * log.servers as f64 / log.faults.len() as f64,
        };
        Span((of_one_node / nodes as f64).round() as u64)
    }

    /// In the order of their times.
    pub fn draw(&self, places: usize, duration: Span, seed: u64) -> Vec<Fault> {
        let (mut rng, end) = (Rng::with_seed(seed), Time(0) + duration);
        match self {
            FaultSource::Rate(rate) => rate.draw(&mut rng, self.mtbf(places), places, end),
            FaultSource::Log(log) => copies_of(log, &mut rng, places, end),
        }
    }
}

impl Rate {
    fn draw(&self, rng: &mut Rng, mtbf: Span, places: usize, end: Time) -> Vec<Fault> {
        let (mut faults, mut at) = (Vec::new(), Time(0) + exponential(rng, mtbf));
        while at < end {
            let kind = self.kind(rng);
            let needs_repair = matches!(kind, FaultKind::Sick | FaultKind::Lost);
            let repair = needs_repair.then(|| exponential(rng, self.repair));
            faults.push(Fault { at, place: rng.u64(..places as u64) as usize, kind, repair });
            at = at + exponential(rng, mtbf);
        }
        faults
    }

    fn kind(&self, rng: &mut Rng) -> FaultKind {
        let (drawn, mut sum) = (rng.u32(..self.mix.iter().sum::<u32>()), 0);
        let found = FaultKind::ALL.into_iter().zip(self.mix).find(|(_, weight)| {
            sum += weight;
            drawn < sum
        });
        found.expect("less than the sum was drawn").0
    }
}

/// Covers the fleet with copies of the logged one. Each copy begins at a random time of the log, and goes on from
/// the log's start when it reaches the end. So each node keeps the log's rate, and faults that came together still do.
fn copies_of(log: &FaultLog, rng: &mut Rng, places: usize, end: Time) -> Vec<Fault> {
    let mut shuffled: Vec<_> = (0..places).collect();
    rng.shuffle(&mut shuffled);
    let mut faults = Vec::new();
    for copy in shuffled.chunks(log.servers) {
        // The last copy is partial, and must not have only the servers that the log names first.
        let first_server = rng.u64(..log.servers as u64) as usize;
        let shift = Span::millis(rng.u64(..log.length.as_millis()));
        for &(outage, kind) in &log.faults {
            let Some(&place) = copy.get((outage.node + first_server) % log.servers) else { continue };
            let first = Time((outage.from + shift).0 % log.length.0);
            let times = std::iter::successors(Some(first), |&at| Some(at + log.length));
            let repair = Some(outage.until - outage.from);
            faults.extend(times.take_while(|&at| at < end).map(|at| Fault { at, place, kind, repair }));
        }
    }
    faults.sort_by_key(|fault| (fault.at, fault.place));
    faults
}
