//! Who is tried first.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Seeker;
use super::guarantee::{self, Owed};
use super::share;
use crate::ledger::Ledger;
use crate::model::{LeaseId, Name, Party, Ppm, Strength, Time};

/// Compared field by field; less is sooner.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    owed: Reverse<(bool, Owed)>,
    /// Its strength, and what waiting has added.
    rank: Reverse<Strength>,
    /// Use by weight, from its top queue down to its user. Empty without fair share.
    loads: Vec<u64>,
    pub id: LeaseId,
    pub aged: u32,
}

impl Place {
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

pub fn aged(ledger: &Ledger, since: Time) -> u32 {
    u32::try_from((ledger.now() - since).0 / ledger.policy().sharing.ageing.0.max(1)).unwrap_or(u32::MAX)
}

impl Order {
    pub fn forget(&mut self) {
        self.recent.clear();
    }

    /// `since` is the time from which it ages. One that is no lease yet is the newest.
    pub fn place_of(&mut self, seeker: &Seeker<'_>, since: Time) -> Place {
        let (ledger, rules, aged) = (seeker.ledger, seeker.ledger.rules(), aged(seeker.ledger, since));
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
