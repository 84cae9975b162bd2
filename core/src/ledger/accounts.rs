//! Keeps the accounts of queues, users and classes, and the rules that say whose a lease is.

use std::borrow::Cow;
use std::sync::Arc;

use super::Ledger;
use crate::model::{
    Account, AccountOwner, CalendarState, Class, Gpus, Job, Lease, Meter, Name, Ppm, Request, Rules, Slice,
    Span, Tally,
};

impl Ledger {
    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    /// Absent until a leader has logged one. Use is counted only from then on, so that a replica
    /// that starts from a snapshot without accounts agrees with one that replays the log.
    pub fn calendar_state(&self) -> Option<&CalendarState> {
        self.calendar_state.as_ref()
    }

    /// The GPUs in `slices`.
    pub fn gpus_in(&self, slices: &[Slice]) -> Gpus {
        let mut gpus = Gpus::default();
        for (slice, state) in slices.iter().filter_map(|slice| Some((slice, self.node(&slice.node)?))) {
            for (part, slot) in
                slice.gpus.iter().filter_map(|part| Some((part, state.node.slot(&part.uuid)?)))
            {
                gpus.shift(&state.node.gpus[slot].kind.model, part.fraction(), 1);
            }
        }
        gpus
    }

    /// All the fleet's GPUs, in service or not.
    pub fn pool(&self) -> &Gpus {
        &self.index.pool
    }

