//! What a queue, a user or a class has now, and has had.

use minicbor::{Decode, Encode};

use super::{GpuTime, Gpus, Name, Period, Ppm, Season, Span, Time};

/// Whom an account is for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub enum Party {
    /// With all the queues below it.
    #[n(0)]
    Queue(#[n(0)] Name),
    /// A queue, and one user's work directly in it.
    #[n(1)]
    User(#[n(0)] Name, #[n(1)] Name),
    #[n(2)]
    Class(#[n(0)] Name),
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
    pub waiters: u64,
    /// What the waiters ask for.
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

impl Meter {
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
        for sum in self.periods.iter_mut().chain([&mut self.total]) {
            sum.0 = sum.0.saturating_add(u64::try_from(used / per_ms).unwrap_or(u64::MAX));
        }
    }

    /// Starts the periods that differ between two seasons.
    pub fn turn(&mut self, from: &Season, to: &Season) {
        for (sum, period) in self.periods.iter_mut().zip(Period::ALL) {
            if from.number(period) != to.number(period) {
                *sum = GpuTime(0);
            }
        }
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
