//! Ended jobs, records of use and the audit trail, on disk and outside the ledger.
//!
//! Every coordinator derives the same rows from the log, so they cost the log nothing and outlive
//! any minority. One that has skipped entries, by a snapshot or a lost file, has a gap, which it
//! fills from the others. A row is the same wherever it is made, so adding it twice is harmless.

mod quota;
mod rows;
mod store;
mod usage;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, OnceLock};

pub use rows::{Key, Kind, Row, Tag, rows_of};
use store::Store;
pub use store::{Gap, Query};
pub use usage::{Loss, Missing};

use crate::config::files::at;
use crate::model::{Retention, Span, limits};

/// Leaders' clocks differ, so what is missing may be dated this much before what is there.
const CLOCK_MARGIN: Span = Span::secs(86_400);

/// All but `push` may wait for the disk.
pub struct History {
    path: PathBuf,
    store: OnceLock<Store>,
    /// What is not stored yet, and the index of the last entry that it covers.
    pending: Mutex<(Vec<Row>, u64)>,
    /// Held from taking what is pending until that is stored.
    flushing: Mutex<()>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic stops the process")
}

impl History {
    /// Touches no file.
    pub fn new(dir: &Path) -> History {
        History {
            path: dir.join("history"),
            store: OnceLock::new(),
            pending: Mutex::default(),
            flushing: Mutex::default(),
        }
    }

    /// The entries after `snapshot_index` are about to be applied.
    pub fn open(&self, snapshot_index: u64) -> io::Result<()> {
        let store = match Store::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                let aside = self.path.with_extension("damaged");
                tracing::error!(
                    "the history cannot be read ({error}); it is now {}, and is copied afresh",
                    aside.display()
                );
                std::fs::rename(&self.path, aside).and_then(|()| Store::open(&self.path))
            }
            opened => opened,
        };
        let _opened_before = self.store.set(store.map_err(at(&self.path))?);
        self.skip_to(snapshot_index)
    }

    fn with<T>(&self, work: impl FnOnce(&Store) -> Result<T, redb::Error>) -> io::Result<T> {
        let store = self.store.get().ok_or_else(|| io::Error::other("the history is not open"))?;
        work(store).map_err(|error| at(&self.path)(io::Error::other(error)))
    }

    /// The rows of the entry at `index`, if it has any.
    pub fn push(&self, rows: Vec<Row>, index: u64) {
        let mut pending = lock(&self.pending);
        pending.0.extend(rows);
        pending.1 = index;
    }

    /// The last entry that has been applied or skipped.
    pub fn pushed(&self) -> u64 {
        lock(&self.pending).1
    }

    /// Makes all rows durable that have been pushed.
    pub fn flush(&self) -> io::Result<()> {
        self.store_pending(false)
    }

    /// Before a snapshot, after which a start would take any entry that it has not noted for a gap.
    pub fn checkpoint(&self) -> io::Result<()> {
        self.store_pending(true)
    }

    fn store_pending(&self, even_if_empty: bool) -> io::Result<()> {
        let _turn = lock(&self.flushing);
        let (rows, index) = {
            let mut pending = lock(&self.pending);
            (std::mem::take(&mut pending.0), pending.1)
        };
        if rows.is_empty() && !even_if_empty {
            return Ok(());
        }
        self.with(|store| store.add(&rows, index)).inspect_err(|_| lock(&self.pending).0.extend(rows))
    }

    /// The entries up to `index` will not be applied here.
    pub fn skip_to(&self, index: u64) -> io::Result<()> {
        self.checkpoint()?;
        self.with(|store| store.skip_to(index, CLOCK_MARGIN.as_millis()))?;
        self.push(Vec::new(), index);
        Ok(())
    }

    pub fn gap(&self) -> io::Result<Option<Gap>> {
        self.with(Store::gap)
    }

    /// Unless it has grown meanwhile.
    pub fn close_gap(&self, gap: Gap) -> io::Result<()> {
        self.with(|store| store.close_gap(gap))
    }

    /// Rows from another coordinator, or from a backup.
    pub fn import(&self, rows: &[Row]) -> io::Result<()> {
        self.with(|store| store.add(rows, 0))
    }

    /// The latest first. Returns where to go on, unless that was all.
    pub fn find(&self, query: &Query) -> io::Result<(Vec<Row>, Option<Key>)> {
        self.flush()?;
        self.with(|store| store.find(query))
    }

    /// Every row from then on, a page at a time.
    pub fn export(
        &self,
        since_unix_ms: u64,
        mut take: impl FnMut(Vec<Row>) -> io::Result<()>,
    ) -> io::Result<()> {
        for kind in Kind::ALL {
            let mut before = Some((u64::MAX, 0));
            while let Some(key) = before {
                let query =
                    Query { kind, tags: Vec::new(), since_unix_ms, before: key, most: limits::PAGE_ITEMS };
                let (rows, next) = self.find(&query)?;
                take(rows)?;
                before = next;
            }
        }
        Ok(())
    }

    /// Deletes the rows that are too old or over their user's limit, in steps between which others can write.
    pub fn prune(&self, retention: Retention, unix_ms: u64) -> io::Result<()> {
        let bounds = [
            (
                Kind::Job,
                retention.keep.unwrap_or(limits::HISTORY_KEPT),
                retention.max_jobs.unwrap_or(limits::HISTORY_JOBS),
            ),
            (Kind::AuditEntry, retention.keep_audit.unwrap_or(limits::AUDIT_KEPT), limits::AUDIT_ENTRIES),
        ];
        // A bill may be for any past range, so records of use do not go with age.
        let usage = (Kind::Usage, Span(u64::MAX), retention.max_jobs.unwrap_or(0).max(limits::USAGE_ROWS));
        bounds.into_iter().chain([usage]).try_for_each(|(kind, kept, most)| {
            while self
                .with(|store| store.prune(kind, unix_ms.saturating_sub(kept.as_millis()), most.into()))?
            {
                self.flush()?;
            }
            Ok(())
        })
    }

    pub fn count(&self, kind: Kind) -> io::Result<u64> {
        self.with(|store| store.count(kind))
    }
}

#[cfg(test)]
mod tests;
