//! The notifications that wait to be sent.
//!
//! Every replica derives them as jobs change, and each stays until a leader logs that it has been sent. So a
//! change of leader loses none, though it may send one twice.

use std::sync::Arc;

use imbl::OrdMap;
use minicbor::{Decode, Encode};

use super::Ledger;
use crate::model::{
    ArrayReport, Cause, FailedMember, Job, Lease, LeaseId, News, Notification, NotifyOn, Outcome, Shared,
    Span, Text, UserName, limits,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Outbox {
    last_number: u64,
    waiting: OrdMap<(UserName, u64), Arc<Notification>>,
    /// Of the live arrays whose owners want to be told.
    arrays: OrdMap<LeaseId, ArrayReport>,
}

/// For snapshots.
#[derive(Debug, Encode, Decode)]
pub(super) struct StoredOutbox {
    #[n(0)]
    last_number: u64,
    #[n(1)]
    waiting: Vec<((UserName, u64), Shared<Notification>)>,
    #[n(2)]
    arrays: Vec<(LeaseId, ArrayReport)>,
}

impl Outbox {
    pub fn stored(&self) -> Option<StoredOutbox> {
        (*self != Outbox::default()).then(|| StoredOutbox {
            last_number: self.last_number,
            waiting: self
                .waiting
                .iter()
                .map(|(key, waiting)| (key.clone(), Shared(waiting.clone())))
                .collect(),
            arrays: self.arrays.clone().into_iter().collect(),
        })
    }

    pub fn restore(stored: StoredOutbox) -> Outbox {
        Outbox {
            last_number: stored.last_number,
            waiting: stored.waiting.into_iter().map(|(key, Shared(waiting))| (key, waiting)).collect(),
            arrays: stored.arrays.into_iter().collect(),
        }
    }

    fn add(&mut self, user: &UserName, notification: Notification) {
        let mut own = self.waiting.range((user.clone(), 0)..=(user.clone(), u64::MAX));
        match own.nth(limits::WAITING_NOTIFICATIONS - 1).map(|(key, _)| key.clone()) {
            Some(last) => {
                let last = Arc::make_mut(self.waiting.get_mut(&last).expect("just found"));
                last.dropped_after = last.dropped_after.saturating_add(1);
            }
            None => {
                self.last_number = self.last_number.wrapping_add(1);
                self.waiting.insert((user.clone(), self.last_number), Arc::new(notification));
            }
        }
    }

    pub fn remove(&mut self, user: &UserName, numbers: &[u64]) {
        numbers.iter().for_each(|&number| drop(self.waiting.remove(&(user.clone(), number))));
    }
}

/// Whether it has ended without success, and not by its owner's wish.
fn has_failed(lease: &Lease, job: &Job) -> bool {
    let is_own_wish = matches!(
        &job.pending_termination,
        Some(Cause::CancelledBy(user) | Cause::KilledBy(user)) if *user == lease.user
    );
    lease.outcome().is_some_and(|outcome| !outcome.is_ok()) && !is_own_wish
}

fn exit_code(lease: &Lease, job: &Job) -> Option<u8> {
    lease.last_grant().and(job.past.last())?.ending.code
}

fn was_preempted(before: &Lease, after: &Lease, job: &Job) -> bool {
    let is_preemption = |cause: &Cause| {
        cause.outcome() == Outcome::Preempted && !matches!(cause, Cause::PausedBy(_) | Cause::RequeuedBy(_))
    };
    before.held().is_some()
        && after.held().is_none()
        && after.outcome().is_none_or(|outcome| outcome == Outcome::Preempted)
        && job.past.last().and_then(|attempt| attempt.cause.as_ref()).is_some_and(is_preemption)
}

/// Counts a member that has ended in, or with a `sign` of -1 out again.
fn count_member(report: &mut ArrayReport, lease: &Lease, index: u32, sign: i32) {
    let (Some(outcome), Some(job)) = (lease.outcome(), &lease.job) else { return };
    let count = match has_failed(lease, job) {
        true => &mut report.failed,
        false if outcome.is_ok() => &mut report.succeeded,
        false => &mut report.cancelled,
    };
    *count = count.saturating_add_signed(sign);
    report.failures.retain(|failure| failure.index != index);
    if has_failed(lease, job) && sign > 0 {
        let place = report.failures.partition_point(|failure| failure.index < index);
        report.failures.insert(place, FailedMember { index, outcome, exit_code: exit_code(lease, job) });
        report.failures.truncate(limits::NAMED_FAILURES);
    }
}

impl Ledger {
    /// By user, and then oldest first. Each has a number that no other has.
    pub fn notifications(&self) -> impl Iterator<Item = (&UserName, u64, &Arc<Notification>)> {
        self.outbox.waiting.iter().map(|((user, number), notification)| (user, *number, notification))
    }

    /// After `requeued` has come back to life with others of its array, the array's report counts those that are still over.
    pub(super) fn recount_array_report(&mut self, requeued: &Lease) {
        let wants_news = requeued.job.as_ref().filter(|job| job.spec.notify.is_some());
        let Some((array, _)) = wants_news.and_then(|job| job.array) else { return };
        let was_preempted = self.outbox.arrays.get(&array.first).is_some_and(|report| report.was_preempted);
        let mut report = ArrayReport { has_started: true, was_preempted, ..ArrayReport::default() };
        for (_, member) in self.ended.range(array.ids()) {
            let index = member.job.as_ref().and_then(|job| job.array).map_or(0, |(_, index)| index);
            count_member(&mut report, member, index, 1);
        }
        self.outbox.arrays.insert(array.first, report);
    }

    /// Whoever wants any news of a job is told that it has gone quiet, or has hung and starts again.
    fn trouble_of(&self, before: &Lease, after: &Lease) -> Option<News> {
        let quiet_since = |lease: &Lease| lease.job.as_ref()?.observed()?.quiet_since_unix_ms;
        let has_hung = before.notice().is_some_and(|notice| matches!(notice.cause, Cause::Hung(_)));
        match (quiet_since(before), quiet_since(after)) {
            (None, Some(since)) => {
                Some(News::Quiet(Span::secs(self.unix_ms().saturating_sub(since) / 1_000)))
            }
            _ => (has_hung && after.is_queued()).then_some(News::Hung),
        }
    }

    /// Adds the news that a job's owner has asked for, after a change that is in the tables already.
    pub(super) fn notify_owner(&mut self, before: &Lease, after: &Lease) {
        let Some(job) = after.job.as_deref() else { return };
        let Some(notify) = &job.spec.notify else { return };
        let mut has_started = before.held().is_none() && after.held().is_some();
        let mut is_preempted = was_preempted(before, after, job);
        let outcome = after.outcome().filter(|_| before.outcome().is_none());
        let end = match job.array {
            None => {
                has_started &= job.past.is_empty();
                let ended =
                    |outcome| News::Ended { outcome, exit_code: exit_code(after, job), ran: after.ran };
                outcome.map(|outcome| (ended(outcome), has_failed(after, job)))
            }
            Some((array, index)) => {
                let mut report = self.outbox.arrays.remove(&array.first).unwrap_or_default();
                has_started &= !report.has_started;
                is_preempted &= !report.was_preempted;
                report.has_started |= has_started;
                report.was_preempted |= is_preempted;
                count_member(&mut report, before, index, -1);
                count_member(&mut report, after, index, 1);
                if self.live_among(array).next().is_some() {
                    self.outbox.arrays.insert(array.first, report);
                    None
                } else {
                    let has_failures = report.failed > 0;
                    outcome.map(|_| (News::ArrayEnded(report), has_failures))
                }
            }
        };
        let wants = |event| notify.on.contains(&event);
        let news = match end {
            Some((news, is_failure))
                if wants(NotifyOn::End)
                    || (is_failure && wants(NotifyOn::Fail))
                    || (is_preempted && wants(NotifyOn::Preempt)) =>
            {
                news
            }
            _ if is_preempted && wants(NotifyOn::Preempt) => News::Preempted,
            _ if has_started && wants(NotifyOn::Start) => News::Started,
            _ if let Some(news) = self.trouble_of(before, after) => news,
            _ => return,
        };
        let reason = match (&news, &job.pending_termination) {
            (News::Started | News::ArrayEnded(_) | News::Quiet(_), _) => None,
            (_, Some(cause)) => Some(cause.to_string()),
            (_, None) => job.past.last().map(ToString::to_string),
        };
        let is_of_one_job = matches!(news, News::Quiet(_) | News::Hung);
        let array = job.array.map(|(array, _)| array).filter(|_| !is_of_one_job);
        for recipient in &notify.to {
            let notification = Notification {
                to: recipient.clone(),
                unix_ms: self.unix_ms(),
                id: array.map_or(after.id, |array| array.first),
                array_size: array.map(|array| array.count),
                name: after.request.name.clone(),
                news: news.clone(),
                reason: reason.as_deref().map(Text::clip),
                dropped_after: 0,
            };
            self.outbox.add(&after.user, notification);
        }
    }
}
