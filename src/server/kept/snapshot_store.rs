//! One coordinator's snapshots: a file for each in `code/`, by its name. One that is still coming ends in `.part`.
//!
//! All of this blocks. An archive is never opened here, only hashed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ring::digest::{Context, SHA256};

use super::lock;
use crate::config::files;
use crate::model::{Invalid, Mib, Refusal, RefusalKind, limits};
use crate::wire::{OwnerHash, SnapshotName};

const DIR: &str = "code";
const PARTIAL: &str = "part";
/// A full disk would stop the coordinator, so this much stays free, or a tenth of a small disk.
const RESERVE: u64 = 2 << 30;

#[derive(Clone, Copy, PartialEq)]
pub enum Progress {
    Received(u64),
    Whole,
}

struct Archive {
    size: u64,
    is_whole: bool,
    /// When it was last sent, asked for or found to be needed.
    used: Instant,
    /// Held while its file is written.
    writing: Arc<Mutex<()>>,
}

pub struct SnapshotStore {
    dir: PathBuf,
    archives: Mutex<BTreeMap<SnapshotName, Archive>>,
}

fn failed(error: io::Error) -> Refusal {
    Refusal::new(RefusalKind::Conflict, format!("a coordinator cannot store the snapshot: {error}"))
}

fn has_digest(path: &Path, sha256: &[u8]) -> io::Result<bool> {
    let (mut file, mut hash, mut buffer) = (File::open(path)?, Context::new(&SHA256), vec![0; 1 << 16]);
    while let length @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..length]);
    }
    Ok(hash.finish().as_ref() == sha256)
}

/// Whether `owner` may have one more of `size`, beside those that are there.
fn check_quota(
    there: impl Iterator<Item = (OwnerHash, u64)>,
    owner: OwnerHash,
    size: u64,
) -> Result<(), Refusal> {
    let (mut own, mut all) = (0, 0);
    for (whose, size) in there.chain([(owner, size)]) {
        let charge = size.max(limits::LEAST_SNAPSHOT_BYTES);
        all += charge;
        own += if whose == owner { charge } else { 0 };
    }
    let problem = if own > limits::USER_SNAPSHOT_BYTES {
        format!("one user's snapshots may take {}", Mib(limits::USER_SNAPSHOT_BYTES >> 20))
    } else if own > limits::ALL_SNAPSHOT_BYTES.saturating_sub(all) {
        format!(
            "all snapshots may take {}, and you have your part of that",
            Mib(limits::ALL_SNAPSHOT_BYTES >> 20)
        )
    } else {
        return Ok(());
    };
    let advice =
        "each counts until no job can run it any more, so wait, or leave large files out with .gitignore";
    Err(Refusal::new(
        RefusalKind::Forbidden,
        format!("there is no room for this snapshot: {problem}; {advice}"),
    ))
}

impl SnapshotStore {
    /// `dir` is the coordinator's.
    pub fn open(dir: &Path) -> io::Result<SnapshotStore> {
        let (dir, mut archives) = (dir.join(DIR), BTreeMap::new());
        files::create_dir(&dir)?;
        for item in fs::read_dir(&dir)? {
            let item = item?;
            if let Some(name) = SnapshotName::parse(item.file_name().as_encoded_bytes()) {
                let (size, used) = (item.metadata()?.len(), Instant::now());
                archives.insert(name, Archive { size, is_whole: true, used, writing: Arc::default() });
            } else if item.path().extension().is_some_and(|extension| extension == PARTIAL) {
                fs::remove_file(item.path())?;
            }
        }
        Ok(SnapshotStore { dir, archives: Mutex::new(archives) })
    }

    fn path(&self, name: SnapshotName) -> PathBuf {
        self.dir.join(name.to_string())
    }

    /// Whether it is here. It then stays for a while, even if no job needs it.
    pub fn keep(&self, name: SnapshotName) -> bool {
        lock(&self.archives).get_mut(&name).is_some_and(|archive| {
            archive.used = Instant::now();
            archive.is_whole
        })
    }

    pub fn names(&self) -> Vec<SnapshotName> {
        lock(&self.archives).iter().filter(|(_, archive)| archive.is_whole).map(|(&name, _)| name).collect()
    }

    /// Counts an upload against its owner's limit, from its first call on.
    pub fn admit(&self, name: SnapshotName, size: u64) -> Result<(), Refusal> {
        let mut archives = lock(&self.archives);
        if !archives.contains_key(&name) {
            check_quota(archives.iter().map(|(name, archive)| (name.owner, archive.size)), name.owner, size)?;
            archives.insert(
                name,
                Archive { size, is_whole: false, used: Instant::now(), writing: Arc::default() },
            );
        }
        Ok(())
    }

