//! What each decision must satisfy. A broken rule panics.

use gpulease::model::{Batch, Claim, Command, Slice};

use super::room::{During, IN_THE_END};
use super::{Entry, Model, Phase};

impl Model {
    pub fn follow(&mut self, batch: &Batch) {
        self.now += batch.elapsed.0;
        for command in &batch.commands {
            match command {
                Command::Submit { user, request, .. } => self.leases.push(self.newcomer(user, request)),
                Command::Grant { lease, slices, .. } => self.grant(self.get(*lease).clone(), slices),
                Command::Claim { lease, claim, victims, displaced, .. } => {
                    self.claim(self.get(*lease).clone(), claim, victims, displaced);
                }
                Command::Renew(id) => {
                    let lease = &mut self.leases[*id as usize - 1];
                    lease.expires = self.now + lease.request.ttl.0;
                }
                Command::Release(id) => _ = self.set(*id, Phase::Ended),
                Command::Cancel { lease, .. } => self.give_notice(*lease),
                Command::Timeout(id) => self.time_out(*id),
                Command::PutNodes(nodes) => {
                    self.nodes.extend(nodes.iter().map(|n| (n.name.clone(), n.clone())))
                }
                Command::SetPolicy(policy) => self.policy = (**policy).clone(),
                Command::SetCalendar(_)
                | Command::Upgrade(_)
                | Command::Note(_)
                | Command::Refuse { .. }
                | Command::AddCredential { .. }
                | Command::Revoke(_) => {}
                other => panic!("{other:?} is for jobs, which the simulation checks"),
            }
        }
    }

    /// The leader has nothing more to do, so there must be nothing to do.
    pub fn check_quiet(&self) {
        for lease in self.leases.iter().filter(|lease| lease.phase != Phase::Ended) {
            assert!(self.deadline(lease) > self.now, "overdue: {lease:?}");
            assert!(!(lease.is_queued() && self.is_grantable(lease)), "left waiting: {lease:?}");
            match lease.phase {
                Phase::Waiting => assert_eq!(self.weakest_level(lease), None, "could preempt: {lease:?}"),
                Phase::Claiming { due } => assert!(due > self.now, "its claim is overdue: {lease:?}"),
                _ => {}
            }
        }
    }

    fn grant(&mut self, lease: Entry, slices: &[Slice]) {
        assert!(lease.is_queued() && self.holds(&lease, slices, During::Always), "over-commits: {lease:?}");
        if slices != lease.slices {
            self.check_policy(&lease, slices);
            let place = |lease: &Entry| (std::cmp::Reverse(lease.request.priority), lease.id);
            let is_owed = |other: &Entry| {
                other.phase == Phase::Waiting && place(other) < place(&lease) && self.is_grantable(other)
            };
            assert_eq!(self.ids(is_owed), [0; 0], "these are ahead of {lease:?}");
        }
        self.last_token += 1;
        let (now, token) = (self.now, Some(self.last_token));
        let granted = self.set(lease.id, Phase::Running { since: now });
        (granted.slices, granted.token, granted.expires) =
            (slices.to_vec(), token, now + lease.request.ttl.0);
    }

    fn check_policy(&self, lease: &Entry, slices: &[Slice]) {
        let allowed = self.allowed_nodes(lease);
        let is_allowed = |slice: &Slice| allowed.iter().any(|node| node.name == slice.node);
        assert!(slices.iter().all(is_allowed), "against max_share or spread: {lease:?}");
    }