    pub fn tally(&self, account_owner: &AccountOwner) -> Cow<'_, Tally> {
        self.accounts.get(account_owner).map_or_else(Cow::default, |account| Cow::Borrowed(&account.tally))
    }

    /// As it stands now.
    pub fn meter(&self, account_owner: &AccountOwner) -> Meter {
        let mut meter = Meter::default();
        if let Some(account) = self.accounts.get(account_owner) {
            meter = account.meter.reading();
            meter.advance(
                account.tally.held.total(),
                self.now(),
                self.unix_ms(),
                self.policy.sharing.half_life,
            );
        }
        meter
    }

    pub fn paused_count(&self) -> u64 {
        let top = self.rules.queues().filter(|queue_node| queue_node.path.len() == 1);
        top.map(|queue_node| self.tally(&AccountOwner::Queue(queue_node.name.clone())).paused).sum()
    }

    /// The leases that are queued, and not paused.
    pub fn waiting_count(&self) -> u64 {
        self.queue().len() as u64 - self.paused_count()
    }

    /// All who have, or have had, a lease.
    pub fn account_owners(&self) -> impl Iterator<Item = &AccountOwner> {
        self.accounts.keys()
    }

    /// Whether such work can be preempted: by its class, and by how often `job` has been.
    pub fn can_yield(&self, request: &Request, job: Option<&Job>) -> bool {
        let is_capped = |most| job.map_or(0, |job| job.preemptions) >= most;
        self.rules.is_preemptible(request) && !self.policy.sharing.max_preemptions.is_some_and(is_capped)
    }

    /// Whether `lease` would not give back what it has of the reserve of the class `name`.
    pub fn withholds(&self, lease: &Lease, name: &Name, class: &Class) -> bool {
        let is_lent = class.lends_for(lease.grace) && self.can_yield(&lease.request, lease.job.as_deref());
        !is_lent && lease.request.class.as_ref() != Some(name)
    }

    /// Counts `lease` in, or with a `sign` of -1 out. The meters must have been read.
    pub(super) fn count(&mut self, lease: &Lease, sign: i64) {
        if lease.outcome().is_some() || self.calendar_state.is_none() {
            return;
        }
        let (gpus, is_pinned) = (self.gpus_in(lease.slices()), !self.rules.is_preemptible(&lease.request));
        let (is_held, is_leaving) = (lease.held().is_some(), lease.notice_to_leave().is_some());
        for account_owner in account_owners_of(&self.rules, lease) {
            let tally = &mut Arc::make_mut(self.accounts.entry(account_owner).or_default()).tally;
            let sums = [
                (&mut tally.held, is_held),
                (&mut tally.leaving, is_leaving),
                (&mut tally.staying, !is_leaving),
                (&mut tally.pinned, !is_leaving && is_pinned),
            ];
            sums.into_iter().filter(|(_, counts)| *counts).for_each(|(sum, _)| sum.shift_all(&gpus, sign));
            let (leases, wanted) = match is_held {
                true => (&mut tally.holders, 0),
                false if lease.is_paused() => (&mut tally.paused, 0),
                false => (&mut tally.waiters, lease.request.shape.least_gpus().0 as i64),
            };
            *leases = leases.saturating_add_signed(sign);
            tally.wanted.0 = tally.wanted.0.saturating_add_signed(sign * wanted);
        }
        for (name, class) in self.rules.reserves().filter(|_| !is_leaving && !gpus.is_empty()) {
            if self.withholds(lease, name, class) {
                let account = self.accounts.entry(AccountOwner::Class(name.clone())).or_default();
                Arc::make_mut(account).tally.withheld.shift_all(&gpus, sign);
            }
        }
    }

    /// Brings up to now the meters that `lease` is about to start or stop running.
    pub(super) fn read_meters_of(&mut self, lease: &Lease) {
        account_owners_of(&self.rules, lease)
            .into_iter()
            .for_each(|account_owner| self.read_meter(account_owner));
    }

    fn read_meter(&mut self, account_owner: AccountOwner) {
        if self.calendar_state.is_some() {
            let (now, unix_ms, half_life) = (self.now(), self.unix_ms(), self.policy.sharing.half_life);
            let keeps_hours =
                self.calendar_state.as_ref().is_some_and(|calendar_state| calendar_state.starts.is_some());
            let Account { tally, meter } = self.account_mut(account_owner);
            if keeps_hours {
                meter.keep_hours();
            }
            meter.advance(tally.held.total(), now, unix_ms, half_life);
        }
    }

    pub(super) fn account_mut(&mut self, account_owner: AccountOwner) -> &mut Account {
        Arc::make_mut(self.accounts.entry(account_owner).or_default())
    }

    /// See [`Meter::correct`].
    pub(super) fn correct_meters_of(&mut self, lease: &Lease, gpus: Ppm, spans: (Span, Span)) {
        self.correct_meters(account_owners_of(&self.rules, lease), gpus, spans);
    }

    /// Adds use that no lease has held.
    pub(super) fn add_to_meters(&mut self, account_owners: Vec<AccountOwner>, gpus: Ppm, span: Span) {
        account_owners.iter().for_each(|account_owner| self.read_meter(account_owner.clone()));
        self.correct_meters(account_owners, gpus, (Span(0), span));
    }

    fn correct_meters(&mut self, account_owners: Vec<AccountOwner>, gpus: Ppm, spans: (Span, Span)) {
        let Some(starts) =
            self.calendar_state.as_ref().and_then(|calendar_state| calendar_state.starts.clone())
        else {
            return;
        };
        let half_life = self.policy.sharing.half_life;
        for account_owner in account_owners {
            self.account_mut(account_owner).meter.correct(gpus, spans, &starts, half_life);
        }
    }

    pub(super) fn read_all_meters(&mut self) {
        self.accounts.clone().keys().for_each(|account_owner| self.read_meter(account_owner.clone()));
    }

    pub(super) fn turn(&mut self, calendar_state: &CalendarState) {
        self.read_all_meters();
        let before = self.calendar_state.replace(calendar_state.clone());
        self.derive_rules();
        match before {
            Some(before) => self.edit_accounts(|account| account.meter.turn(&before, calendar_state)),
            None => self.recount_accounts(),
        }
    }

    pub(super) fn derive_rules(&mut self) {
        self.rules = Arc::new(Rules::new(&self.policy, &self.calendar_state.clone().unwrap_or_default()));
    }

    /// After a change of policy, which may have moved leases to other queues.
    pub(super) fn recount_accounts(&mut self) {
        self.edit_accounts(|account| account.tally = Tally::default());
        self.live.clone().values().for_each(|lease| self.count(lease, 1));
        // An account that has just been opened has held nothing so far.
        let (now, unix_ms, half_life) = (self.now(), self.unix_ms(), self.policy.sharing.half_life);
        self.edit_accounts(|account| account.meter.advance(Ppm(0), now, unix_ms, half_life));
    }

    fn edit_accounts(&mut self, edit: impl Fn(&mut Account)) {
        for account_owner in self.accounts.clone().keys() {
            self.accounts.get_mut(account_owner).into_iter().for_each(|account| edit(Arc::make_mut(account)));
        }
    }
}

fn account_owners_of(rules: &Rules, lease: &Lease) -> Vec<AccountOwner> {
    let queue_node = rules.queue_node_of(lease);
    let queues = queue_node.path.iter().cloned().map(AccountOwner::Queue);
    let user = AccountOwner::User(queue_node.name.clone(), lease.user.clone());
    let is_short = lease.held().and_then(|grant| grant.origin.as_ref()?.is_short);
    let short = is_short.map(|_| AccountOwner::ShortJobs(queue_node.name.clone(), lease.user.clone()));
    queues.chain([user]).chain(short).chain(lease.request.class.clone().map(AccountOwner::Class)).collect()
}
