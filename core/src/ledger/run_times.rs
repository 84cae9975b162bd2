//! Records how long jobs have run. The records are replicated, so a new leader predicts as the last one did.

use std::sync::Arc;

use super::Ledger;
use crate::model::{JobTraits, Lease, PREDICTION_FORMAT, PastRuns, Policy, Submission, UserName, limits};

impl Ledger {
    pub fn past_runs(&self, user: &UserName) -> Option<&Arc<PastRuns>> {
        self.past_runs.get(user)
    }

    /// A job that failed or was cancelled counts too, since it held its resources for just that long.
    pub(super) fn record_run_time(&mut self, ended: &Lease) {
        let Some((job, time)) = ended.job.as_ref().zip(ended.ran) else { return };
        if self.format() < PREDICTION_FORMAT {
            return;
        }
        if self.past_runs.len() >= limits::PAST_RUN_USERS
            && !self.past_runs.contains_key(&ended.user)
            && let Some((_, stalest)) = self.past_runs.iter().map(|(user, runs)| (runs.unix_ms, user)).min()
        {
            self.past_runs.remove(&stalest.clone());
        }
        let (traits, unix_ms) = (JobTraits::of(&ended.request, Some(&job.spec)), self.unix_ms());
        Arc::make_mut(self.past_runs.entry(ended.user.clone()).or_default()).add(traits, time, unix_ms);
    }

    pub(super) fn length_class_of(&self, new: &Submission) -> Option<u8> {
        self.past_runs(&new.user)?.length_class(&JobTraits::of(&new.request, Some(&new.spec)))
    }

    /// A policy in which an admin has changed anything stays as it is.
    pub(super) fn adopt_default_policy(&mut self) {
        if *self.policy == Policy::before_predictions() {
            self.read_all_meters();
            self.policy.0 = Arc::new(Policy::default());
            self.derive_rules();
        }
    }
}
