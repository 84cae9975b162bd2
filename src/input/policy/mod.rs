//! Policy files, in TOML. Only the spelling is judged here: `wire` judges what a policy says, and
//! its faults are traced back to their lines.
//!
//! A new key needs a field in the core's policy and in its protobuf message, their conversion in `wire/policy`,
//! and one row in `keys.rs`. If older builds would drop the field, `Command::format` must say so.

mod dates;
mod entry;
mod keys;
mod kinds;
mod values;

use jiff::tz::TimeZone;
use toml::de::{DeTable, DeValue};
use toml_edit::{DocumentMut, Item, Table};

pub use dates::{date, instant};
use entry::Places;
use kinds::Shown;

use super::{FileError, Source};
use crate::calendar;
use crate::wire::{self, api};

/// Reads and checks a policy.
pub fn parse_policy(source: &Source) -> Result<api::Policy, FileError> {
    let document = DeTable::parse(&source.text).map_err(|error| source.toml_error(&error))?;
    let (document, places) = (DeValue::Table(document.into_inner()), Places::new(source));
    let root = places.root(&document);
    let zone = match root.settings()?.iter().find(|setting| setting.key == "time_zone") {
        Some(setting) => setting.read(|_, name| calendar::system().zone(name))?,
        None => TimeZone::UTC,
    };
    let policy = (kinds::table(keys::file(&zone)).read)(&root)?.into();
    wire::policy_from(&policy).map_err(|invalid| places.locate(invalid))?;
    Ok(policy)
}

fn show(policy: &api::Policy) -> Shown {
    let zone = policy.sharing.as_ref().and_then(|sharing| calendar::system().zone(sharing.time_zone()).ok());
    (kinds::table(keys::file(&zone.unwrap_or(TimeZone::UTC))).show)(&policy.clone().into())
}

fn as_table(policy: &api::Policy) -> Table {
    show(policy).toml.into_table().unwrap_or_default()
}

/// A file that reads back as the same policy.
pub fn policy_text(policy: &api::Policy) -> String {
    DocumentMut::from(as_table(policy)).to_string().trim_end().into()
}

/// What `--json` prints. Scripts depend on these fields.
pub fn policy_json(policy: &api::Policy) -> serde_json::Value {
    show(policy).json.unwrap_or_default()
}

/// One line for each setting, with its whole path.
pub fn policy_settings(policy: &api::Policy) -> Vec<String> {
    lines_of(&as_table(policy), "")
}

fn lines_of(table: &Table, prefix: &str) -> Vec<String> {
    let lines = table.iter().flat_map(|(name, item)| {
        let path = format!("{prefix}{}", toml_edit::Key::new(name));
        match item {
            Item::None => Vec::new(),
            Item::Value(value) => vec![format!("{path} = {value}")],
            Item::Table(table) if table.is_empty() && !table.is_implicit() => vec![format!("{path} = {{}}")],
            Item::Table(table) => lines_of(table, &format!("{path}.")),
            Item::ArrayOfTables(tables) => tables
                .iter()
                .zip(1..)
                .flat_map(|(table, number)| lines_of(table, &format!("{path}[{number}].")))
                .collect(),
        }
    });
    lines.collect()
}
