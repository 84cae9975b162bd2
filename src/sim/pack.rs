//! Fills a fleet with requests that never leave, as in Weng et al., "Beware of Fragmentation".

use crate::leader::{self, Call, Reply};
use crate::ledger::Ledger;
use crate::model::{
    Ask, Caller, Command, GpuNeed, Invalid, Node, Ppm, RefusalKind, Request, Slice, Span, limits,
};
use crate::schedule::Planner;

pub struct Fleet {
    nodes: Vec<Node>,
    pub gpus: u64,
    gpu_memory_mib: u64,
}

/// GPUs that have been asked for and granted so far.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub arrived: Ppm,
    pub allocated: Ppm,
}

#[derive(Default)]
pub struct Packing {
    /// For each request.
    pub answers: Vec<Result<Slice, RefusalKind>>,
    /// Once as many GPUs have been asked for as there are, or else at the end.
    pub at_full: Tally,
    pub before_first_refusal: Option<Tally>,
    pub at_end: Tally,
}

impl Fleet {
    pub fn new(nodes: Vec<Node>) -> Result<Fleet, Invalid> {
        let gpus = || nodes.iter().flat_map(|node| &node.gpus);
        match (gpus().count() as u64, gpus().map(|gpu| gpu.kind.memory.0).sum()) {
            (0, _) => Err(Invalid::new("nodes", "lists no GPU, so there is nothing to pack")),
            (gpus, gpu_memory_mib) => Ok(Fleet { nodes, gpus, gpu_memory_mib }),
        }
    }

    /// In millionths. An amount of GPU memory counts as a part of the fleet's average GPU.
    fn asked_by(&self, request: &Request) -> u64 {
        match request.shape.gpus {
            GpuNeed::Memory(amount) => {
                let parts = u128::from(amount.0 * Ppm::WHOLE.0) * u128::from(self.gpus);
                (parts / u128::from(self.gpu_memory_mib)).clamp(1, Ppm::WHOLE.0.into()) as u64
            }
            _ => request.shape.least_gpus().0,
        }
    }

    /// Shuffles `requests`, then adds random copies or removes some at random, until they just ask
    /// for `load` times the fleet's GPUs.
    pub fn inflate<'a>(
        &self,
        requests: &'a [Request],
        load: Ppm,
        seed: u64,
    ) -> Result<Vec<&'a Request>, Invalid> {
        let (mut random, mut list) = (fastrand::Rng::with_seed(seed), requests.iter().collect::<Vec<_>>());
        random.shuffle(&mut list);
        let (mut asked, target) = (list.iter().map(|it| self.asked_by(it)).sum::<u64>(), self.gpus * load.0);
        if asked == 0 {
            return Err(Invalid::new("inflate", "needs a list in which some request asks for a GPU"));
        }
        while let Some(last) = list.pop_if(|last| asked - self.asked_by(last) >= target) {
            asked -= self.asked_by(last);
        }
        while asked < target {
            if list.len() >= limits::SIM_JOBS {
                let problem = format!("would make more than {} requests; give a lower one", limits::SIM_JOBS);
                return Err(Invalid::new("inflate", problem));
            }
            let copy = &requests[random.usize(..requests.len())];
            asked += self.asked_by(copy);
            list.push(copy);
        }
        Ok(list)
    }

    /// Answers each request in turn as a leader would, without waiting or preempting.
    pub fn pack(&self, requests: &[&Request]) -> Result<Packing, String> {
        let (mut planner, mut packing) = (Planner::new(Ledger::default()), Packing::default());
        in_batch(&mut planner, |planner| planner.decide(Command::PutNodes(self.nodes.clone())))?;
        let caller = Caller::admin();
        for &request in requests {
            let ask = Ask { request: Request { priority: 0, ..request.clone() }, wait: false, key: None };
            let answer = match in_batch(&mut planner, |it| leader::answer(it, &caller, Call::Acquire(ask)))? {
                Ok(Reply::Lease(view)) => view.lease.slices().first().cloned().ok_or(RefusalKind::NoRoom),
                Ok(other) => return Err(format!("a request was answered with {other:?}")),
                Err(refusal) => Err(refusal.kind),
            };
            let Tally { arrived, allocated } = packing.at_end;
            if answer.is_err() {
                packing.before_first_refusal.get_or_insert(packing.at_end);
            }
            packing.at_end = Tally {
                arrived: Ppm(arrived.0 + self.asked_by(request)),
                allocated: Ppm(allocated.0 + Slice::total_gpus(&answer).0),
            };
            if arrived < Ppm::of_gpus(self.gpus) {
                packing.at_full = packing.at_end;
            }
            packing.answers.push(answer);
        }
        Ok(packing)
    }
}

fn in_batch<T>(planner: &mut Planner, plan: impl FnOnce(&mut Planner) -> T) -> Result<T, String> {
    let mut result = None;
    planner.batch(Span(0), 0, |planner| result = Some(plan(planner)));
    match planner.take_mistakes().first() {
        Some(mistake) => Err(format!("the ledger refused a decision: {mistake}")),
        None => Ok(result.expect("a batch runs its plan")),
    }
}
