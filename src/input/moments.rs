//! Dates as people write them, for the ends of a range.

use jiff::civil::Date;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

use super::{amounts, instant};
use crate::model::Invalid;

const MONTHS: &str = "january february march april may june july august september october november december";

pub fn day_at(unix_ms: u64, zone: &TimeZone) -> Date {
    zone.to_datetime(Timestamp::from_millisecond(unix_ms as i64).unwrap_or_default()).date()
}

pub fn start_of_day(day: Date, zone: &TimeZone) -> u64 {
    zone.to_timestamp(day.at(0, 0, 0, 0)).map_or(u64::MAX, |start| start.as_millisecond().max(0) as u64)
}

fn month_named(word: &str) -> Option<i8> {
    let position = MONTHS.split(' ').position(|month| word.len() >= 3 && month.starts_with(word));
    position.map(|position| position as i8 + 1)
}

/// The day that `text` names, or the first of the month or week that it names. Also whether it names a month.
fn first_day(text: &str, today: Date) -> Option<(Date, bool)> {
    let lower = text.to_lowercase();
    let words: Vec<_> = lower.split([' ', '-', '/', '.', ',']).filter(|word| !word.is_empty()).collect();
    let monday = today.saturating_sub(i64::from(today.weekday().to_monday_zero_offset()).days());
    let year_in = |word: &str| word.parse::<i16>().ok().filter(|_| word.len() == 4);
    let month_in = |word: &str| month_named(word).or_else(|| word.parse().ok());
    let date = |year: Option<i16>, month: Option<i8>, day: &str| {
        Date::new(year?, month?, day.trim_end_matches(['s', 't', 'n', 'd', 'r', 'h']).parse().ok()?).ok()
    };
    // A date without a year is the last such date that has begun.
    let latest = |month, day| {
        let this_year = date(Some(today.year()), month, day).filter(|date| *date <= today);
        this_year.or_else(|| date(Some(today.year() - 1), month, day))
    };
    let month = match words[..] {
        ["this", "month"] => Some(today.first_of_month()),
        ["last", "month"] => Some(today.first_of_month().saturating_sub(1.month())),
        [month] => latest(month_named(month), "1"),
        [year, month] | [month, year] if year_in(year).is_some() => date(year_in(year), month_in(month), "1"),
        _ => None,
    };
    let day = match words[..] {
        ["today"] => Some(today),
        ["yesterday"] => today.yesterday().ok(),
        ["this", "week"] => Some(monday),
        ["last", "week"] => Some(monday.saturating_sub(1.week())),
        [digits] if digits.len() == 8 => digits.parse().ok(),
        [month, day] | [day, month] if month_named(month).is_some() => latest(month_named(month), day),
        [year, month, day] if year_in(year).is_some() => date(year_in(year), month_in(month), day),
        [month, day, year] | [day, month, year] if month_named(month).is_some() => {
            date(year_in(year), month_named(month), day)
        }
        // With slashes, the day may be first or second. With dots it is first everywhere.
        [day, month, year] if text.contains('.') => date(year_in(year), month_in(month), day),
        _ => None,
    };
    month.map(|month| (month, true)).or(day.map(|day| (day, false)))
}

/// A date, a date and time, or a duration for so long ago, as Unix milliseconds. A date means its start in `zone`.
pub fn moment(key: &str, text: &str, zone: &TimeZone, now_unix_ms: u64) -> Result<u64, Invalid> {
    let text = text.trim();
    if text.eq_ignore_ascii_case("now") {
        return Ok(now_unix_ms);
    }
    if let Some((day, _)) = first_day(text, day_at(now_unix_ms, zone)) {
        return Ok(start_of_day(day, zone));
    }
    if text.contains('-') && text.contains(':') {
        return instant(key, text, zone);
    }
    // A bare number would be a year to some, and seconds to others.
    let ago = Some(text.trim_end_matches("ago").trim()).filter(|ago| ago.ends_with(char::is_alphabetic));
    match ago.and_then(|ago| amounts::duration(key, ago).ok()) {
        Some(ago) => Ok(now_unix_ms.saturating_sub(ago.as_millis())),
        None => Err(Invalid::value(
            key,
            text,
            "is not a date; write it like 2027-01-11, \"2027-01-11 09:00\", \"11 Jan 2027\", yesterday, or 7d for so long ago",
        )),
    }
}

/// The start of a month in `zone`, and the start of the next.
pub fn whole_month(key: &str, text: &str, zone: &TimeZone, now_unix_ms: u64) -> Result<(u64, u64), Invalid> {
    let today = day_at(now_unix_ms, zone);
    match first_day(text, today).or_else(|| first_day(&format!("{text} month"), today)) {
        Some((first, true)) => {
            Ok((start_of_day(first, zone), start_of_day(first.saturating_add(1.month()), zone)))
        }
        _ => Err(Invalid::value(
            key,
            text,
            "is not a month; write it like 2027-01, \"Jan 2027\", last or this",
        )),
    }
}

#[test]
fn dates_are_read_as_people_write_them() {
    let zone = TimeZone::get("Europe/Berlin").unwrap();
    let at = |text: &str| instant("it", text, &zone).unwrap();
    let now = at("2027-01-13 12:00");
    for (texts, expected) in [
        (
            "2026-11-01|2026/11/1|20261101|1.11.2026|1 Nov 2026|November 1st, 2026|2026-11|nov|11/2026",
            "2026-11-01",
        ),
        ("Yesterday|12 jan|2027-01-12T00:00|2027-01-11 23:00Z|36h|1d12h ago", "2027-01-12"),
        ("last month|December|Dec 2026", "2026-12-01"),
        ("last week|Jan 4", "2027-01-04"),
    ] {
        texts
            .split('|')
            .for_each(|text| assert_eq!(moment("it", text, &zone, now), Ok(at(expected)), "{text}"));
    }
    for text in ["", "2026", "01/02/2027", "2027-02-30", "2027-13", "26-11-01", "ma", "2027-03-28 02:30"] {
        assert!(moment("it", text, &zone, now).is_err(), "{text}");
    }
    assert_eq!(whole_month("it", "last", &zone, now), Ok((at("2026-12-01"), at("2027-01-01"))));
    // This month has an hour less.
    let (since, until) = whole_month("it", "2027-03", &zone, now).unwrap();
    assert_eq!(until - since, (31 * 24 - 1) * 3_600_000);
}
