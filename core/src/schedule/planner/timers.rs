//! What time alone brings about: calendar states, reservations, the deadlines of drains, begin times, the expiry of ended jobs' programs and the end of a minimum run.

use super::pass::Stage;
use crate::model::{Cause, Command, Lease, Span, Time, Unit};
use crate::schedule::Planner;
use crate::schedule::quota::reserved;

/// The wall times at which the calendar must be read again. Zero means now.
#[derive(Default)]
pub struct Dates {
    /// When it was last read, to notice a clock that is set back.
    read: u64,
    calendar_state: u64,
    notice: u64,
}

impl Planner {
    /// At the start of each batch.
    pub(crate) fn follow_time(&mut self) {
        let unix_ms = self.ledger.unix_ms();
        if unix_ms >= self.dates.calendar_state || unix_ms < self.dates.read {
            let (calendar_state, until) =
                self.calendar.calendar_state(&self.ledger.policy().sharing, unix_ms);
            let calendar_state = calendar_state.in_format(self.ledger.format());
            if self.ledger.calendar_state() != Some(&calendar_state) {
                self.decide(Command::SetCalendar(calendar_state));
            }
            // Dates pass for reservations of nodes too, whose end no calendar state may show.
            self.pass.again |= self.dates.calendar_state > 0;
            self.dates = Dates { read: unix_ms, calendar_state: until, notice: 0 };
        }
        if unix_ms >= self.dates.notice {
            self.dates.notice = u64::MAX;
            for (span, lease, reservation) in reserved::notices(&self.ledger) {
                if span.0 > 0 || !self.has_budget() {
                    self.dates.notice = unix_ms.saturating_add(span.as_millis());
                    break;
                }
                self.decide(Command::EvictForReservation { lease, reservation });
            }
        }
        self.follow_drains();
        self.follow_job_dates();
        self.end_disabled_work();
        if self.alarm.get() <= self.ledger.now() {
            self.alarm.set(Time::NEVER);
            self.pass.again = true;
        }
        if self.pass.stage == Stage::Done && std::mem::take(&mut self.pass.again) {
            self.pass.stage = Stage::Due;
        }
    }

    /// The next command that a job's date on the wall clock brings, and that date.
    pub fn next_job_date(&self) -> Option<(u64, Command)> {
        let begin = self.ledger.next_begin().map(|(unix_ms, id)| (unix_ms, Command::Begin(id)));
        let drop =
            self.ledger.next_program_to_drop().map(|(unix_ms, id)| (unix_ms, Command::DropProgram(id)));
        begin
            .into_iter()
            .chain(drop)
            .min_by_key(|(unix_ms, _)| *unix_ms)
            .filter(|_| self.ledger.halt().is_none())
    }

    fn follow_job_dates(&mut self) {
        while self.has_budget()
            && let Some((_, command)) =
                self.next_job_date().filter(|(date, _)| *date <= self.ledger.unix_ms())
            && self.decide(command)
        {}
    }

    /// Gives notice to those who would otherwise still be on a node at the deadline of its drain.
    pub fn follow_drains(&mut self) {
        let now = self.ledger.now();
        while self.has_budget() && self.drains.first().is_some_and(|(due, _)| *due <= now) {
            let Some((_, name)) = self.drains.pop_first() else { break };
            let (ledger, unit) = (self.ledger.clone(), Unit::Node(name.clone()));
            let drain = ledger.marks(&unit).and_then(|marks| marks.withdrawal.as_ref());
            let Some((drain, deadline)) = drain.and_then(|it| Some((it, it.deadline?))) else { continue };
            for lease in ledger.holders_of(&unit).filter(|lease| lease.is_running()) {
                let due = Time(deadline.0.saturating_sub(lease.grace.0));
                if due > now {
                    self.drains.insert((due, name.clone()));
                } else {
                    let cause = Cause::Maintenance(format!("node {name} is drained {drain}").as_str().into());
                    self.decide(Command::Evict { lease: lease.id, cause });
                }
            }
        }
    }

    /// A lease that has just been granted may have to leave before a reservation.
    pub(crate) fn watch_reservations(&mut self, lease: &Lease) {
        if let Some((span, _)) = reserved::notice_in(&self.ledger, lease) {
            self.dates.notice = self.dates.notice.min(self.ledger.unix_ms().saturating_add(span.as_millis()));
        }
    }

    /// How long until the scheduler has something to do though nothing else happens. The deadlines
    /// of leases and nodes are the ledger's. A leader has a batch much sooner whenever a lease is live.
    pub fn next_alarm(&self) -> Option<Span> {
        let by_date = Span::millis(
            self.dates.calendar_state.min(self.dates.notice).saturating_sub(self.ledger.unix_ms()),
        );
        let alarm = self.drains.first().map_or(Time::NEVER, |(due, _)| *due).min(self.alarm.get());
        (self.ledger.live_count() > 0).then(|| by_date.min(alarm - self.ledger.now()))
    }
}
