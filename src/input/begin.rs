//! When a job may start, as people and Slurm scripts write it.

use jiff::civil::Time;
use jiff::{ToSpan, ZonedDateTime};

use super::{amounts, instant};
use crate::model::Invalid;

const ADVICE: &str = "is not a time; write it like now+2h, 22:00, tomorrow or \"2027-01-11 09:00\"";

/// `22:00`, `9:30:15`, `4pm`, `4:30 PM`, `noon` or `midnight`.
fn time_of_day(text: &str) -> Option<Time> {
    let text = text.replace("noon", "12:00").replace("midnight", "0:00").replace(' ', "");
    let formats = ["%H:%M", "%H:%M:%S", "%I%P", "%I:%M%P", "%I:%M:%S%P"];
    formats.into_iter().find_map(|format| Time::strptime(format, &text).ok())
}

/// In Unix milliseconds. A time of day is the next such after `now`, and a date without an offset is in the zone of `now`.
pub fn parse_begin(field: &str, text: &str, now: &ZonedDateTime) -> Result<u64, Invalid> {
    let (word, bad) = (text.trim().to_lowercase(), || Invalid::value(field, text, ADVICE));
    let unix_ms = |time: Result<ZonedDateTime, jiff::Error>| {
        Ok(time.map_err(|_| bad())?.timestamp().as_millisecond() as u64)
    };
    if let Some(delay) = word.strip_prefix("now+").or(word.strip_prefix('+')) {
        return Ok(unix_ms(Ok(now.clone()))?.saturating_add(amounts::duration(field, delay)?.as_millis()));
    }
    match (word.as_str(), time_of_day(&word)) {
        ("now" | "today", _) => unix_ms(Ok(now.clone())),
        ("tomorrow", _) => unix_ms(now.tomorrow().and_then(|day| day.start_of_day())),
        (_, Some(time)) => {
            let days = i64::from(time <= now.time()).days();
            unix_ms(
                now.date().saturating_add(days).to_datetime(time).to_zoned_datetime(now.time_zone().clone()),
            )
        }
        _ if word.contains('-') => instant(field, text.trim(), now.time_zone()),
        _ => Err(bad()),
    }
}

#[test]
fn a_begin_time_is_a_delay_the_next_time_of_day_or_a_date() {
    let now: ZonedDateTime = "2027-01-11T18:00+01:00[+01:00]".parse().unwrap();
    let hours_ahead = |text| {
        let begin = parse_begin("begin", text, &now).map_err(|invalid| invalid.to_string())?;
        Ok::<_, String>((begin as i64 - now.timestamp().as_millisecond()) as f64 / 3.6e6)
    };
    let cases = [
        ("now", 0.0),
        ("now+2h", 2.0),
        ("NOW+1hour", 1.0),
        ("now+30minutes", 0.5),
        ("now+3600", 1.0),
        ("+1d", 24.0),
        ("22:00", 4.0),
        ("9:30", 15.5),
        ("4 PM", 22.0),
        ("midnight", 6.0),
        ("tomorrow", 6.0),
        ("2027-01-12", 6.0),
        ("2027-01-12T09:00:00", 15.0),
        ("2027-01-12 09:00Z", 16.0),
    ];
    for (text, hours) in cases {
        assert_eq!(hours_ahead(text), Ok(hours), "{text}");
    }
    for text in ["soon", "25:00", "2h", "01/02/27"] {
        assert!(hours_ahead(text).unwrap_err().contains("now+2h"), "{text}");
    }
}
