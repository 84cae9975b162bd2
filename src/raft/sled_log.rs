//! The log in sled, where builds from before the journal look for it.
//!
//! sled's own `flush` only calls `sync_file_range`, so each write ends with an `fdatasync` of its
//! file. It also moves large pages to blob files that it never syncs, so entries are cut into
//! chunks too small for that.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use prost::Message;

use super::convert::entry_to;
use super::{Entry, invalid, pb};
use crate::config::files::{self, at};

pub const DIR: &str = "log";
/// A page holds up to 17 values, and becomes a blob at 128 KiB.
const CHUNK_BYTES: usize = 4 << 10;
/// The log is read from memory, so sled needs only the pages that are being written.
const CACHE_BYTES: u64 = 2 << 20;
/// Purged entries deleted with each write, beyond as many as it adds, so that a purge stalls nothing.
const SWEEP: usize = 4;
const HEAD: &[u8] = b"head";
const ENTRY: u8 = b'e';

pub struct SledLog {
    db: sled::Db,
    file: File,
    /// How many chunks each entry has, also those that are purged and not yet deleted.
    chunks: BTreeMap<u64, u32>,
}

fn key(index: u64, chunk: u32) -> Vec<u8> {
    [&[ENTRY][..], &index.to_be_bytes(), &chunk.to_be_bytes()].concat()
}

fn index_in(key: &[u8]) -> io::Result<u64> {
    Ok(u64::from_be_bytes(*key[1..].first_chunk().ok_or_else(|| invalid("the log has a stray key"))?))
}

fn open_sled(path: &Path) -> io::Result<sled::Db> {
    Ok(sled::Config::new().path(path).cache_capacity(CACHE_BYTES).flush_every_ms(None).open()?)
}

/// Makes sled's files private and durable.
fn settle(log: &Path) -> io::Result<()> {
    for item in fs::read_dir(log).map_err(at(log))? {
        let path = item?.path();
        let mode = if path.is_dir() { 0o700 } else { 0o600 };
        fs::set_permissions(&path, fs::Permissions::from_mode(mode)).map_err(at(&path))?;
        files::sync(&path)?;
    }
    files::sync(log)
}

/// The head and the entries by index. It reads a copy, since opening the log would rewrite it.
pub fn read(dir: &Path) -> io::Result<(pb::Head, BTreeMap<u64, pb::Entry>)> {
    let (log, scratch) = (dir.join(DIR), tempfile::tempdir()?);
    for item in fs::read_dir(&log).map_err(|error| invalid(at(&log)(error)))? {
        let item = item?;
        if item.file_type()?.is_file() {
            fs::copy(item.path(), scratch.path().join(item.file_name())).map_err(at(scratch.path()))?;
        }
    }
    let loaded = std::panic::catch_unwind(|| load(&open_sled(scratch.path())?));
    match loaded.unwrap_or_else(|_| Err(invalid("sled cannot read the log"))) {
        // An error from the system is about the copy, and says nothing of the log.
        Err(error) if error.raw_os_error().is_some() => Err(at(scratch.path())(error)),
        loaded => loaded.map_err(invalid),
    }
}

fn load(db: &sled::Db) -> io::Result<(pb::Head, BTreeMap<u64, pb::Entry>)> {
    let head = pb::Head::decode(&*db.get(HEAD)?.ok_or_else(|| invalid("the log has no head"))?)?;
    let mut parts = BTreeMap::<u64, Vec<u8>>::new();
    for item in db.scan_prefix([ENTRY]) {
        let (key, value) = item?;
        parts.entry(index_in(&key)?).or_default().extend_from_slice(&value);
    }
    let decode = |(index, bytes): (u64, Vec<u8>)| Ok((index, pb::Entry::decode(bytes.as_slice())?));
    Ok((head, parts.into_iter().map(decode).collect::<io::Result<_>>()?))
}

impl SledLog {
    /// Opens the log in `dir`, or creates it.
    pub fn open(dir: &Path) -> io::Result<SledLog> {
        let log = dir.join(DIR);
        files::create_dir(&log)?;
        // After a kill, sled recovers writes that never reached the disk, and we will vouch for them.
        settle(&log)?;
        let (file, mut chunks) = (log.join("db"), BTreeMap::new());
        // sled's threads keep its lock for a moment after it has been closed.
        if let Ok(earlier) = File::open(&file) {
            earlier.lock().and_then(|()| earlier.unlock()).map_err(at(&file))?;
        }
        let db = open_sled(&log).map_err(at(&log))?;
        settle(&log)?;
        for key in db.scan_prefix([ENTRY]).keys() {
            *chunks.entry(index_in(&key?)?).or_default() += 1;
        }
        Ok(SledLog { db, file: File::open(&file).map_err(at(&file))?, chunks })
    }

    pub fn write<'a>(
        &mut self,
        head: pb::Head,
        entries: impl ExactSizeIterator<Item = &'a Entry>,
    ) -> io::Result<()> {
        let mut batch = sled::Batch::default();
        let purged = self.chunks.range(..head.purged.map_or(0, |purged| purged.index + 1));
        let truncated = self.chunks.range(head.last_index.map_or(0, |last| last + 1)..);
        let gone: Vec<_> = purged.take(entries.len() + SWEEP).chain(truncated).map(|it| *it.0).collect();
        gone.into_iter().for_each(|index| self.delete(index, &mut batch));
        for entry in entries {
            let (index, bytes) = (entry.log_id.index, entry_to(entry).encode_to_vec());
            self.delete(index, &mut batch);
            for (number, chunk) in (0..).zip(bytes.chunks(CHUNK_BYTES)) {
                batch.insert(key(index, number), chunk);
                self.chunks.insert(index, number + 1);
            }
        }
        batch.insert(HEAD, head.encode_to_vec());
        self.db.apply_batch(batch)?;
        Ok(self.db.flush().map(drop)?)
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn delete(&mut self, index: u64, batch: &mut sled::Batch) {
        (0..self.chunks.remove(&index).unwrap_or(0)).for_each(|number| batch.remove(key(index, number)));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{self, RecvTimeoutError};
    use std::time::Duration;

    use super::*;

    #[test]
    fn opening_waits_for_the_last_user_to_let_go() {
        let (dir, (opened, result)) = (tempfile::tempdir().unwrap(), mpsc::channel());
        let (earlier, path) = (SledLog::open(dir.path()).unwrap(), dir.path().to_owned());
        std::thread::spawn(move || opened.send(SledLog::open(&path).map(drop)));
        assert_eq!(result.recv_timeout(Duration::from_millis(200)).unwrap_err(), RecvTimeoutError::Timeout);
        drop(earlier);
        result.recv().unwrap().unwrap();
    }
}
