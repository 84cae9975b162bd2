//! Keeps the ends of attempts' output in sled.
//!
//! A key is the attempt's key and then the offset at which the piece ends. Nothing depends on this store: if it
//! is damaged or cannot be written, it is deleted and begun anew. It has a thread of its own, so that
//! neither a slow disk nor a panic in sled reaches another call.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};
use std::{fs, io, panic, thread};

use bytes::Bytes;
use prost::Message;
use tokio::sync::oneshot;
use tonic::Status;

use crate::config::{files, unix_ms};
use crate::model::limits;
use crate::raft::pb::{OutputPiece, ReadOutputRequest};
use crate::server::trends::THREAD_PREFIX;

const DIR: &str = "output";
const CACHE_BYTES: u64 = 4 << 20;
/// sled's files go on growing while old output makes way for new, so at some size in this range what they hold
/// is copied to new ones. Each coordinator draws its own size, so that the others can answer meanwhile.
const REWRITE_AT_BYTES: Range<u64> = 1 << 30..3 << 29;
/// A rewrite is flushed in such steps, or Raft's next sync could wait for all of it.
const REWRITE_STEP_BYTES: usize = 4 << 20;
/// What an attempt counts as beside its pieces, so that there cannot be millions.
const ATTEMPT_BYTES: usize = 1 << 10;
const FLUSH_EVERY: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(60);
/// Calls that may wait for the thread.
const BACKLOG: usize = 64;

type Task = Box<dyn FnOnce(&mut Store) -> io::Result<()> + Send>;

/// Who has how much of one attempt, and when the latest of it came.
struct Kept {
    user: String,
    bytes: usize,
    unix_ms: u64,
}

#[derive(Default)]
struct Account {
    bytes: usize,
    by_age: BTreeSet<(u64, Bytes)>,
}

struct Store {
    db: sled::Db,
    /// `db` is in a directory below `dir`, whose name is this number. It rises with each rewrite.
    generation: u64,
    dir: PathBuf,
    attempts: BTreeMap<Bytes, Kept>,
    accounts: BTreeMap<String, Account>,
    bytes: usize,
    most_bytes: usize,
}

fn key_of(attempt: &[u8], end: u64) -> Vec<u8> {
    [attempt, &end.to_be_bytes()].concat()
}

fn open_generation(dir: &Path, generation: u64) -> sled::Result<sled::Db> {
    let path = dir.join(generation.to_string());
    sled::Config::new().path(path).cache_capacity(CACHE_BYTES).flush_every_ms(None).open()
}

impl Store {
    fn open(dir: &Path, most_bytes: usize) -> io::Result<Store> {
        files::create_dir(dir)?;
        // Anything beside the lowest number is left from a rewrite that was cut short.
        let items: Vec<_> = fs::read_dir(dir)?.collect::<io::Result<_>>()?;
        let number_of = |item: &fs::DirEntry| item.file_name().to_str()?.parse::<u64>().ok();
        let generation = items.iter().filter_map(number_of).min().unwrap_or(0);
        for item in items.iter().filter(|item| number_of(item) != Some(generation)) {
            fs::remove_dir_all(item.path())?;
        }
        let db = open_generation(dir, generation)?;
        let (attempts, accounts, bytes) = Default::default();
        let mut store = Store { db, generation, dir: dir.into(), attempts, accounts, bytes, most_bytes };
        for value in store.db.iter().values() {
            let value = value?;
            store.count(&OutputPiece::decode(&*value)?, value.len(), 0);
        }
        Ok(store)
    }

    fn uncount(&mut self, attempt: &Bytes) -> Option<Kept> {
        let kept = self.attempts.remove(attempt)?;
        let account = self.accounts.get_mut(&kept.user)?;
        account.by_age.remove(&(kept.unix_ms, attempt.clone()));
        account.bytes -= kept.bytes;
        self.bytes -= kept.bytes;
        if account.by_age.is_empty() {
            self.accounts.remove(&kept.user);
        }
        Some(kept)
    }

