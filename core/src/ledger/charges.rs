//! Records what each attempt has used, and makes the accounts agree with the records.
//!
//! While an attempt runs, its accounts count cluster time. That is too little if the cluster has been
//! without a leader, and too much if the attempt's end is reported late. So when the attempt is over,
//! the accounts are corrected to what its agents have measured.

use std::sync::Arc;

use super::{Effects, Ledger};
use crate::model::{
    AccountOwner, BENCH_PREFIX, CHARGES_FORMAT, Charge, Claim, GpuTime, Gpus, Grant, Lease, Name, Outcome,
    Ppm, Rules, Slice, Span, State, UsageRecord, UserName,
};

/// The wall clock and cluster time drift apart by less than this without an outage.
const LEAST_OUTAGE: Span = Span::secs(1);

/// A queue that has been removed keeps its accounts, and has no place in the tree.
fn path_in<'a>(rules: &'a Rules, queue: &'a Name) -> &'a [Name] {
    rules.queue(queue).map_or(std::slice::from_ref(queue), |queue_node| &queue_node.path)
}

/// Who pays for GPUs that are kept idle.
pub(super) struct Payer {
    pub user: UserName,
    pub queues: Vec<Name>,
    pub project: Option<Name>,
    pub class: Option<Name>,
}

impl Ledger {
    pub(super) fn keeps_charges(&self) -> bool {
        self.format() >= CHARGES_FORMAT
    }

    /// The queue that `lease` is in, or was in at its end.
    pub fn queue_of<'a>(&'a self, lease: &'a Lease) -> &'a Name {
        match &lease.state {
            State::Ended { queue: Some(queue), .. } => queue,
            _ => &self.rules.queue_node_of(lease).name,
        }
    }

    /// From the top of the tree down to `queue`.
    pub fn path_to<'a>(&'a self, queue: &'a Name) -> &'a [Name] {
        path_in(&self.rules, queue)
    }

    /// What a job's attempt under way has used since its last record.
    pub fn open_charge(&self, lease: &Lease) -> Option<Charge> {
        let grant = lease.held().filter(|_| lease.job.is_some())?;
        Some(self.charge(lease, grant, &self.rules, self.now() - grant.at))
    }

    /// The part that is in no record yet of an attempt that has taken `span` in all.
    fn charge(&self, lease: &Lease, grant: &Grant, rules: &Rules, span: Span) -> Charge {
        let recorded = recorded(lease);
        let granted_unix_ms = match grant.unix_ms {
            Some(unix_ms) => unix_ms.get(),
            None => self.unix_ms().saturating_sub((self.now() - grant.at).as_millis()),
        };
        let (gpus, span) = (Slice::total_gpus(&grant.slices), Span(span.0.saturating_sub(recorded.0)));
        Charge {
            attempt: grant.attempt,
            queues: rules.queue_node_of(lease).path.clone(),
            gpus,
            began_unix_ms: granted_unix_ms.saturating_add(recorded.as_millis()),
            span,
            gpu_time: GpuTime::of(gpus, span),
        }
    }

    /// `charge` as bills count it: one record for each model among the GPUs that `lease` holds.
    fn usage_records(&self, lease: &Lease, charge: &Charge) -> Vec<UsageRecord> {
        // Only an admin's benchmark has such a node, and it is no use of the fleet.
        let is_of_a_benchmark = lease.request.is_unprivileged.is_none()
            && lease.slices().first().is_some_and(|slice| slice.node.starts_with(BENCH_PREFIX));
        if charge.span.0 == 0 || is_of_a_benchmark {
            return Vec::new();
        }
        let known = self.gpus_in(lease.slices());
        let unknown = Ppm(charge.gpus.0.saturating_sub(known.total().0));
        let models = known.iter().map(|(model, gpus)| (Some(model.clone()), gpus)).chain([(None, unknown)]);
        let record = |(model, gpus)| UsageRecord {
            user: lease.user.clone(),
            queues: charge.queues.clone(),
            project: lease.request.project.clone(),
            class: lease.request.class.clone(),
            model,
            gpus,
            began_unix_ms: charge.began_unix_ms,
            span: charge.span,
            is_credit: false,
        };
        models.filter(|(_, gpus)| gpus.0 > 0).map(record).collect()
    }

    /// What the jobs and leases that hold GPUs have used since their last records.
    pub fn running_usage(&self) -> impl Iterator<Item = UsageRecord> {
        self.all_holders().flat_map(|lease| {
            let grant = lease.held().expect("a holder has a grant");
            self.usage_records(lease, &self.charge(lease, grant, &self.rules, self.now() - grant.at))
        })
    }

    /// How long the attempt of `lease` has really taken, now that it is over.
    fn time_used(&self, lease: &Lease, grant: &Grant, outcome: Option<Outcome>) -> Span {
        let counted = self.now() - grant.at;
        let wall = grant.unix_ms.map_or(counted, |at| Span::millis(self.unix_ms().saturating_sub(at.get())));
        match &lease.job {
            Some(job) => job.progress.ran.unwrap_or(counted).min(wall.max(counted)).max(recorded(lease)),
            // A client cannot renew during an outage, so it goes on through one for its TTL at most.
            None if wall.0 > counted.0.saturating_add(LEAST_OUTAGE.0)
                && outcome != Some(Outcome::Expired) =>
            {
                wall.min(Span(counted.0.saturating_add(lease.request.ttl.0)))
            }
            None => counted,
        }
    }