    fn claim(&mut self, lease: Entry, claim: &Claim, victims: &[u64], displaced: &[u64]) {
        assert!(!self.is_grantable(&lease), "preempts although there is room: {lease:?}");
        self.check_policy(&lease, &claim.slices);
        let priority = |id: &u64| self.get(*id).request.priority;
        assert!(victims.iter().chain(displaced).all(|id| priority(id) < lease.request.priority));
        assert_eq!(Some(victims.iter().map(priority).max()), self.weakest_level(&lease), "not the weakest");
        if lease.request.shape.nodes == 1 {
            assert_eq!(Some(self.harm(victims)), self.least_harm(&lease), "not the cheapest: {victims:?}");
        }
        let nodes: Vec<_> = claim.slices.iter().map(|slice| &self.nodes[&slice.node]).collect();
        let all = || victims.iter().chain(displaced).copied();
        for spared in all() {
            let others = self.without(all().filter(|&id| id != spared));
            assert!(!others.has_room(&lease, &nodes, IN_THE_END), "lease {spared} could be spared");
        }

        victims.iter().for_each(|&id| self.give_notice(id));
        displaced.iter().for_each(|&id| _ = self.set(id, Phase::Waiting));
        assert!(self.holds(&lease, &claim.slices, During::From(claim.due.0)), "will not fit: {lease:?}");
        self.set(lease.id, Phase::Claiming { due: claim.due.0 }).slices = claim.slices.clone();
    }

    /// Whether `lease` would fit in the end, with `victims` and every weaker claim gone.
    fn fits_without(&self, lease: &Entry, victims: &[u64]) -> bool {
        let claims = self.ids(|other| other.is_queued() && other.request.priority < lease.request.priority);
        self.without([&claims, victims].concat()).has_room(lease, &self.allowed_nodes(lease), IN_THE_END)
    }

    fn running_up_to(&self, level: Option<u32>) -> Vec<u64> {
        self.ids(|other| other.is_running() && Some(other.request.priority) <= level)
    }

    /// The least priority up to which leases must go; `Some(None)` if none must.
    fn weakest_level(&self, lease: &Entry) -> Option<Option<u32>> {
        let mut levels = [None].into_iter().chain((0..lease.request.priority).map(Some));
        levels.find(|&level| self.fits_without(lease, &self.running_up_to(level)))
    }

    /// For each priority, from the top: the work that is lost, and how many lose it.
    fn harm(&self, victims: &[u64]) -> Vec<(u32, u64, usize)> {
        let mut levels = std::collections::BTreeMap::<_, (u64, usize)>::new();
        for victim in victims.iter().map(|&id| self.get(id)) {
            let Phase::Running { since } = victim.phase else { panic!("not running: {victim:?}") };
            let parts = victim.slices.iter().flat_map(|slice| &slice.gpus);
            let gpus = parts.map(|part| part.units / part.gpu_memory.0).sum::<u64>().max(1);
            let level = levels.entry(victim.request.priority).or_default();
            *level = (level.0 + gpus * ((self.now - since) / 1_000_000), level.1 + 1);
        }
        levels.into_iter().rev().map(|(priority, (lost, count))| (priority, lost, count)).collect()
    }

    /// Tries every set of victims on every node.
    fn least_harm(&self, lease: &Entry) -> Option<Vec<(u32, u64, usize)>> {
        let mut least = None;
        for name in self.nodes.keys() {
            let mut here = self.running_up_to(self.weakest_level(lease).flatten());
            here.retain(|&id| self.get(id).slices.iter().any(|slice| slice.node == *name));
            for set in 0..1u32 << here.len() {
                let victims: Vec<_> =
                    (0..here.len()).filter(|bit| set >> bit & 1 == 1).map(|bit| here[bit]).collect();
                let harm = self.harm(&victims);
                if least.as_ref().is_none_or(|least| harm < *least) && self.fits_without(lease, &victims) {
                    least = Some(harm);
                }
            }
        }
        least
    }

    fn give_notice(&mut self, id: u64) {
        assert!(self.get(id).is_running(), "a second notice for lease {id}");
        self.set(id, Phase::Stopping { evict_at: self.now + self.get(id).grace });
    }

    fn deadline(&self, lease: &Entry) -> u64 {
        match (lease.phase, lease.request.time_limit) {
            (Phase::Running { since }, Some(limit)) => lease.expires.min(since + limit.0),
            (Phase::Stopping { evict_at }, _) => lease.expires.min(evict_at),
            _ => lease.expires,
        }
    }

    fn time_out(&mut self, id: u64) {
        let (lease, deadline) = (self.get(id), self.deadline(self.get(id)));
        assert!(deadline <= self.now, "cut short: {lease:?}");
        if lease.is_running() && deadline < lease.expires {
            self.give_notice(id);
        } else {
            self.set(id, Phase::Ended);
        }
    }
}
