//! Who is tried first.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Seeker;
use super::guarantee::{self, Owed};
use super::share;
use crate::ledger::Ledger;
use crate::model::{LeaseId, Name, Party, Ppm, Shape, Span, Strength, Time};

/// Compared field by field; less is sooner.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    owed: Reverse<(bool, Owed)>,
    /// Its strength, and what waiting has added.
    rank: Reverse<Strength>,
    /// Use by weight, from its top queue down to its user, as far as the policy counts it.
    loads: Vec<u64>,
    pub id: LeaseId,
    aged: u32,
}

impl Place {
    pub fn rank(&self) -> Strength {
        self.rank.0
    }

    pub fn strength(&self) -> Strength {
        self.rank.0 - Strength::from(self.aged)
    }

    /// Whether only age tells them apart.
    pub fn is_level_with(&self, other: &Place) -> bool {
        (self.owed, self.rank, &self.loads) == (other.owed, other.rank, &other.loads)
    }
}

/// Past use changes slowly, so it is worked out once for each party and pass.
#[derive(Default)]
pub struct Order {
    recent: BTreeMap<Party, Ppm>,
}

/// The levels that waiting has added. The wider a request, the rarer its chances, and the faster it ages.
pub fn aged(ledger: &Ledger, shape: &Shape, since: Time) -> u32 {
    let waited = (ledger.now() - since).0.saturating_mul(shape.nodes.into());
    u32::try_from(waited / ledger.policy().sharing.ageing.0.max(1)).unwrap_or(u32::MAX)
}

/// The GPU-hours that it asks for, in millionths. Each weighs as much as one GPU that is held.
fn size(seeker: &Seeker<'_>) -> u64 {
    const WITHOUT_A_LIMIT: Span = Span::secs(7 * 86_400);
    let minutes = seeker.request.time_limit.unwrap_or(WITHOUT_A_LIMIT).0.div_ceil(Span::secs(60).0);
    seeker.shape.least_gpus().0.saturating_mul(minutes) / 60
}

impl Order {
    pub fn forget(&mut self) {
        self.recent.clear();
    }

    /// `since` is the time from which it ages. One that is no lease yet is the newest.
    pub fn place_of(&mut self, seeker: &Seeker<'_>, since: Time) -> Place {
        let (ledger, rules, aged) =
            (seeker.ledger, seeker.ledger.rules(), aged(seeker.ledger, &seeker.shape, since));
        let mut loads = Vec::new();
        if rules.is_fair {
            let user = (Party::User(seeker.branch.name.clone(), Name::clone(seeker.user)), 1);
            let queues =
                rules.along(seeker.branch).map(|it| (Party::Queue(it.name.clone()), it.queue.weight));
            loads.extend(
                queues
                    .chain([user])
                    .map(|(party, weight)| self.load(ledger, party) / u64::from(weight.max(1))),
            );
        }
        if ledger.policy().sharing.favor_short {
            let of_user = loads.pop().unwrap_or(0);
            loads.push(of_user.saturating_add(size(seeker)));
        }
        let in_reserve = seeker.request.class.is_some() && share::is_within_reserve(seeker, &seeker.gpus());
        Place {
            owed: Reverse((in_reserve, guarantee::owed(seeker))),
            rank: Reverse(seeker.strength + Strength::from(aged)),
            loads,
            id: seeker.id().unwrap_or(LeaseId::MAX),
            aged,
        }
    }

    /// What it has now, and as much again of what it has had lately.
    fn load(&mut self, ledger: &Ledger, party: Party) -> u64 {
        let staying = ledger.tally(&party).staying.total();
        staying.0 + self.recent.entry(party).or_insert_with_key(|party| ledger.meter(party).recent()).0
    }
}