    /// Records the attempt that `before` has and `after` no longer has. The meters must have been read.
    pub(super) fn close_charge(&mut self, before: &Lease, after: &mut Lease, effects: &mut Effects) {
        let Some(grant) = before.held().filter(|_| self.keeps_charges()) else { return };
        let (counted, used) = (self.now() - grant.at, self.time_used(before, grant, after.outcome()));
        after.ran = Some(Span(before.ran.map_or(0, |ran| ran.0).saturating_add(used.0)));
        let charge = self.charge(before, grant, &self.rules, used);
        effects.usage.extend(self.usage_records(before, &charge));
        if let Some(job) = &mut after.job {
            charge.add_to(job.charges.get_or_insert_default());
        }
        if used != counted {
            self.correct_meters_of(before, Slice::total_gpus(&grant.slices), (counted, used));
        }
    }

    pub(super) fn payer_of(&self, lease: &Lease) -> Payer {
        Payer {
            user: lease.user.clone(),
            queues: self.rules.queue_node_of(lease).path.clone(),
            project: lease.request.project.clone(),
            class: lease.request.class.clone(),
        }
    }

    /// Charges for `gpus` that have been kept from others, unused, for the last `span`.
    pub(super) fn charge_idle(&mut self, payer: &Payer, gpus: &Gpus, span: Span, effects: &mut Effects) {
        let Some(queue) = payer.queues.last().filter(|_| span.0 > 0 && !gpus.is_empty()) else { return };
        effects.usage.extend(gpus.iter().map(|(model, gpus)| UsageRecord {
            user: payer.user.clone(),
            queues: payer.queues.clone(),
            project: payer.project.clone(),
            class: payer.class.clone(),
            model: Some(model.clone()),
            gpus,
            began_unix_ms: self.unix_ms().saturating_sub(span.as_millis()),
            span,
            is_credit: false,
        }));
        let queues = payer.queues.iter().cloned().map(AccountOwner::Queue);
        let user = AccountOwner::User(queue.clone(), payer.user.clone());
        let class = payer.class.clone().map(AccountOwner::Class);
        self.add_to_meters(queues.chain([user]).chain(class).collect(), gpus.total(), span);
    }

    /// Charges a job for the nodes that it has kept since its last attempt, as `after` takes the place of `before`.
    pub(super) fn charge_kept_nodes(&mut self, before: &Lease, after: &mut Lease, effects: &mut Effects) {
        let Some(kept) = before.kept() else { return };
        let former = super::commands::restarts::former_nodes(before);
        let own: Vec<_> =
            before.slices().iter().filter(|slice| former.contains(&slice.node)).cloned().collect();
        let (payer, gpus, span) = (self.payer_of(before), self.gpus_in(&own), self.now() - kept.charged);
        self.charge_idle(&payer, &gpus, span, effects);
        if let Some(job) = after.job.as_mut().filter(|_| span.0 > 0 && !gpus.is_empty()) {
            let charge = Charge {
                attempt: job.attempts_over(),
                queues: payer.queues,
                gpus: gpus.total(),
                began_unix_ms: self.unix_ms().saturating_sub(span.as_millis()),
                span,
                gpu_time: GpuTime::of(gpus.total(), span),
            };
            charge.add_to(job.charges.get_or_insert_default());
        }
        if let State::Queued { claim: Some(Claim { kept: Some(kept), .. }), .. } = &mut after.state {
            kept.charged = self.now();
        }
    }

    /// Charges what an attempt has used until now to its queue under `rules`, which it is about to leave.
    pub(super) fn record_use_so_far(&self, lease: &mut Lease, rules: &Rules, effects: &mut Effects) {
        let Some(grant) = lease.held() else { return };
        let so_far = self.now() - grant.at;
        let charge = self.charge(lease, grant, rules, so_far);
        effects.usage.extend(self.usage_records(lease, &charge));
        if lease.job.is_none() {
            let credits = self.usage_records(lease, &self.charge(lease, grant, &self.rules, so_far));
            effects.usage.extend(credits.into_iter().map(|record| UsageRecord { is_credit: true, ..record }));
        }
        if let Some(job) = &mut lease.job {
            charge.add_to(job.charges.get_or_insert_default());
            job.progress.recorded = Some(so_far);
        }
    }

    /// After a change of policy, leaves all past use where it was under the `earlier` rules. The meters
    /// must have been read.
    pub(super) fn keep_past_use_in_place(&mut self, earlier: &Rules, effects: &mut Effects) {
        if !self.keeps_charges() {
            return;
        }
        let has_moved =
            |lease: &&Arc<Lease>| earlier.queue_node_of(lease).path != self.rules.queue_node_of(lease).path;
        for lease in self.all_holders().filter(has_moved).cloned().collect::<Vec<_>>() {
            let mut lease = Lease::clone(&lease);
            self.record_use_so_far(&mut lease, earlier, effects);
            self.live.insert(lease.id, Arc::new(lease));
        }
        for (account_owner, account) in &self.accounts.clone() {
            let AccountOwner::User(queue, user) = account_owner else { continue };
            let path = path_in(earlier, queue);
            if path != self.path_to(queue) && account.meter.total.0 > 0 {
                let past = self.account_mut(account_owner.clone()).meter.take_gpu_time();
                self.account_mut(AccountOwner::Former(path.to_vec(), user.clone())).meter.add_gpu_time(&past);
            }
        }
    }
}

fn recorded(lease: &Lease) -> Span {
    lease.job.as_ref().and_then(|job| job.progress.recorded).unwrap_or(Span(0))
}
