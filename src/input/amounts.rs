//! Sizes, durations and counts, read exactly: no float rounds them and no overflow wraps them.

use nix::sys::signal::Signal;

use crate::model::{Invalid, Mib, MilliCpus, Span, limits};
use crate::wire::within;

/// `number` times `scale`, rounded up.
fn scaled(number: &str, scale: u128) -> Result<u128, &'static str> {
    if number.starts_with('-') {
        return Err("is negative");
    }
    let (whole, part) = number.split_once('.').unwrap_or((number, ""));
    let digits = [whole, part].concat();
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err("is not a number");
    }
    let product = digits.parse::<u128>().ok().and_then(|digits| digits.checked_mul(scale));
    let divisor = u32::try_from(part.len()).ok().and_then(|places| 10u128.checked_pow(places));
    product.zip(divisor).map(|(product, divisor)| product.div_ceil(divisor)).ok_or("is too large")
}

/// `8E+00` as `8`, and `5,00E-01` as `0.5`: a spreadsheet's scientific notation, digit for digit.
pub(super) fn without_exponent(text: &str) -> Option<String> {
    let (mantissa, exponent) = text.trim().split_once(['e', 'E'])?;
    let exponent = exponent.parse::<i8>().ok()?;
    let (whole, part) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
    let is_digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    (!whole.is_empty() && is_digits(whole) && is_digits(part)).then_some(())?;
    let zeros = "0".repeat(exponent.unsigned_abs().into());
    let digits = [&zeros, whole, part, &zeros].concat();
    let (whole, part) = digits.split_at((zeros.len() + whole.len()).saturating_add_signed(exponent.into()));
    let plain = format!("{:0>1}.{}", whole.trim_start_matches('0'), part.trim_end_matches('0'));
    Some(plain.trim_end_matches('.').into())
}

fn narrow(value: u128) -> Result<u64, &'static str> {
    u64::try_from(value).map_err(|_| "is too large")
}

/// Splits before the first letter.
fn split_unit(text: &str) -> (&str, &str) {
    let (number, rest) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    (number.trim(), rest)
}

/// `4GiB`, `4G`, `4gb`, `4096M`, `4 GiB`. As in Slurm, every unit is a power of two.
pub fn size(field: &str, text: &str) -> Result<Mib, Invalid> {
    let read = || {
        let (number, unit) = split_unit(text);
        scaled(number, 1)?;
        let shift = match unit.trim().to_lowercase().as_str() {
            "" if scaled(number, 1) == Ok(0) => 0,
            "" => return Err("needs a unit"),
            "b" => 0,
            "k" | "kb" | "ki" | "kib" => 10,
            "m" | "mb" | "mi" | "mib" => 20,
            "g" | "gb" | "gi" | "gib" => 30,
            "t" | "tb" | "ti" | "tib" => 40,
            _ => return Err("has an unknown unit"),
        };
        narrow(scaled(number, 1 << shift)?.div_ceil(1 << 20))
    };
    read().map(Mib).map_err(|problem| {
        Invalid::value(field, text, format!("{problem}; write a size like 512MiB or 4GiB"))
    })
}

/// `500ms`, `30s`, `5m`, `1h30m`, `2d`. A bare number is seconds.
pub fn duration(field: &str, text: &str) -> Result<Span, Invalid> {
    let read = || {
        let (mut rest, mut total) = (text.trim(), 0u128);
        loop {
            let (number, after) = split_unit(rest);
            let (unit, after) =
                after.split_at(after.find(|c: char| !c.is_alphabetic()).unwrap_or(after.len()));
            scaled(number, 1)?;
            let micros = match unit.to_lowercase().as_str() {
                "" if rest != text.trim() => return Err("ends without a unit"),
                "ms" => 1_000,
                "" | "s" | "sec" | "secs" | "second" | "seconds" => 1_000_000,
                "m" | "min" | "mins" | "minute" | "minutes" => 60_000_000,
                "h" | "hr" | "hour" | "hours" => 3_600_000_000,
                "week" | "weeks" => 7 * 86_400_000_000,
                "d" | "day" | "days" => 86_400_000_000,
                _ => return Err("has an unknown unit"),
            };
            total = total.saturating_add(scaled(number, micros)?);
            rest = after.trim_start();
            if rest.is_empty() {
                return narrow(total);
            }
        }
    };
    read().map(Span).map_err(|problem| {
        Invalid::value(field, text, format!("{problem}; write a duration like 30s, 5m or 1h30m"))
    })
}

