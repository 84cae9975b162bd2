//! Answers "why does it wait?" by running the code that decides, without acting on the result.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::model::{Lease, Reason, Request, Time, Why};
use crate::schedule::explain::{reason, wording};
use crate::schedule::place::filter;
use crate::schedule::place::free_slices::place;
use crate::schedule::preempt::rules::{Ground, Preemptor, Ruling};
use crate::schedule::quota::{caps, guarantee};
use crate::schedule::{Candidate, Obstacle, Planner, view};

const MOST_NAMED: usize = 10;

impl Planner {
    pub fn why(&mut self, lease: &Arc<Lease>) -> Why {
        let mut why = Why {
            view: view(&self.ledger, lease),
            start_in: self.estimate(lease.id),
            unix_ms: self.ledger.unix_ms(),
            ruled_out: Vec::new(),
            nodes_left: 0,
            ahead: 0,
            first_ahead: Vec::new(),
            changes: Vec::new(),
        };
        let state = if lease.is_running() { "it is running" } else { "it has ended" };
        why.view.reason.get_or_insert_with(|| Reason::public(state));
        if !lease.wants_resources() || lease.claim().is_some() {
            return why;
        }
        // It looks at the whole fleet, so few fit in one batch.
        self.spent += 64 + self.ledger.node_count() / 4;
        let obstacle = self.obstacle_of(lease, &lease.request).err();
        if let Some(obstacle) = &obstacle {
            let shield = obstacle.may_yield_to_a_claim().then(|| self.shield_against(lease)).flatten();
            let mut reason = reason::of_pending(&self.ledger, lease, obstacle);
            reason.public.extend(shield);
            why.view.reason = Some(reason);
        }
        let (ahead, first) = self.ahead_of(lease, MOST_NAMED);
        (why.ahead, why.first_ahead) = (ahead as u64, first.iter().map(|it| it.id).collect());
        why.changes = self.changes(lease);

        let candidate = Candidate::of(&self.ledger, lease).among(&self.backfills);
        if obstacle.is_some_and(|it| !it.is_about_resources())
            && place(&self.free, &Candidate { ignores_quotas: true, ..candidate.clone() }).is_ok()
        {
            why.changes
                .push("resources are free for it, so an admin can start it by lifting that rule".into());
        }
        let mut counts = BTreeMap::new();
        for state in self.ledger.nodes("") {
            match filter::rejection(&candidate, state) {
                Some(rejection) => {
                    let shortage = filter::shortage(&candidate, state, &rejection);
                    *counts.entry((rejection, shortage)).or_default() += 1;
                }
                None => why.nodes_left += 1,
            }
        }
        for ((rejection, shortage), nodes) in counts {
            why.ruled_out.push((wording::rejection(&self.ledger, &rejection, shortage, &lease.user), nodes));
        }
        why
    }

    /// Of the running leases that `lease` has a right to preempt, the one that is shielded for the shortest time.
    fn shield_against(&self, lease: &Lease) -> Option<String> {
        let (ledger, alarm) = (&self.ledger, Cell::new(Time::NEVER));
        let candidate = Candidate::of(ledger, lease);
        let preemptor = Preemptor {
            owed: guarantee::owed(&candidate),
            ..Preemptor::new(&candidate, Ground::Usual, &alarm)
        };
        let able = ledger.nodes("").filter(|state| candidate.could_use(&state.node));
        let running = able.flat_map(|state| ledger.holders(state)).filter(|other| other.is_running());
        let shielded = running.filter_map(|other| match preemptor.judge(other) {
            Ruling::Shielded(right, shield) => Some((other, right, shield)),
            Ruling::Allowed(_) | Ruling::NoRight => None,
        });
        let (other, right, shield) = shielded.min_by_key(|(.., shield)| shield.until())?;
        Some(wording::shield(ledger, other, right, shield))
    }

    /// What a pass would find for `lease`, had it asked for `request`.
    pub(crate) fn obstacle_of(&mut self, lease: &Arc<Lease>, request: &Request) -> Result<(), Obstacle> {
        caps::check_throttle(&self.ledger, lease)?;
        let placement = self.find_placement(&lease.user, request, Some(lease))?;
        let candidate = Candidate::new(&self.ledger, &lease.user, request, Some(lease));
        let place = self.order.place_of(&self.pending_jobs, &candidate, self.pending_jobs.ages_from(lease));
        self.check_turn(&candidate, &placement.slices, &place)
    }
}
