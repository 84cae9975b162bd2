//! What a queue, a user or a class has now, and has had.

use minicbor::{Decode, Encode};

use super::hours::{HourlyUse, part_since};
use crate::model::{CalendarState, GpuTime, Gpus, Name, Period, PeriodStarts, Ppm, Span, Time, UserName};

/// Whom an account is for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub enum AccountOwner {
    /// With all the queues below it.
    #[n(0)]
    Queue(#[n(0)] Name),
    /// A queue, and one user's work directly in it.
    #[n(1)]
    User(#[n(0)] Name, #[n(1)] UserName),
    #[n(2)]
    Class(#[n(0)] Name),
    /// One user's past use of a queue that has since moved in the tree, and the path that led to it then.
    #[n(3)]
    Former(#[n(0)] Vec<Name>, #[n(1)] UserName),
    /// The part of a `User` account that is for attempts which were started as short ones.
    #[n(60)]
    ShortJobs(#[n(0)] Name, #[n(1)] UserName),
}

/// Counted from the live leases.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tally {
    /// Running, or claimed from leases under notice.
    pub staying: Gpus,
    /// Running or under notice.
    pub held: Gpus,
    /// Under notice.
    pub leaving: Gpus,
    /// The part of `staying` whose class cannot be preempted.
    pub pinned: Gpus,
    /// For a class with a reserve: what other work has, and would not give back to it.
    pub withheld: Gpus,
    pub holders: u64,
    /// Those that are paused do not wait.
    pub waiters: u64,
    pub paused: u64,
    /// What the pending jobs ask for.
    pub wanted: Ppm,
}

/// The past, which cannot be counted again and so is stored.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Meter {
    #[n(0)]
    read_at: Time,
    #[n(1)]
    read_unix_ms: u64,
    /// The GPUs held, as a mean in which the past fades. In millionths of a [`Ppm`].
    #[n(2)]
    recent: u64,
    #[n(3)]
    pub total: GpuTime,
    /// In the order of [`Period::ALL`].
    #[n(4)]
    periods: [GpuTime; 3],
    /// What has not come to a GPU-millisecond yet, in [`Ppm`] times microseconds.
    #[n(5)]
    rest: u64,
    /// Absent until the calendar state says when its periods began.
    #[n(6)]
    hours: Option<HourlyUse>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Account {
    pub tally: Tally,
    pub meter: Meter,
}

const FINE: u64 = 1_000_000;
const ONE: u128 = 1 << 62;
/// The natural logarithm of two, times `ONE`.
const LN_2: u128 = 0x2c5c_85fd_f473_de6a;

/// What is left of `value` after `span`, in integers so that every replica gets the same.
fn faded(value: u64, span: Span, half_life: Span) -> u64 {
    let half_life = half_life.0.max(1);
    let exponent = LN_2 * u128::from(span.0 % half_life) / u128::from(half_life);
    // The series of the exponential, whose terms shrink fast since the exponent is below one.
    let (mut term, mut growth, mut n) = (ONE, ONE, 1);
    while term > 0 {
        term = (term * exponent / ONE) / n;
        (growth, n) = (growth + term, n + 1);
    }
    ((u128::from(value) * ONE / growth) >> (span.0 / half_life).min(64)) as u64
}

fn millis_before(unix_ms: u64, span: Span) -> (u64, u64) {
    (unix_ms.saturating_sub(span.as_millis()), unix_ms)
}

impl Meter {
    /// A copy to read the sums from, which leaves out the hours.
    pub fn reading(&self) -> Meter {
        Meter { hours: None, ..*self }
    }

    pub fn keep_hours(&mut self) {
        self.hours.get_or_insert_default();
    }

    /// Brings it up to now, given what was `held` since it was last read. Use is counted in cluster
    /// time. It fades by the wall clock, since cluster time stands still in an idle cluster.
    pub fn advance(&mut self, held: Ppm, now: Time, unix_ms: u64, half_life: Span) {
        let (span, wall) = (now - self.read_at, Span::millis(unix_ms.saturating_sub(self.read_unix_ms)));
        (self.read_at, self.read_unix_ms) = (now, unix_ms);
        let level = held.0.saturating_mul(FINE);
        let fade =
            |value, span: Span| if value == 0 || span.0 == 0 { value } else { faded(value, span, half_life) };
        self.recent = fade(self.recent, wall.max(span)).saturating_add(level - fade(level, span));

        let used = u128::from(held.0) * u128::from(span.0) + u128::from(self.rest);
        let per_ms = u128::from(Ppm::WHOLE.0 * Span::millis(1).0);
        self.rest = (used % per_ms) as u64;
        let used = GpuTime(u64::try_from(used / per_ms).unwrap_or(u64::MAX));
        for sum in self.periods.iter_mut().chain([&mut self.total]) {
            sum.0 = sum.0.saturating_add(used.0);
        }
        if let Some(hours) = &mut self.hours {
            hours.book(used, millis_before(unix_ms, span), u64::saturating_add);
        }
    }

    /// Makes up for `held` having been `counted` for one span, when it was `used` for another. The
    /// difference is taken to lie just before the last reading.
    pub fn correct(
        &mut self,
        held: Ppm,
        (counted, used): (Span, Span),
        starts: &PeriodStarts,
        half_life: Span,
    ) {
        let change = if used > counted { u64::saturating_add } else { u64::saturating_sub };
        let span = Span(used.0.abs_diff(counted.0));
        let (amount, when) = (GpuTime::of(held, span), millis_before(self.read_unix_ms, span));
        let level = held.0.saturating_mul(FINE);
        self.recent = change(self.recent, level - faded(level, span, half_life));
        self.total.0 = change(self.total.0, amount.0);
        for (sum, start) in self.periods.iter_mut().zip(starts.unix_ms) {
            sum.0 = change(sum.0, part_since(amount, when, start).0);
        }
        self.hours.iter_mut().for_each(|hours| hours.book(amount, when, change));
    }

    /// Starts the periods that differ between two calendar states. In another time zone they began at other
    /// times, and are counted afresh.
    pub fn turn(&mut self, from: &CalendarState, to: &CalendarState) {
        let starts = from.starts.as_ref().zip(to.starts.as_ref());
        let new_zone = starts.filter(|(old, new)| old.time_zone != new.time_zone).zip(self.hours.as_ref());
        for (at, period) in Period::ALL.into_iter().enumerate() {
            match new_zone {
                Some(((old, new), _)) if old.unix_ms[at] == new.unix_ms[at] => {}
                Some(((_, new), hours)) => self.periods[at] = hours.since(new.unix_ms[at], self.read_unix_ms),
                None if from.number(period) != to.number(period) => self.periods[at] = GpuTime(0),
                None => {}
            }
        }
        match (&mut self.hours, &to.starts) {
            (Some(hours), _) => hours.forget_old(self.read_unix_ms),
            (None, Some(starts)) => self.hours = Some(self.estimate_hours(starts)),
            (None, None) => {}
        }
    }

    /// Of use from before hours were kept, only the sums of its periods are known.
    fn estimate_hours(&self, starts: &PeriodStarts) -> HourlyUse {
        let mut shortest_first: Vec<_> = starts.unix_ms.into_iter().zip(self.periods).collect();
        shortest_first.sort_by_key(|&(start, _)| std::cmp::Reverse(start));
        let (mut hours, mut until, mut booked) = (HourlyUse::default(), self.read_unix_ms, 0);
        for (start, sum) in shortest_first {
            hours.book(GpuTime(sum.0.saturating_sub(booked)), (start.min(until), until), u64::saturating_add);
            (until, booked) = (start.min(until), booked.max(sum.0));
        }
        hours
    }

    /// Takes the GPU time out, and leaves the mean by which fair share goes.
    pub fn take_gpu_time(&mut self) -> Meter {
        let (total, periods) = (std::mem::take(&mut self.total), std::mem::take(&mut self.periods));
        Meter { total, periods, hours: self.hours.as_mut().map(std::mem::take), recent: 0, rest: 0, ..*self }
    }

    pub fn add_gpu_time(&mut self, other: &Meter) {
        for (sum, more) in self.periods.iter_mut().zip(other.periods).chain([(&mut self.total, other.total)])
        {
            sum.0 = sum.0.saturating_add(more.0);
        }
        other.hours.iter().for_each(|hours| self.hours.get_or_insert_default().add_all(hours));
    }

    pub fn this(&self, period: Period) -> GpuTime {
        self.periods[period as usize]
    }

    /// The mean of the GPUs held, in which a moment counts half as much after each half-life.
    pub fn recent(&self) -> Ppm {
        Ppm(self.recent / FINE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn use_fades_by_half_in_a_half_life_however_often_it_is_read() {
        let hour = Span::secs(3_600);
        for steps in [1, 7, 36_000] {
            let mut meter = Meter::default();
            for step in 1..=2 * steps {
                let (held, now) = (Ppm::of_gpus(if step <= steps { 8 } else { 0 }), hour.0 * step / steps);
                meter.advance(held, Time(now), now / 1_000, hour);
            }
            assert!(meter.recent().0.abs_diff(2_000_000) < 10, "{meter:?}");
            assert_eq!(meter.total, GpuTime(8 * GpuTime::HOUR.0));
        }
    }
}
