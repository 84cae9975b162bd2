//! Durations and moments, in Slurm's forms.

use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};

use crate::slurm::Failure;
use crate::slurm::query::quoted;

const STANDARD: &str = "%Y-%m-%dT%H:%M:%S";
const DAY: i64 = 86_400;

/// In Unix seconds, as all moments here are.
pub fn now() -> u64 {
    Timestamp::now().as_second().max(0) as u64
}

/// `5:00`, `1:05:00` or `2-01:05:00`.
pub fn short(seconds: u64) -> String {
    match seconds {
        ..3_600 => format!("{}:{:02}", seconds / 60, seconds % 60),
        3_600..86_400 => format!("{}:{:02}:{:02}", seconds / 3_600, seconds / 60 % 60, seconds % 60),
        _ => long(seconds),
    }
}

/// `00:05:00` or `2-01:05:00`.
pub fn long(seconds: u64) -> String {
    let clock = format!("{:02}:{:02}:{:02}", seconds / 3_600 % 24, seconds / 60 % 60, seconds % 60);
    if seconds < 86_400 { clock } else { format!("{}-{clock}", seconds / 86_400) }
}

/// CPU time, which has milliseconds below an hour.
pub fn precise(seconds: f64) -> String {
    match (seconds * 1e3) as u64 {
        ms @ 1..3_600_000 => format!("{:02}:{:02}.{:03}", ms / 60_000, ms / 1_000 % 60, ms % 1_000),
        ms => long(ms / 1_000),
    }
}

fn local(moment: u64) -> ZonedDateTime {
    let time = i64::try_from(moment).ok().and_then(|moment| Timestamp::from_second(moment).ok());
    time.unwrap_or_default().to_zoned_datetime(TimeZone::system())
}

pub fn midnight() -> u64 {
    crate::input::moments::start_of_day(local(now()).date(), &TimeZone::system()) / 1_000
}

/// As `SLURM_TIME_FORMAT` says: `standard`, `relative`, or a format of `strftime`.
pub fn moment(moment: u64) -> String {
    let (time, chosen) = (local(moment), std::env::var("SLURM_TIME_FORMAT").unwrap_or_default());
    let format = match chosen.as_str() {
        "relative" => match (moment as i64).saturating_sub(midnight() as i64).div_euclid(DAY) {
            -1 => "Ystday %H:%M",
            0 => "%H:%M:%S",
            1 => "Tomorr %H:%M",
            2..=6 => "%a %H:%M",
            -365..=365 => "%-d %b %H:%M",
            _ => "%-d %b %Y",
        },
        custom if custom.contains('%') => custom,
        _ => STANDARD,
    };
    jiff::fmt::strtime::format(format, &time).unwrap_or_else(|_| time.strftime(STANDARD).to_string())
}

pub fn moment_or(time: Option<u64>, otherwise: &str) -> String {
    time.map_or(otherwise.into(), moment)
}

/// The line above a long listing.
pub fn heading() -> String {
    local(now()).strftime("%a %b %d %H:%M:%S %Y").to_string()
}

/// A start or an end of `sacct`. A time of day without a date is today's, and a date without a year this year's.
pub fn parse(text: &str) -> Result<u64, Failure> {
    read(&text.trim().to_lowercase()).ok_or_else(|| {
        Failure::bare(format!("Invalid time specification (pos=0): {}", quoted(text)))
            .and_bare("write it like now-2days, 09:00, 2027-01-11 or 2027-01-11T09:00")
    })
}

fn read(text: &str) -> Option<u64> {
    if let Some(offset) = text.strip_prefix("now") {
        let (count, unit) =
            offset.split_at(offset.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(offset.len()));
        let units = [("seconds", 1), ("minutes", 60), ("hours", 3_600), ("days", DAY), ("weeks", 7 * DAY)];
        let (_, size) = units.into_iter().find(|(name, _)| name.starts_with(unit))?;
        let count: i64 = if offset.is_empty() { 0 } else { count.trim().parse().ok()? };
        return Some(now().saturating_add_signed(count.checked_mul(size)?));
    }
    let today = local(now()).date();
    let (day, clock) = match text {
        "today" | "midnight" => (today, ""),
        "tomorrow" => (today.tomorrow().ok()?, ""),
        "noon" => (today, "12:00"),
        "fika" => (today, "15:00"),
        "teatime" => (today, "16:00"),
        _ => match text.split_once(':') {
            None => (date(text, today.year())?, ""),
            Some((start, _)) => match start.rfind(['t', '-', ' ']) {
                Some(at) => (date(&text[..at], today.year())?, &text[at + 1..]),
                None => (today, text),
            },
        },
    };
    let time = day.to_datetime(time_of_day(clock)?).to_zoned_datetime(TimeZone::system()).ok()?;
    Some(time.timestamp().as_second().max(0) as u64)
}

/// `YYYY-MM-DD`, `MM/DD[/YY]`, `MM.DD[.YY]` or `MMDD[YY]`.
fn date(text: &str, this_year: i16) -> Option<jiff::civil::Date> {
    let parts: Vec<_> = match text.len() {
        4 | 6 if text.bytes().all(|byte| byte.is_ascii_digit()) => {
            (0..text.len()).step_by(2).map(|at| &text[at..at + 2]).collect()
        }
        _ => text.split(['-', '/', '.']).collect(),
    };
    let (year, month, day) = match parts[..] {
        [year, month, day] if year.len() == 4 => (year.parse().ok()?, month, day),
        [month, day, year] => {
            (2_000 + i16::from(year.parse::<u8>().ok().filter(|year| *year < 100)?), month, day)
        }
        [month, day] => (this_year, month, day),
        _ => return None,
    };
    jiff::civil::Date::new(year, month.parse().ok()?, day.parse().ok()?).ok()
}

/// `HH:MM[:SS] [am|pm]`, or nothing for midnight.
fn time_of_day(text: &str) -> Option<jiff::civil::Time> {
    let digits = text.trim_end_matches(['a', 'p', 'm', ' ']);
    let parts =
        digits.split_terminator(':').map(|part| part.parse::<i8>().ok()).collect::<Option<Vec<_>>>()?;
    let part = |at: usize| parts.get(at).copied().unwrap_or(0);
    let hour = match text[digits.len()..].trim() {
        "" => part(0),
        "am" => part(0) % 12,
        "pm" => part(0) % 12 + 12,
        _ => return None,
    };
    jiff::civil::Time::new(hour, part(1), part(2), 0).ok().filter(|_| parts.len() <= 3)
}
