//! Finds, by trying them, the changes to a request that would get it room now.

use std::sync::Arc;

use crate::model::{
    Caller, EffectivePriority, GpuNeed, Lease, Mib, MilliCpus, Priority, Request, Role, Shape, Span, Time,
};
use crate::schedule::Planner;
use crate::schedule::quota::reserved;

/// Of each kind of change that has many values.
const MOST_TRIED: usize = 16;

/// The flag, and the request with it.
type Change = (String, Request);

impl Planner {
    pub(crate) fn changes(&mut self, lease: &Arc<Lease>) -> Vec<String> {
        self.tiers.refresh(&self.ledger);
        let mut kinds = smaller(&lease.request);
        kinds.extend([self.shorter(lease), self.higher_priorities(lease), self.other_queues(lease)]);
        let of_spares = self.ledger.all_spares().next().map(|_| self.ledger.policy().recovery().spare_grace);
        let lent_for =
            self.ledger.rules().reserves().filter_map(|(_, class)| class.lend_grace).chain(of_spares);
        let with_grace =
            |grace| (format!("--grace {grace}"), Request { grace: Some(grace), ..(*lease.request).clone() });
        kinds.push(lent_for.filter(|&grace| grace < lease.grace).map(with_grace).collect());
        let best_effort = Request { class: Some("best-effort".into()), ..(*lease.request).clone() };
        kinds.push(vec![("--class best-effort".into(), best_effort)]);
        kinds
            .into_iter()
            .filter_map(|kind| kind.into_iter().take(MOST_TRIED).find_map(|it| self.try_change(lease, it)))
            .collect()
    }

    fn try_change(&mut self, lease: &Arc<Lease>, (flag, request): Change) -> Option<String> {
        let obstacle = match self.obstacle_of(lease, &request) {
            Ok(()) => return Some(format!("{flag}: it starts now")),
            Err(obstacle) => obstacle,
        };
        let plan = obstacle.may_yield_to_a_claim().then(|| self.plan_claim(&request, lease))??;
        let wait = crate::schedule::explain::reason::rounded(plan.claim.due - self.ledger.now());
        Some(match plan.victims.len() {
            0 => format!("{flag}: it starts within {wait}"),
            _ => format!(
                "{flag}: it preempts {}, and starts within {wait}",
                self.ledger.counted(&plan.victims)
            ),
        })
    }

    /// Time limits with which it would be gone before some room is needed, the longest first.
    fn shorter(&self, lease: &Lease) -> Vec<Change> {
        let (ledger, minute) = (&self.ledger, Span::secs(60).0);
        let dues =
            self.backfills.iter().filter(|it| it.due() != Time::NEVER).map(|it| it.due() - ledger.now());
        let spans = dues.chain(reserved::pending(ledger).map(|(.., starts_in)| starts_in));
        // Rounded down, and less a tenth, so that it still holds when someone has typed it.
        let round = |left: u64| Span(left - left % if left > 2 * minute { minute } else { Span::secs(1).0 });
        let mut limits: Vec<_> = spans
            .map(|span| span.0.saturating_sub(lease.grace.0))
            .map(|left| round(left - (left / 10).min(minute)))
            .collect();
        limits.retain(|&limit| limit.0 > 0 && lease.request.time_limit.is_none_or(|own| limit < own));
        limits.sort_by(|a, b| b.cmp(a));
        limits
            .into_iter()
            .map(|limit| {
                (format!("--time {limit}"), Request { time_limit: Some(limit), ..(*lease.request).clone() })
            })
            .collect()
    }

    /// Priorities that would outrank someone, the lowest first.
    fn higher_priorities(&self, lease: &Lease) -> Vec<Change> {
        let (own, policy) = (self.ledger.rules().effective_priority_of(lease), self.ledger.policy());
        let cap = policy.max_priority_of(&Caller::new(lease.user.clone(), Role::User));
        let mut others = self.tiers.priorities_in_use();
        others.extend(self.backfills.iter().map(|it| it.rank));
        let priorities = others.range(own..).filter_map(|other| {
            Priority::try_from(EffectivePriority::from(lease.request.priority) + other + 1 - own).ok()
        });
        let allowed = priorities.filter(|&priority| priority <= cap);
        allowed
            .map(|priority| {
                (format!("--priority {priority}"), Request { priority, ..(*lease.request).clone() })
            })
            .collect()
    }

    fn other_queues(&self, lease: &Lease) -> Vec<Change> {
        let rules = self.ledger.rules();
        let open = rules
            .queues()
            .filter(|it| it.name != rules.queue_node_of(lease).name && rules.is_member(&lease.user, it));
        let change = |name: &crate::model::Name| {
            (format!("--queue {name}"), Request { queue: Some(name.clone()), ..(*lease.request).clone() })
        };
        open.take(MOST_TRIED).map(|queue_node| change(&queue_node.name)).collect()
    }
}

/// Each kind of change that asks for less, from the mildest on.
fn smaller(request: &Request) -> Vec<Vec<Change>> {
    let shape = &request.shape;
    let with = |flag: String, shape: Shape| (flag, Request { shape, ..request.clone() });
    let without = |flag: &str, changed: Shape| {
        Vec::from_iter((changed != *shape).then(|| with(format!("without {flag}"), changed)))
    };
    // One by one while it is small, and else by halves.
    let less = |most: u64| {
        std::iter::successors(Some(most), |&n| Some(if n <= 8 { n.checked_sub(1)? } else { n / 2 }))
            .skip(1)
            .take_while(|&n| n > 0)
    };
    let gpus = less(if let GpuNeed::Whole(n) = shape.gpus { n.into() } else { 0 });
    let any_gpu = Shape { min_gpu_memory: None, min_capability: None, max_capability: None, ..shape.clone() };
    vec![
        gpus.map(|n| with(format!("--gpus {n}"), Shape { gpus: GpuNeed::Whole(n as u32), ..shape.clone() }))
            .collect(),
        less(shape.nodes.into())
            .map(|n| with(format!("--nodes {n}"), Shape { nodes: n as u32, ..shape.clone() }))
            .collect(),
        less(shape.cpus.0 / 1_000)
            .map(|n| with(format!("--cpus {n}"), Shape { cpus: MilliCpus(n * 1_000), ..shape.clone() }))
            .collect(),
        less(shape.memory.0 >> 10)
            .map(|n| with(format!("--memory {n}GiB"), Shape { memory: Mib(n << 10), ..shape.clone() }))
            .collect(),
        without("--model", Shape { models: Vec::new(), ..shape.clone() }),
        without("--node", Shape { node: None, among: None, ..shape.clone() }),
        without("--exclude", Shape { excluded: None, ..shape.clone() }),
        without("--within", Shape { within: None, ..shape.clone() }),
        without("its bounds on GPU memory and capability", any_gpu),
        Vec::from_iter(
            request.spread.then(|| ("without --spread".into(), Request { spread: false, ..request.clone() })),
        ),
    ]
}
