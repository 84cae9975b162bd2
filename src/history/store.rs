//! The history's file, in redb: a table of rows for each kind, one of their tags, and one of how much
//! each user has.
//!
//! Not in sled, which keeps an index of all its pages in memory and gives space back late.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use redb::{
    Database, DatabaseError, Error, ReadTransaction, ReadableDatabase, ReadableTable, ReadableTableMetadata,
    StorageError, Table, TableDefinition, WriteTransaction,
};

use super::usage::Entry;
use super::{Key, Kind, Loss, Missing, Row, quota};
use crate::config::files;
use crate::model::limits;

const CACHE_BYTES: usize = 4 << 20;
/// The most rows that one search looks at, or one pruning deletes.
const STEP: usize = 20_000;
const FORMAT: u64 = 1;

const TAGS: TableDefinition<(&str, u64, u64), ()> = TableDefinition::new("tags");
/// `format`; `through`, the last log entry that is covered but for the gap; `gap_index` and `gap_since`;
/// and those of [`weighed_at`].
const NOTES: TableDefinition<&str, u64> = TableDefinition::new("notes");
/// The weight of each user's rows, by the user's tag. It is derived, and older versions ignore it.
const WEIGHTS: TableDefinition<&str, u64> = TableDefinition::new("weights");

fn table(kind: Kind) -> TableDefinition<'static, Key, &'static [u8]> {
    TableDefinition::new(match kind {
        Kind::Job => "jobs",
        Kind::AuditEntry => "deeds",
        Kind::Usage => "usage",
        Kind::Missing => "missing",
    })
}

/// Rows may be missing of the log entries up to `index`, from that time on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gap {
    pub index: u64,
    pub since_unix_ms: u64,
}

pub struct Query {
    pub kind: Kind,
    /// A row must have all. The first should be the rarest.
    pub tags: Vec<String>,
    pub since_unix_ms: u64,
    pub before: Key,
    pub most: usize,
}

pub struct Store(Database);

fn note(notes: &impl ReadableTable<&'static str, u64>, name: &str) -> Result<u64, Error> {
    Ok(notes.get(name)?.map_or(0, |value| value.value()))
}

fn gap_in(notes: &impl ReadableTable<&'static str, u64>) -> Result<Option<Gap>, Error> {
    let gap = Gap { index: note(notes, "gap_index")?, since_unix_ms: note(notes, "gap_since")? };
    Ok(Some(gap).filter(|gap| gap.index > 0))
}

/// The notes that say which state of the file the weights are of, with their values for the present state.
/// An older version that was put back for a while has changed that state, and left the weights behind.
fn weighed_at(change: &WriteTransaction) -> Result<[(&'static str, u64); 3], Error> {
    Ok([
        ("weighed_through", note(&change.open_table(NOTES)?, "through")?),
        ("weighed_jobs", change.open_table(table(Kind::Job))?.len()?),
        ("weighed_deeds", change.open_table(table(Kind::AuditEntry))?.len()?),
    ])
}

/// Counts the weights afresh, unless they are up to date.
fn reweigh(change: &WriteTransaction) -> Result<(), Error> {
    let mut is_current = true;
    for (name, value) in weighed_at(change)? {
        is_current &= note(&change.open_table(NOTES)?, name)? == value;
    }
    if is_current {
        return Ok(());
    }
    let mut sums = BTreeMap::<String, u64>::new();
    for kind in Kind::ALL {
        for item in change.open_table(table(kind))?.iter()? {
            let (_, stored) = item?;
            if let Some(user) = Row::from_bytes(stored.value())?.user_tag() {
                *sums.entry(user.into()).or_default() += quota::weight(stored.value().len());
            }
        }
    }
    change.delete_table(WEIGHTS)?;
    let mut weights = change.open_table(WEIGHTS)?;
    sums.iter().try_for_each(|(user, sum)| weights.insert(user.as_str(), sum).map(drop))?;
    Ok(())
}

/// The oldest rows of the users who have more than they may keep, up to [`STEP`] of them.
fn over_limit(view: &ReadTransaction, kind: Kind, limit: u64) -> Result<Vec<Key>, Error> {
    let (prefix, mut users) = (kind.user_prefix(), Vec::new());
    for item in view.open_table(WEIGHTS)?.range(prefix.as_str()..)? {
        let (user, weight) = item?;
        if !user.value().starts_with(&prefix) {
            break;
        }
        users.push((user.value().to_string(), weight.value()));
    }
    let ceiling = quota::ceiling(users.iter().map(|(_, weight)| *weight).collect(), limit);
    let (rows, tags, mut due) = (view.open_table(table(kind))?, view.open_table(TAGS)?, Vec::new());
    for (user, mut weight) in users.into_iter().filter(|(_, weight)| *weight > ceiling) {
        let mut oldest_first = tags.range((user.as_str(), 0, 0)..=(user.as_str(), u64::MAX, u64::MAX))?;
        while weight > ceiling
            && due.len() < STEP
            && let Some((tag, _)) = oldest_first.next().transpose()?
        {
            let key = (tag.value().1, tag.value().2);
            if let Some(stored) = rows.get(key)? {
                weight = weight.saturating_sub(quota::weight(stored.value().len()));
                due.push(key);
            }
        }
    }
    Ok(due)
}

/// Notes that the rows of use at `keys` are about to go, so that no bill is too low without saying so.
/// Each user has one such note, which covers everything up to the last row that they have lost.
fn note_missing_usage(change: &WriteTransaction, keys: &[Key]) -> Result<(), Error> {
    let mut latest = BTreeMap::new();
    for key in keys {
        let rows = change.open_table(table(Kind::Usage))?;
        let Some(stored) = rows.get(key)? else { continue };
        for record in Row::from_bytes(stored.value())?.decode::<Entry>()?.records {
            let until: &mut u64 = latest.entry(record.user).or_default();
            *until = key.0.max(*until);
        }
    }
    let mut notes = Tables::open(change, Kind::Missing)?;
    for (user, until_unix_ms) in latest {
        let row = Missing { since_unix_ms: 0, until_unix_ms, cause: Loss::OverLimit(user) }.row();
        let tag = row.tags[0].as_str();
        let earlier = notes.tags.range((tag, 0, 0)..=(tag, u64::MAX, u64::MAX))?.next_back().transpose()?;
        let earlier = earlier.map(|(found, _)| (found.value().1, found.value().2));
        if earlier.is_none_or(|earlier| earlier < row.key) {
            earlier.into_iter().try_for_each(|key| notes.remove(key))?;
            notes.put(&row)?;
        }
    }
    Ok(())
}

/// The rows of one kind, with the tables that must change with them.
struct Tables<'a> {
    rows: Table<'a, Key, &'static [u8]>,
    tags: Table<'a, (&'static str, u64, u64), ()>,
    weights: Table<'a, &'static str, u64>,
}