    /// Notes a change in the size of the attempt that `piece` is of, and returns the size of its pieces.
    fn count(&mut self, piece: &OutputPiece, added: usize, removed: usize) -> usize {
        let earlier = self.uncount(&piece.attempt).map_or(ATTEMPT_BYTES, |kept| kept.bytes);
        // A copy, or the key would keep the whole message in memory.
        let (attempt, bytes) = (Bytes::copy_from_slice(&piece.attempt), earlier + added - removed);
        let account = self.accounts.entry(piece.user.clone()).or_default();
        account.by_age.insert((piece.unix_ms, attempt.clone()));
        account.bytes += bytes;
        self.bytes += bytes;
        self.attempts.insert(attempt, Kept { user: piece.user.clone(), bytes, unix_ms: piece.unix_ms });
        bytes - ATTEMPT_BYTES
    }

    fn remove(&mut self, attempt: &Bytes) -> io::Result<()> {
        self.uncount(attempt);
        Ok(self.db.scan_prefix(attempt).keys().try_for_each(|key| self.db.remove(key?).map(drop))?)
    }

    fn add(&mut self, piece: &OutputPiece) -> io::Result<()> {
        // A piece without frames, which only says that the output is over, must not replace the one before it.
        let mut key = key_of(&piece.attempt, piece.offset + piece.frames.len() as u64);
        key.push(piece.frames.is_empty().into());
        let value = piece.encode_to_vec();
        let replaced = self.db.insert(key, &value[..])?.map_or(0, |old| old.len());
        let mut bytes = self.count(piece, value.len(), replaced);
        while bytes > limits::OUTPUT_END_BYTES
            && let Some((key, oldest)) = self.db.scan_prefix(&piece.attempt).next().transpose()?
            && bytes - oldest.len() >= limits::OUTPUT_END_BYTES
        {
            self.db.remove(key)?;
            bytes = self.count(piece, 0, oldest.len());
        }
        while self.bytes > self.most_bytes
            && let Some(largest) = self.accounts.values().max_by_key(|account| account.bytes)
            && let Some((_, attempt)) = largest.by_age.first().cloned()
        {
            self.remove(&attempt)?;
        }
        Ok(())
    }

    fn read(&self, call: &ReadOutputRequest) -> io::Result<Vec<OutputPiece>> {
        let keys = key_of(&call.attempt, call.offset)..=key_of(&call.attempt, u64::MAX);
        self.db.range(keys).values().map(|value| Ok(OutputPiece::decode(&*value?)?)).collect()
    }

    fn rewrite(&mut self) -> io::Result<()> {
        let (new, mut unflushed) = (open_generation(&self.dir, self.generation + 1)?, 0);
        for item in self.db.iter() {
            let (key, value) = item?;
            unflushed += value.len();
            new.insert(key, value)?;
            if unflushed > REWRITE_STEP_BYTES {
                new.flush()?;
                unflushed = 0;
            }
        }
        new.flush()?;
        let old = self.dir.join("old");
        self.db = new;
        fs::rename(self.dir.join(self.generation.to_string()), &old)?;
        self.generation += 1;
        fs::remove_dir_all(old)
    }

    fn expire(&mut self, now_unix_ms: u64) -> io::Result<()> {
        let oldest = now_unix_ms.saturating_sub(limits::OUTPUT_ENDS_KEPT.as_millis());
        let expired =
            self.accounts.values().flat_map(|account| account.by_age.range(..(oldest, Bytes::new())));
        let expired: Vec<_> = expired.map(|(_, attempt)| attempt.clone()).collect();
        expired.iter().try_for_each(|attempt| self.remove(attempt))
    }
}

