//! Textbook schedulers to compare ours with. All put each job on the fullest nodes that hold it, and never preempt.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::ledger::Ledger;
use crate::model::{
    Command, GpuNeed, LeaseId, Node, NodeName, Ppm, Resources, Shape, Slice, Span, Time, limits,
};
use crate::schedule::Planner;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Baseline {
    /// Nobody passes the oldest pending job.
    Fifo,
    /// Others pass the oldest pending job if, by the time limits, that does not put off its start.
    Easy,
    /// Knows every true run time. It serves the least GPU time first, and backfills as `Easy` does by those times.
    Oracle,
}

impl Baseline {
    pub const ALL: [Baseline; 3] = [Baseline::Fifo, Baseline::Easy, Baseline::Oracle];

    pub fn as_str(self) -> &'static str {
        match self {
            Baseline::Fifo => "fifo",
            Baseline::Easy => "easy",
            Baseline::Oracle => "oracle",
        }
    }
}

/// Slices, each with the position of its node.
type NodeSlices = Vec<(usize, Slice)>;

pub struct Decider {
    baseline: Baseline,
    positions: BTreeMap<NodeName, usize>,
    free: Vec<Free>,
    down: BTreeSet<usize>,
    /// The distinct shapes, numbered, so that a pass tries each only until it fails.
    shapes: BTreeMap<Arc<Shape>, usize>,
    /// By GPU time for the oracle, and then in the order of submission.
    queue: BTreeMap<(u128, LeaseId), Waiter>,
    /// Only the oracle has any.
    run_times: BTreeMap<LeaseId, Span>,
    /// By the end of their time limits.
    running: BTreeMap<(Time, LeaseId), NodeSlices>,
    ends: BTreeMap<LeaseId, Time>,
    is_quiet: bool,
}

struct Waiter {
    shape: Arc<Shape>,
    shape_number: usize,
    limit: Span,
}

/// A node's room, with sums that rule most nodes out cheaply.
#[derive(Clone)]
struct Free {
    node: Arc<Node>,
    room: Resources,
    free_gpus: u32,
    gpus: Ppm,
}

/// The oldest pending job's right to start at `at`. It names no nodes: any that will hold it then will do.
struct Reservation {
    shape: Arc<Shape>,
    at: Time,
    free_then: Vec<Free>,
    /// How many more nodes will hold it then than it needs.
    spare_nodes: usize,
}

impl Free {
    fn new(node: Arc<Node>) -> Free {
        let mut free = Free { room: Resources::of(&node), node, free_gpus: 0, gpus: Ppm(0) };
        free.change(|_, _| ());
        free
    }

    fn change(&mut self, change: impl FnOnce(&mut Resources, &Node)) {
        change(&mut self.room, &self.node);
        let gpus = self.node.gpus.iter().zip(&self.room.gpu_units);
        let parts = gpus.map(|(gpu, &left)| left as u64 / gpu.kind.memory.0);
        self.free_gpus = parts.clone().filter(|&part| part == Ppm::WHOLE.0).count() as u32;
        self.gpus = Ppm(parts.sum());
    }

    fn holds(&self, shape: &Shape) -> bool {
        !matches!(shape.gpus, GpuNeed::Whole(wanted) if wanted > self.free_gpus)
            && self.room.can_fit(&self.node, shape)
    }
}

impl Reservation {
    /// Whether the node would no longer do if `slice` were still there.
    fn would_lose(&self, node: usize, slice: &Slice) -> bool {
        let then = &self.free_then[node];
        then.holds(&self.shape) && {
            let mut left = then.room.clone();
            left.take(&then.node, slice);
            !left.can_fit(&then.node, &self.shape)
        }
    }
}

impl Decider {
    pub fn new(baseline: Baseline, nodes: &[Node]) -> Decider {
        Decider {
            baseline,
            positions: nodes.iter().map(|node| node.name.clone()).zip(0..).collect(),
            free: nodes.iter().map(|node| Free::new(Arc::new(node.clone()))).collect(),
            down: BTreeSet::new(),
            shapes: BTreeMap::new(),
            queue: BTreeMap::new(),
            run_times: BTreeMap::new(),
            running: BTreeMap::new(),
            ends: BTreeMap::new(),
            is_quiet: true,
        }
    }

    /// Offers the true run time of a job that has just been submitted.
    pub fn reveal(&mut self, id: LeaseId, run_time: Span) {
        if self.baseline == Baseline::Oracle {
            self.run_times.insert(id, run_time);
        }
    }

    /// Takes note of a command of the batch that has led to `ledger`.
    pub fn observe(&mut self, ledger: &Ledger, command: &Command) {
        match command {
            Command::SubmitJobs(_) => self.enqueue(ledger, ledger.last_lease_id()),
            Command::Finish { part, .. } if ledger.check(part.lease, part.token).is_err() => {
                let Some(end) = self.ends.remove(&part.lease) else { return };
                for (node, slice) in self.running.remove(&(end, part.lease)).unwrap_or_default() {
                    self.free[node].change(|room, node| room.give(node, &slice));
                }
                self.enqueue(ledger, part.lease);
            }
            Command::Blame { node, .. } => _ = self.down.insert(self.positions[node]),
            Command::Open(node) => _ = self.down.remove(&self.positions[node]),
            _ => return,
        }
        self.is_quiet = false;
    }