impl Tables<'_> {
    fn open(change: &WriteTransaction, kind: Kind) -> Result<Tables<'_>, Error> {
        Ok(Tables {
            rows: change.open_table(table(kind))?,
            tags: change.open_table(TAGS)?,
            weights: change.open_table(WEIGHTS)?,
        })
    }

    fn put(&mut self, row: &Row) -> Result<(), Error> {
        self.remove(row.key)?;
        let bytes = row.to_bytes();
        self.rows.insert(row.key, bytes.as_slice())?;
        for tag in &row.tags {
            self.tags.insert((tag.as_str(), row.key.0, row.key.1), ())?;
        }
        self.change_weight(row, |weight| weight + quota::weight(bytes.len()))
    }

    fn remove(&mut self, key: Key) -> Result<(), Error> {
        let Some(bytes) = self.rows.remove(key)?.map(|stored| stored.value().to_vec()) else { return Ok(()) };
        let row = Row::from_bytes(&bytes)?;
        for tag in &row.tags {
            self.tags.remove((tag.as_str(), key.0, key.1))?;
        }
        self.change_weight(&row, |weight| weight.saturating_sub(quota::weight(bytes.len())))
    }

    fn change_weight(&mut self, row: &Row, change: impl FnOnce(u64) -> u64) -> Result<(), Error> {
        let Some(user) = row.user_tag() else { return Ok(()) };
        match change(note(&self.weights, user)?) {
            0 => self.weights.remove(user)?,
            weight => self.weights.insert(user, weight)?,
        };
        Ok(())
    }
}

impl Store {
    /// Fails with `InvalidData` for a file that is damaged.
    pub fn open(path: &Path) -> io::Result<Store> {
        files::private().open(path)?;
        let damaged = |problem: String| io::Error::new(io::ErrorKind::InvalidData, problem);
        let opened =
            std::panic::catch_unwind(|| Database::builder().set_cache_size(CACHE_BYTES).create(path));
        let store =
            Store(opened.map_err(|_| damaged("redb cannot read it".into()))?.map_err(
                |error| match error {
                    DatabaseError::Storage(StorageError::Io(error)) if error.raw_os_error().is_some() => {
                        error
                    }
                    DatabaseError::Storage(error) => damaged(error.to_string()),
                    other => io::Error::other(other),
                },
            )?);
        let opened = store.write(|change| {
            let format = note(&change.open_table(NOTES)?, "format")?;
            if format > FORMAT {
                return Err(io::Error::other(format!("it is in format {format}; upgrade gpulease")).into());
            }
            change.open_table(NOTES)?.insert("format", FORMAT)?;
            Kind::ALL.into_iter().try_for_each(|kind| Tables::open(change, kind).map(drop))?;
            reweigh(change)
        });
        match opened {
            Ok(()) => Ok(store),
            Err(Error::Corrupted(problem)) => Err(damaged(problem)),
            Err(Error::Io(error)) => Err(error),
            Err(error) => Err(io::Error::other(error)),
        }
    }

