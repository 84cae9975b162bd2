//! The log on disk: in the journal, or in sled until the cluster is in a format that has one.
//!
//! Both take a damaged record for the end of the log, so the count of syncs is kept a second time
//! in a file of its own, and the two are compared at start.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::convert::entry_from;
use super::journal::{self, Journal};
use super::sled_log::{self, SledLog};
use super::{Entry, LogId, invalid, pb};
use crate::config::files::{self, at};
use crate::model::planted::Bug;

const WATERMARK: &str = "synced";

/// What a log holds.
#[derive(Default)]
pub struct Stored {
    pub head: pb::Head,
    /// Those after `head.purged`, without gaps.
    pub entries: Vec<Entry>,
}

enum Store {
    Journal(Journal),
    Sled(SledLog),
}

/// Changes gather here until [`Disk::sync`] makes all of them durable, or none.
pub struct Disk {
    dir: PathBuf,
    store: Store,
    watermark: File,
    pub head: pb::Head,
    entries: VecDeque<Entry>,
    /// How many of the last `entries` have yet to be written.
    fresh: usize,
    /// The next sync starts a new journal.
    starts_over: bool,
}

impl Stored {
    /// Reads and checks the log in `dir`, and writes nothing.
    pub fn read(dir: &Path) -> io::Result<Stored> {
        let read = if dir.join(journal::FILE).try_exists()? { journal::read } else { sled_log::read };
        let (head, mut written) = read(dir)?;
        // The watermark is not synced, so a power cut may tear it.
        if let ([count, inverse], []) = fs::read(dir.join(WATERMARK)).unwrap_or_default().as_chunks()
            && u64::from_be_bytes(*count) == !u64::from_be_bytes(*inverse)
            && let lost @ 1.. = u64::from_be_bytes(*count).saturating_sub(head.syncs)
        {
            return Err(invalid(format!("the last {lost} writes to the log are missing")));
        }
        let entry = |index| {
            entry_from(written.remove(&index).ok_or_else(|| invalid(format!("entry {index} is missing")))?)
        };
        let indexes =
            head.purged.map_or(0, |purged| purged.index + 1)..head.last_index.map_or(0, |it| it + 1);
        Ok(Stored { entries: indexes.map(entry).collect::<io::Result<_>>()?, head })
    }
}

impl Disk {
    /// Starts a log in `dir`, in place of what an earlier try has left.
    pub fn create(dir: &Path, head: pb::Head) -> io::Result<()> {
        let _absent = (fs::remove_dir_all(dir.join(sled_log::DIR)), fs::remove_file(dir.join(WATERMARK)));
        Disk::open(dir, &Stored { head, entries: Vec::new() })?.sync()
    }

    /// Opens the log in `dir`, which holds `stored`.
    pub fn open(dir: &Path, stored: &Stored) -> io::Result<Disk> {
        let store = match dir.join(journal::FILE).try_exists()? {
            // A new one has no torn record, and none that a kill has kept from being synced.
            true => Store::Journal(Journal::create(dir, stored.head, stored.entries.iter())?),
            false => Store::Sled(SledLog::open(dir)?),
        };
        let watermark = dir.join(WATERMARK);
        let disk = Disk {
            dir: dir.into(),
            store,
            watermark: files::private().open(&watermark).map_err(at(&watermark))?,
            head: stored.head,
            entries: stored.entries.iter().cloned().collect(),
            fresh: 0,
            starts_over: false,
        };
        disk.remove_sled().map(|()| disk)
    }

    pub fn append(&mut self, entry: &Entry) {
        self.truncate(entry.log_id.index);
        self.entries.push_back(entry.clone());
        self.head.last_index = Some(entry.log_id.index);
        self.fresh += 1;
    }

    /// Drops the entries from `index` on.
    pub fn truncate(&mut self, index: u64) {
        while self.entries.pop_back_if(|last| last.log_id.index >= index).is_some() {
            self.fresh = self.fresh.saturating_sub(1);
        }
        self.head.last_index = self.head.last_index.min(index.checked_sub(1));
    }

    pub fn purge(&mut self, through: LogId) {
        self.entries.drain(..self.entries.partition_point(|entry| entry.log_id.index <= through.index));
        self.fresh = self.fresh.min(self.entries.len());
        self.head.purged = Some(through.into());
        self.starts_over |= matches!(self.store, Store::Journal(_));
    }

    /// With the next sync. The directory must be marked by then, so that no older build opens it.
    pub fn leave_sled(&mut self) {
        self.starts_over |= matches!(self.store, Store::Sled(_));
    }

    pub fn sync(&mut self) -> io::Result<()> {
        self.head.syncs += 1;
        let fresh = self.entries.range(self.entries.len() - std::mem::take(&mut self.fresh)..);
        if std::mem::take(&mut self.starts_over) {
            self.store = Store::Journal(Journal::create(&self.dir, self.head, self.entries.iter())?);
            self.remove_sled()?;
        } else {
            match &mut self.store {
                Store::Journal(journal) => journal.write(self.head, fresh)?,
                Store::Sled(sled) => sled.write(self.head, fresh)?,
            }
            match &self.store {
                _ if Bug::SkipSync.is_planted() => return Ok(()),
                Store::Journal(journal) => journal.sync()?,
                Store::Sled(sled) => sled.sync()?,
            }
        }
        self.watermark
            .write_all_at([self.head.syncs, !self.head.syncs].map(u64::to_be_bytes).as_flattened(), 0)
    }

    /// Once there is a journal, so that the loss of that cannot bring an old log back.
    fn remove_sled(&self) -> io::Result<()> {
        let old = self.dir.join(sled_log::DIR);
        match matches!(self.store, Store::Journal(_)) && old.exists() {
            true => fs::remove_dir_all(&old).map_err(at(&old)).and_then(|()| files::sync(&self.dir)),
            false => Ok(()),
        }
    }
}
