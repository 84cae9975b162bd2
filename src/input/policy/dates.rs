//! Weekdays, times of day and dates, read and written.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::{AmbiguousOffset, TimeZone};

use crate::model::Invalid;

const DAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

/// `mon`, `Monday`, `fri-mon`, `weekdays`, `weekends` or `all`, as numbers from 1.
pub fn days(text: &str) -> Result<Vec<u32>, Invalid> {
    let lower = text.to_lowercase();
    let (first, last) = match lower.as_str() {
        "all" | "daily" => ("mon", "sun"),
        "weekdays" => ("mon", "fri"),
        "weekends" | "weekend" => ("sat", "sun"),
        days => days.split_once(['-', '\u{2013}']).unwrap_or((days, days)),
    };
    let day = |word: &str| {
        let found = DAYS.iter().position(|day| word.len() >= 3 && day.starts_with(word));
        found.ok_or_else(|| {
            Invalid::value("days", text, "is not a day; write mon, mon-fri, weekdays or weekends")
        })
    };
    let (first, last) = (day(first.trim())?, day(last.trim())?);
    Ok((first..=last + if last < first { 7 } else { 0 }).map(|day| day as u32 % 7 + 1).collect())
}

pub fn day_name(number: u32) -> &'static str {
    &DAYS[(number as usize + 6) % 7][..3]
}

/// `8:00`, `08:00:00` or `24:00`, in minutes from midnight.
pub fn minute(key: &str, text: &str) -> Result<u32, Invalid> {
    let parts: Option<Vec<u32>> = text.split(':').map(|part| part.parse().ok()).collect();
    match parts.as_deref() {
        Some(&([hour @ 0..24, minute @ 0..60] | [hour @ 0..24, minute @ 0..60, 0])) => Ok(hour * 60 + minute),
        Some([24, 0] | [24, 0, 0]) if key == "to" => Ok(24 * 60),
        _ => Err(Invalid::value(key, text, "is not a time of day; write it like \"08:00\" or \"20:30\"")),
    }
}

pub fn clock(minute: u32) -> String {
    format!("{:02}:{:02}", minute / 60, minute % 60)
}

/// A date and time, in `zone` unless it has an offset, as Unix milliseconds.
pub fn instant(key: &str, text: &str, zone: &TimeZone) -> Result<u64, Invalid> {
    let invalid = |problem: &str| Invalid::value(key, text, problem);
    let malformed =
        || invalid("is not a date; write it like \"2027-01-11 09:00\" or \"2027-01-11 09:00+01:00\"");
    let instant = match text.parse::<Timestamp>() {
        Ok(instant) => instant,
        // The parser would drop the name of a zone in brackets.
        Err(_) if text.contains('[') => return Err(malformed()),
        Err(_) => {
            let local = zone.to_ambiguous_timestamp(text.parse::<DateTime>().map_err(|_| malformed())?);
            let unclear = |what: &str, offset| {
                let offset = Timestamp::UNIX_EPOCH.to_zoned_datetime(TimeZone::fixed(offset)).strftime("%:z");
                invalid(&format!("{what} when the clocks change; add an offset such as {offset}"))
            };
            match local.offset() {
                AmbiguousOffset::Gap { before, .. } => return Err(unclear("is skipped", before)),
                AmbiguousOffset::Fold { before, .. } => return Err(unclear("comes twice", before)),
                AmbiguousOffset::Unambiguous { .. } => local.unambiguous().map_err(|_| malformed())?,
            }
        }
    };
    u64::try_from(instant.as_millisecond()).map_err(|_| invalid("is before 1970"))
}

/// With its offset, so that it reads back the same in an hour that comes twice.
pub fn date(unix_ms: u64, zone: &TimeZone) -> String {
    let instant =
        Timestamp::from_millisecond(unix_ms as i64).unwrap_or_default().to_zoned_datetime(zone.clone());
    let form = if instant.second() == 0 && instant.millisecond() == 0 { "%F %R%:z" } else { "%F %T%.f%:z" };
    instant.strftime(form).to_string()
}