/// Returns once the coordinator has stopped.
fn serve(path: &Path, tasks: &Receiver<Task>) -> io::Result<()> {
    let (mut store, mut flushed) = (Store::open(path, limits::OUTPUT_ENDS_BYTES)?, Instant::now());
    let rewrite_at = fastrand::u64(REWRITE_AT_BYTES);
    loop {
        match tasks.recv_timeout(FLUSH_EVERY) {
            Ok(task) => task(&mut store)?,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
        if flushed.elapsed() >= FLUSH_EVERY {
            store.expire(unix_ms())?;
            if store.db.flush()? > 0 && store.db.size_on_disk()? > rewrite_at {
                store.rewrite()?;
            }
            flushed = Instant::now();
        }
    }
}

/// The way to the store's thread.
pub struct OutputStore(SyncSender<Task>);

impl OutputStore {
    /// `dir` is the coordinator's.
    pub fn start(dir: &Path) -> io::Result<OutputStore> {
        let ((sender, tasks), path): (_, PathBuf) = (mpsc::sync_channel(BACKLOG), dir.join(DIR));
        let work = move || {
            for round in 0.. {
                let failure = match panic::catch_unwind(panic::AssertUnwindSafe(|| serve(&path, &tasks))) {
                    Ok(Ok(())) => return,
                    Ok(Err(error)) => error.to_string(),
                    Err(_) => "sled cannot read it".into(),
                };
                tracing::warn!("the store of jobs' output is deleted and begun anew: {failure}");
                let _tried_again_later = fs::remove_dir_all(&path);
                thread::sleep(if round == 0 { Duration::ZERO } else { RETRY });
            }
        };
        thread::Builder::new().name(format!("{THREAD_PREFIX}-output")).spawn(work)?;
        Ok(OutputStore(sender))
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Store) -> io::Result<T> + Send + 'static,
    ) -> tonic::Result<T> {
        let (answer, result) = oneshot::channel();
        let task = move |store: &mut Store| work(store).map(|done| drop(answer.send(done)));
        let failed = || Status::unavailable("the store of jobs' output is busy or damaged");
        self.0.try_send(Box::new(task)).map_err(|_| failed())?;
        result.await.map_err(|_| failed())
    }

    pub async fn add(&self, pieces: Vec<OutputPiece>) -> tonic::Result<()> {
        self.run(move |store| pieces.iter().try_for_each(|piece| store.add(piece))).await
    }

    pub async fn read(&self, call: ReadOutputRequest) -> tonic::Result<Vec<OutputPiece>> {
        self.run(move |store| store.read(&call)).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PIECE: usize = 10_000;

    fn piece(user: &str, attempt: u8, number: usize) -> OutputPiece {
        let (attempt, unix_ms, frames) = (vec![attempt].into(), attempt.into(), vec![0; PIECE].into());
        OutputPiece {
            attempt,
            user: user.into(),
            unix_ms,
            offset: (number * PIECE) as u64,
            frames,
            is_last: false,
        }
    }

    #[test]
    fn an_attempt_keeps_its_end_and_a_flood_pushes_out_only_its_own_users_output() {
        let dir = tempfile::tempdir().unwrap();
        let mut store = Store::open(dir.path(), 200_000).unwrap();
        let offsets = |store: &Store, attempt: u8| -> Vec<_> {
            let pieces = store.read(&ReadOutputRequest { attempt: vec![attempt].into(), offset: 0 }).unwrap();
            pieces.iter().map(|piece| piece.offset as usize / PIECE).collect()
        };
        (0..20).chain([19]).for_each(|number| store.add(&piece("ada", 1, number)).unwrap());
        (2..100).for_each(|attempt| store.add(&piece("bob", attempt, 0)).unwrap());
        store.db.flush().unwrap();
        let before = store.db.size_on_disk().unwrap();
        store.rewrite().unwrap();
        assert!(store.db.size_on_disk().unwrap() < before && fs::read_dir(dir.path()).unwrap().count() == 1);
        assert_eq!(offsets(&store, 1), Vec::from_iter(13..20));
        assert_eq!([2, 99].map(|attempt| offsets(&store, attempt).len()), [0, 1]);
        let stored: usize = store.db.iter().values().map(|value| value.unwrap().len()).sum();
        assert!(store.bytes == stored + store.attempts.len() * ATTEMPT_BYTES && store.bytes <= 200_000);

        store.expire(limits::OUTPUT_ENDS_KEPT.as_millis() + 99).unwrap();
        assert_eq!((store.db.len(), store.accounts.len(), offsets(&store, 99).len()), (1, 1, 1));
    }
}