    fn enqueue(&mut self, ledger: &Ledger, id: LeaseId) {
        let Some(lease) = ledger.lease(id).filter(|lease| lease.is_queued()) else { return };
        let shape = Arc::new(Shape { run_as: None, ..lease.request.shape.clone() });
        let known = self.shapes.len();
        let shape_number = *self.shapes.entry(shape.clone()).or_insert(known);
        let run_time = self.run_times.get(&id).copied();
        // Backfill needs an end for every job, so one without a limit counts as having the longest possible.
        let limit = run_time.or(lease.request.time_limit).unwrap_or(limits::MAX_TERM);
        let gpu_time = run_time.map_or(0, |time| u128::from(time.0) * u128::from(shape.least_gpus().0));
        self.queue.insert((gpu_time, id), Waiter { shape, shape_number, limit });
    }

    pub fn serve_queue(&mut self, planner: &mut Planner) {
        if std::mem::replace(&mut self.is_quiet, true) {
            return;
        }
        let (now, queue) = (planner.ledger().now(), std::mem::take(&mut self.queue));
        let (mut head, mut reservation, mut started) = (None::<&Waiter>, None, Vec::new());
        // For each shape: whether it has found no room at all, or none that it may keep past the reservation.
        let mut failed = vec![[false; 2]; self.shapes.len()];
        for (&(gpu_time, id), waiter) in &queue {
            let (end, [no_room, no_lasting_room]) = (now + waiter.limit, &mut failed[waiter.shape_number]);
            let outlasts = |reservation: &Reservation| end > reservation.at;
            if *no_room || (*no_lasting_room && reservation.as_ref().is_some_and(outlasts)) {
                continue;
            }
            let Some(mut place) = self.place(&waiter.shape, None) else {
                *no_room = true;
                if head.is_none() && !self.needs_a_down_node(&waiter.shape) {
                    head = Some(waiter);
                    if self.baseline == Baseline::Fifo {
                        break;
                    }
                }
                continue;
            };
            let reservation = head.map(|head| reservation.get_or_insert_with(|| self.reserve(head, now)));
            if let Some(reservation) = reservation.filter(|it| outlasts(it)) {
                let Some(aside) = self.place(&waiter.shape, Some(reservation)) else {
                    *no_lasting_room = true;
                    continue;
                };
                for (node, slice) in &aside {
                    reservation.spare_nodes -= usize::from(reservation.would_lose(*node, slice));
                    reservation.free_then[*node].change(|room, node| room.take(node, slice));
                }
                place = aside;
            }
            self.start(planner, id, end, place);
            started.push((gpu_time, id));
        }
        self.queue = queue;
        started.iter().for_each(|key| _ = self.queue.remove(key));
    }

    fn start(&mut self, planner: &mut Planner, lease: LeaseId, end: Time, place: NodeSlices) {
        planner.decide(Command::grant(lease, place.iter().map(|(_, slice)| slice.clone()).collect()));
        for (node, slice) in &place {
            self.free[*node].change(|room, node| room.take(node, slice));
        }
        self.running.insert((end, lease), place);
        self.ends.insert(lease, end);
    }

    fn up_nodes(&self) -> impl Iterator<Item = (usize, &Free)> {
        self.free.iter().enumerate().filter(|(at, _)| !self.down.contains(at))
    }

    /// Such a job holds nobody up, since no end of another would start it.
    fn needs_a_down_node(&self, shape: &Shape) -> bool {
        let holds_if_idle = |(_, free): &(usize, &Free)| Resources::of(&free.node).can_fit(&free.node, shape);
        !self.down.is_empty() && self.up_nodes().filter(holds_if_idle).nth(shape.nodes as usize - 1).is_none()
    }

    /// The fullest nodes that hold `shape` now, and leave `sparing` enough of them.
    fn place(&self, shape: &Shape, sparing: Option<&Reservation>) -> Option<NodeSlices> {
        let wanted = shape.nodes as usize;
        let fitting = self.up_nodes().filter(|(_, free)| free.holds(shape));
        let mut order: Vec<_> = fitting.map(|(at, free)| (free.gpus, free.room.cpu_milli, at)).collect();
        if order.len() < wanted {
            return None;
        }
        order.sort_unstable();
        let (mut place, mut needed_later) = (NodeSlices::new(), NodeSlices::new());
        for (.., at) in order {
            let slice = self.free[at].room.fit(&self.free[at].node, shape)?;
            let is_needed = sparing.is_some_and(|reservation| reservation.would_lose(at, &slice));
            if is_needed { &mut needed_later } else { &mut place }.push((at, slice));
            if place.len() == wanted {
                return Some(place);
            }
        }
        needed_later.truncate(wanted - place.len());
        sparing.filter(|reservation| needed_later.len() <= reservation.spare_nodes)?;
        Some([place, needed_later].concat())
    }

    /// The earliest start of `head`, if every running job lasts to its limit.
    fn reserve(&self, head: &Waiter, now: Time) -> Reservation {
        let (shape, mut free_then, mut at) = (head.shape.clone(), self.free.clone(), now);
        for &node in &self.down {
            free_then[node].change(|room, node| *room = Resources::none_of(node));
        }
        let mut holding = free_then.iter().filter(|free| free.holds(&shape)).count();
        for (&(end, _), place) in &self.running {
            if holding >= shape.nodes as usize && end > at {
                break;
            }
            at = at.max(end);
            for (node, slice) in place.iter().filter(|(node, _)| !self.down.contains(node)) {
                let free = &mut free_then[*node];
                let held_before = free.holds(&shape);
                free.change(|room, node| room.give(node, slice));
                holding += usize::from(!held_before && free.holds(&shape));
            }
        }
        Reservation { spare_nodes: holding.saturating_sub(shape.nodes as usize), shape, at, free_then }
    }
}
