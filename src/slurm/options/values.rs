//! The kinds of value that options take, read as Slurm reads them.

use nix::sys::signal::Signal;

use crate::input::{amounts, parse_begin};
use crate::model::Span;

/// Slurm's default for how long before the time limit `--signal` comes.
const USUAL_LEAD_SECONDS: u16 = 60;
const MAIL_TYPES: &str = "none begin end fail requeue all invalid_depend stage_out time_limit time_limit_90 \
    time_limit_80 time_limit_50 array_tasks";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Switch,
    Text,
    /// Only as `--name=VALUE` or `-XVALUE`.
    OptionalText,
    Word(&'static [&'static str]),
    OptionalWord(&'static [&'static str]),
    /// From 1.
    Count,
    /// From 0.
    Number,
    NodeCount,
    Memory,
    Time,
    Moment,
    Warning,
    Distribution,
    MailTypes,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Argument {
    None,
    Optional,
    Required,
}

/// What `--signal` asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Warning {
    pub signal: Signal,
    /// How long before the time limit.
    pub lead: Span,
    /// It is for the batch script's own process, and not for the tasks of its steps.
    pub is_for_shell: bool,
}

pub fn number(text: &str) -> Option<u32> {
    text.trim_start().parse::<i32>().ok()?.try_into().ok()
}

/// The least and the most of `2` or `2-4`.
pub fn node_count(text: &str) -> Option<(u32, u32)> {
    let count = |text: &str| match text.strip_suffix(['k', 'K']) {
        Some(thousands) => number(thousands)?.checked_mul(1_024),
        None => number(text),
    };
    let (least, most) = text.split_once('-').unwrap_or((text, text));
    Some((count(least)?.max(1), count(most)?.max(1)))
}

/// A bare number is MiB.
pub fn memory_mib(text: &str) -> Option<u64> {
    let unit = if text.ends_with(|c: char| c.is_ascii_digit()) { "M" } else { "" };
    amounts::size("", &format!("{text}{unit}")).ok().map(|size| size.0)
}

/// The inner `None` is no limit. Slurm counts in whole minutes, and rounds up.
pub fn time_limit(text: &str) -> Option<Option<Span>> {
    if ["infinite", "unlimited", "-1"].contains(&text.to_lowercase().as_str()) {
        return Some(None);
    }
    let minutes = amounts::time_limit("", text).ok()?.as_millis().div_ceil(60_000);
    Some((minutes > 0).then(|| Span::secs(minutes.min(u32::MAX.into()) * 60)))
}

/// In Unix milliseconds.
pub fn moment(text: &str) -> Option<u64> {
    let (date, time) = text.split_once(['-', 'T']).unwrap_or((text, "00:00"));
    let text = match jiff::civil::Date::strptime("%m/%d/%y", date) {
        Ok(date) => format!("{date}T{time}"),
        Err(_) => text.into(),
    };
    let text = text.to_lowercase().replace("teatime", "16:00").replace("fika", "15:00");
    parse_begin("", &text.replace("elevenses", "11:00").to_uppercase(), &jiff::ZonedDateTime::now()).ok()
}

/// `[R:|B:]SIGNAL[@SECONDS]`.
pub fn warning(text: &str) -> Option<Warning> {
    let (flags, rest) = text.split_once(':').unwrap_or(("", text));
    let (name, lead) = rest.split_once('@').map_or((rest, None), |(name, lead)| (name, Some(lead)));
    flags.chars().all(|flag| "BbRr".contains(flag)).then_some(())?;
    Some(Warning {
        signal: amounts::signal("", name).ok()?,
        lead: Span::secs(lead.map_or(Some(USUAL_LEAD_SECONDS), |lead| lead.parse().ok())?.into()),
        is_for_shell: flags.contains(['B', 'b']),
    })
}

fn is_distribution(text: &str) -> bool {
    let known = ["*", "block", "cyclic", "fcyclic", "arbitrary", "plane", "pack", "nopack"];
    text.to_lowercase().split([':', ',']).all(|part| {
        known.contains(&part) || part.strip_prefix("plane=").and_then(number).is_some_and(|size| size > 0)
    })
}

impl Kind {
    pub fn argument(self) -> Argument {
        match self {
            Kind::Switch => Argument::None,
            Kind::OptionalText | Kind::OptionalWord(_) => Argument::Optional,
            _ => Argument::Required,
        }
    }

    /// Fails with Slurm's message for the option `name`, and with how to write the value.
    pub(super) fn check(self, name: &str, text: &str) -> Result<(), (String, String)> {
        let (is_good, advice) = match self {
            Kind::Switch | Kind::Text | Kind::OptionalText => return Ok(()),
            Kind::Word(words) | Kind::OptionalWord(words) => {
                (words.contains(&text.to_lowercase().as_str()), format!("write {} or {}", words[0], words[1]))
            }
            Kind::Count => {
                (number(text).is_some_and(|count| count > 0), "write a whole number from 1".into())
            }
            Kind::Number => (number(text).is_some(), "write a whole number from 0".into()),
            Kind::NodeCount => {
                (node_count(text).is_some_and(|(least, most)| least <= most), "write it like 2 or 2-4".into())
            }
            Kind::Memory => (memory_mib(text).is_some(), "write it like 4G, or 4096 for MiB".into()),
            Kind::Time => {
                (time_limit(text).is_some(), "write it like 90 (minutes), 2:00:00 or 1-12:00:00".into())
            }
            Kind::Moment => {
                (moment(text).is_some(), "write it like now+2hours, 22:00 or 2027-01-11T09:00".into())
            }
            Kind::Warning => (warning(text).is_some(), "write it like USR1@90 or B:TERM@300".into()),
            Kind::Distribution => (is_distribution(text), "write it like block, cyclic or plane=2".into()),
            Kind::MailTypes => {
                let is_known =
                    |word: &str| MAIL_TYPES.split(' ').any(|known| known.eq_ignore_ascii_case(word));
                (text.split(',').any(is_known), "write it like END,FAIL".into())
            }
        };
        let message = match (self, node_count(text)) {
            _ if is_good => return Ok(()),
            (Kind::Count | Kind::Number, _) => format!("Invalid numeric value \"{text}\" for --{name}."),
            (Kind::NodeCount, Some((least, most))) => {
                format!("Maximum node count {most} is less than minimum node count {least}")
            }
            (Kind::NodeCount, None) => format!("\"{text}\" is not a valid node count"),
            _ => format!("Invalid --{name} specification"),
        };
        Err((message, advice))
    }
}