/// A [`duration`], or one of Slurm's forms: `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` and `D-H:M:S`.
pub fn time_limit(field: &str, text: &str) -> Result<Span, Invalid> {
    if text.contains(char::is_alphabetic) || text.starts_with('-') {
        return duration(field, text);
    }
    let parts: Vec<_> = text.trim().split(['-', ':']).collect();
    let has_days = text.split(':').next().is_some_and(|first| first.contains('-'));
    let units: &[&str] = match (text.matches('-').count(), has_days, parts.len()) {
        (1, true, 2..=4) => &["d", "h", "m", "s"],
        (0, _, 3) => &["h", "m", "s"],
        (0, _, 1 | 2) => &["m", "s"],
        _ => &[],
    };
    let spelled: String = parts.iter().zip(units).map(|(number, unit)| format!("{number}{unit}")).collect();
    duration(field, &spelled).map_err(|_| {
        Invalid::value(field, text, "is not a time; write it like 2h, 90 (minutes) or 1-12:00:00")
    })
}

/// `4` or `0.5`.
pub fn cpus(field: &str, text: &str) -> Result<MilliCpus, Invalid> {
    let milli = scaled(text.trim(), 1_000).and_then(narrow);
    milli
        .map(MilliCpus)
        .map_err(|problem| Invalid::value(field, text, format!("{problem}; write it like 4 or 0.5")))
}

/// A whole number, also as spreadsheets write one: `8.0`, `262,144`, `262 144`, `8E+00`.
pub fn whole(field: &str, text: &str) -> Result<u64, Invalid> {
    let read = || {
        if let Some(plain) = without_exponent(text) {
            return if plain.contains('.') {
                Err("is not a whole number")
            } else {
                narrow(scaled(&plain, 1)?)
            };
        }
        let is_grouped = |mark: char, number: &str| {
            let mut groups = number.split(mark);
            groups.next().is_some_and(|first| (1..=3).contains(&first.len()) && !first.starts_with('0'))
                && groups.all(|group| group.len() == 3)
        };
        let number = text.trim().trim_start_matches('+');
        let number = match number.rsplit_once(['.', ',']) {
            Some((before, "000"))
                if number.ends_with(".000") && is_grouped('.', before) && before.len() <= 3 =>
            {
                return Err("could be units or thousands; write it without the dot");
            }
            Some((before, zeros)) if zeros.len() != 3 && zeros.bytes().all(|byte| byte == b'0') => before,
            _ => number,
        };
        let marks = [',', ' ', '\'', '\u{a0}', '\u{202f}', '\u{2019}'];
        // One dot may be a decimal point, and two cannot.
        let mut marks = marks.into_iter().chain((number.matches('.').count() > 1).then_some('.'));
        let mark = marks.find(|&mark| number.contains(mark) && is_grouped(mark, number));
        let digits = mark.map_or(number.to_string(), |mark| number.replace(mark, ""));
        let value = scaled(&digits, 1)?;
        if digits.contains('.') { Err("is not a whole number") } else { narrow(value) }
    };
    read().map_err(|problem| Invalid::value(field, text, problem))
}

/// Reads a [`whole`] number from `least` to `most`.
pub fn whole_within(least: u32, most: u32) -> impl Fn(&str, &str) -> Result<u32, Invalid> {
    move |field, text| Ok(within(field, whole(field, text)?, least.into(), most.into())? as u32)
}

/// A whole number, which may be below 0.
pub fn priority(field: &str, text: &str) -> Result<i32, Invalid> {
    let (sign, size) = text.trim().strip_prefix('-').map_or((1, text), |size| (-1, size));
    let most = i64::from(limits::PRIORITY);
    let size = whole(field, size).map_err(|_| Invalid::value(field, text, "is not a whole number"))?;
    Ok(within(field, sign * i64::try_from(size).unwrap_or(i64::MAX), -most, most)? as i32)
}

/// `TERM`, `sigusr1` or `15`.
pub fn signal(field: &str, text: &str) -> Result<Signal, Invalid> {
    let name = text.to_uppercase();
    let signal = match text.parse::<i32>() {
        Ok(number) => Signal::try_from(number),
        Err(_) => format!("SIG{}", name.trim_start_matches("SIG")).parse(),
    };
    signal.map_err(|_| Invalid::value(field, text, "is not a signal; write it like TERM or USR1"))
}