    fn write<T>(&self, work: impl FnOnce(&WriteTransaction) -> Result<T, Error>) -> Result<T, Error> {
        let mut change = self.0.begin_write()?;
        // Otherwise each start after a kill would read the whole file.
        change.set_quick_repair(true);
        let result = work(&change)?;
        for (name, value) in weighed_at(&change)? {
            change.open_table(NOTES)?.insert(name, value)?;
        }
        change.commit()?;
        Ok(result)
    }

    pub fn add(&self, rows: &[Row], through: u64) -> Result<(), Error> {
        self.write(|change| {
            for kind in Kind::ALL {
                let mut tables = Tables::open(change, kind)?;
                rows.iter().filter(|row| row.kind == kind).try_for_each(|row| tables.put(row))?;
            }
            let mut notes = change.open_table(NOTES)?;
            let through = through.max(note(&notes, "through")?);
            notes.insert("through", through)?;
            Ok(())
        })
    }

    pub fn skip_to(&self, index: u64, margin_ms: u64) -> Result<(), Error> {
        self.write(|change| {
            let mut notes = change.open_table(NOTES)?;
            if note(&notes, "through")? < index {
                let mut latest = 0;
                for kind in Kind::ALL {
                    latest = latest
                        .max(change.open_table(table(kind))?.last()?.map_or(0, |(key, _)| key.value().0));
                }
                let since = gap_in(&notes)?.map_or(latest.saturating_sub(margin_ms), |gap| gap.since_unix_ms);
                for (name, value) in [("through", index), ("gap_index", index), ("gap_since", since)] {
                    notes.insert(name, value)?;
                }
            }
            Ok(())
        })
    }

    pub fn gap(&self) -> Result<Option<Gap>, Error> {
        gap_in(&self.0.begin_read()?.open_table(NOTES)?)
    }

    pub fn close_gap(&self, gap: Gap) -> Result<(), Error> {
        self.write(|change| {
            let mut notes = change.open_table(NOTES)?;
            if gap_in(&notes)? == Some(gap) {
                notes.remove("gap_index")?;
            }
            Ok(())
        })
    }

    pub fn find(&self, query: &Query) -> Result<(Vec<Row>, Option<Key>), Error> {
        let (view, (from, to)) = (self.0.begin_read()?, ((query.since_unix_ms, 0), query.before));
        let (rows, tags) = (view.open_table(table(query.kind))?, view.open_table(TAGS)?);
        let keys: Box<dyn Iterator<Item = redb::Result<Key>>> = match query.tags.first().map(String::as_str) {
            _ if from >= to => return Ok((Vec::new(), None)),
            None => Box::new(rows.range(from..to)?.rev().map(|item| Ok(item?.0.value()))),
            Some(tag) => Box::new(tags.range((tag, from.0, from.1)..(tag, to.0, to.1))?.rev().map(|item| {
                let (key, _) = item?;
                Ok((key.value().1, key.value().2))
            })),
        };
        let (mut found, mut bytes) = (Vec::new(), 0);
        for (key, scanned) in keys.zip(1..) {
            let key = key?;
            let row = rows.get(key)?.map(|stored| Row::from_bytes(stored.value())).transpose()?;
            let row = row.filter(|row| query.tags.iter().all(|tag| row.tags.contains(tag)));
            bytes += row.as_ref().map_or(0, |row| row.body.len());
            found.extend(row);
            if found.len() >= query.most || bytes >= limits::PAGE_BYTES || scanned == STEP {
                return Ok((found, Some(key)));
            }
        }
        Ok((found, None))
    }

    /// Deletes some of the rows that are older than `before_unix_ms`, or over their user's `limit`.
    /// Returns whether more may be due.
    pub fn prune(&self, kind: Kind, before_unix_ms: u64, limit: u64) -> Result<bool, Error> {
        let (view, mut due) = (self.0.begin_read()?, Vec::new());
        for item in view.open_table(table(kind))?.range(..(before_unix_ms, 0))?.take(STEP) {
            due.push(item?.0.value());
        }
        // Only once the old rows have gone do the weights say who has too much.
        let has_old_rows = !due.is_empty();
        if !has_old_rows {
            due = over_limit(&view, kind, limit)?;
        }
        drop(view);
        if !due.is_empty() {
            self.write(|change| {
                if kind == Kind::Usage {
                    note_missing_usage(change, &due)?;
                }
                let mut tables = Tables::open(change, kind)?;
                due.iter().try_for_each(|&key| tables.remove(key))
            })?;
        }
        Ok(has_old_rows || due.len() == STEP)
    }

    pub fn count(&self, kind: Kind) -> Result<u64, Error> {
        Ok(self.0.begin_read()?.open_table(table(kind))?.len()?)
    }
}
