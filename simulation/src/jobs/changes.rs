//! Users who defer their jobs, change them and run them again.
//!
//! They have a random source of their own, so that the other seeds stay as they are.

use gpulease::leader::Call;
use gpulease::ledger::Ledger;
use gpulease::model::{GpuNeed, JobChange, Requeue, RequeueOnly, Span, Target, TimeChange, Update};
use gpulease::wire::api;

use crate::Rng;

pub(super) struct Changes(Rng);

impl Changes {
    /// One seed in five has such users.
    pub fn of(seed: u64) -> Option<Changes> {
        (seed % 5 == 1).then(|| Changes(Rng::new(!seed)))
    }

    /// Adds what a user may choose at submission.
    pub fn choose(&mut self, job: &mut api::SubmitJobRequest, unix_ms: u64) {
        let (rng, request) = (&mut self.0, job.request.get_or_insert_default());
        if rng.percent(20) {
            (request.time_limit_ms, job.continuations) = (Some(1_000), 2);
        }
        request.exclude = (request.nodes == Some(1) && rng.percent(20)).then(|| "n0".into());
        job.begin_unix_ms = rng.percent(15).then(|| unix_ms + rng.within(0..3_000));
    }

    /// Perhaps a call about one of the latest jobs. Many are refused.
    pub fn act(&mut self, ledger: &Ledger) -> Option<Call> {
        let rng = &mut self.0;
        rng.per_mille(40).then_some(())?;
        let id = ledger.last_lease_id().saturating_sub(rng.within(0..8)).max(1);
        let target = Target { id, with_array: rng.percent(50) };
        let key = rng.within(0..1 << 32);
        let plain = JobChange::default();
        let change = match rng.index(8) {
            0 => JobChange {
                time: Some(TimeChange::To(Span::millis(rng.pick(&[1_000, 3_000, 20_000])))),
                ..plain
            },
            1 => JobChange { priority: Some((rng.pick(&[0, 1, 2]), None)), ..plain },
            2 => JobChange { gpus: Some(GpuNeed::Whole(rng.pick(&[1, 2]))), ..plain },
            3 => JobChange { begin_unix_ms: Some(Some(ledger.unix_ms() + rng.within(0..2_000))), ..plain },
            4 => {
                let queues: Vec<_> = ledger.rules().queues().collect();
                JobChange { queue: Some(rng.pick(&queues).name.clone()), ..plain }
            }
            _ => {
                let only = rng.percent(30).then_some(RequeueOnly::Failed);
                return Some(Call::Requeue(Box::new(Requeue {
                    target,
                    only,
                    is_held: false,
                    change: plain,
                    key,
                })));
            }
        };
        Some(Call::Update(Box::new(Update { target, change, key })))
    }
}