    fn check_disk(&self, bytes: u64) -> io::Result<()> {
        let disk = nix::sys::statvfs::statvfs(&self.dir)?;
        let reserve = RESERVE.min(disk.blocks() * disk.fragment_size() / 10);
        match disk.blocks_available() * disk.fragment_size() >= reserve + bytes {
            true => Ok(()),
            false => Err(io::Error::other("its disk is nearly full")),
        }
    }

    /// Takes `data` if it is the next part. A repeated or an early one changes nothing.
    pub fn append(
        &self,
        name: SnapshotName,
        size: u64,
        offset: u64,
        data: &[u8],
    ) -> Result<Progress, Refusal> {
        let new = || Archive { size, is_whole: false, used: Instant::now(), writing: Arc::default() };
        let (writing, known_size) = {
            let mut archives = lock(&self.archives);
            let archive = archives.entry(name).or_insert_with(new);
            (archive.writing.clone(), archive.size)
        };
        let _writing = lock(&writing);
        if self.keep(name) {
            return Ok(Progress::Whole);
        }
        let (path, partial) = (self.path(name), self.path(name).with_extension(PARTIAL));
        let is_sound = || -> io::Result<Option<Progress>> {
            let file = files::private().open(&partial)?;
            let mut received = file.metadata()?.len();
            if offset == received {
                self.check_disk(size.saturating_sub(received))?;
                file.write_all_at(data, offset)?;
                // Part by part, or Raft's next sync could wait for the whole archive.
                file.sync_data()?;
                received += data.len() as u64;
            }
            if received < size {
                return Ok(Some(Progress::Received(received)));
            }
            if !has_digest(&partial, &name.sha256)? {
                return Ok(None);
            }
            fs::rename(&partial, &path).and_then(|()| files::sync(&self.dir)).map(|()| Some(Progress::Whole))
        };
        let progress = if size == known_size { is_sound().map_err(failed) } else { Ok(None) };
        let progress = progress.and_then(|progress| {
            Ok(progress.ok_or_else(|| {
                Invalid::new("snapshot", "does not have the size and the SHA-256 that were given")
            })?)
        });
        match progress {
            Ok(Progress::Whole) => {
                drop(lock(&self.archives).insert(name, Archive { is_whole: true, ..new() }))
            }
            Ok(Progress::Received(_)) => {}
            Err(_) => self.remove_if(name, |_| true),
        }
        progress
    }

    /// The part at `offset`, and the size of the whole. `None` if the archive is not here. It is hashed before
    /// its first part leaves, so that a copy that has rotted is replaced from another coordinator.
    pub fn read(&self, name: SnapshotName, offset: u64) -> Option<(Vec<u8>, u64)> {
        let size = lock(&self.archives).get(&name).filter(|archive| archive.is_whole)?.size;
        let (path, length) =
            (self.path(name), size.saturating_sub(offset).min(limits::SNAPSHOT_PART_BYTES as u64));
        let read = || {
            if offset == 0 && !has_digest(&path, &name.sha256)? {
                return Err(io::ErrorKind::InvalidData.into());
            }
            let mut data = vec![0; length as usize];
            File::open(&path)?.read_exact_at(&mut data, offset).map(|()| (data, size))
        };
        let note = |error: &io::Error| {
            tracing::warn!("{} cannot be read: {error}", path.display());
            if matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::NotFound) {
                self.remove_if(name, |_| true);
            }
        };
        read().inspect_err(note).ok()
    }

    fn remove_if(&self, name: SnapshotName, is_due: impl Fn(&Archive) -> bool) {
        let mut archives = lock(&self.archives);
        if archives.get(&name).is_some_and(is_due) {
            archives.remove(&name);
            for path in [self.path(name).with_extension(PARTIAL), self.path(name)] {
                let _absent = fs::remove_file(path);
            }
        }
    }

    /// Removes those that have not been needed for `grace`.
    pub fn sweep(&self, is_needed: impl Fn(SnapshotName) -> bool, grace: Duration) {
        let names: Vec<_> = lock(&self.archives).keys().copied().collect();
        for name in names {
            if is_needed(name) {
                self.keep(name);
            } else {
                self.remove_if(name, |archive| archive.used.elapsed() > grace);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_greedy_user_leaves_room_for_the_next() {
        let (mut there, size) = (Vec::new(), 128 << 20);
        let mut fill = |user: u8| {
            let before = there.len();
            while check_quota(there.iter().copied(), [user; 16], size).is_ok() {
                there.push(([user; 16], size));
            }
            there.len() - before
        };
        assert_eq!([0, 1, 2, 3, 4, 5, 6, 7, 8, 9].map(&mut fill), [16, 16, 16, 16, 16, 16, 16, 8, 4, 2]);
    }
}
