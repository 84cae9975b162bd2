//! Unpacks a job's snapshot into the directory in which the job runs. That directory outlasts the job, with all
//! that the job writes there.
//!
//! The job's own process does this, with the job's account and limits, so an archive can do nothing that its
//! owner could not.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use flate2::bufread::GzDecoder;
use nix::unistd::Uid;
use serde::{Deserialize, Serialize};
use tar::EntryType;

use super::Plan;
use super::account::Account;
use crate::config::{files, random_hex};
use crate::model::limits;

/// For each entry's header, long names and padding.
const ENTRY_BYTES: u64 = 4 << 10;
/// How long a job waits for another of its array or gang that is unpacking, and may be frozen.
const TURN_WAIT: Duration = Duration::from_secs(300);

#[derive(Clone, Serialize, Deserialize)]
pub struct Snapshot {
    /// The agent's file, which only the agent's account can open.
    pub archive: PathBuf,
    /// Of the copy, below the job's directory or else its home.
    pub directory: PathBuf,
}

/// Makes the copy the job's directory.
pub(super) fn move_into_copy(plan: &mut Plan, account: &Account) {
    let Some(snapshot) = &plan.snapshot else { return };
    let copy = plan.directory.as_ref().unwrap_or(&account.home).join(&snapshot.directory);
    // Many Slurm scripts begin by going there.
    for (_, value) in plan.variables.iter_mut().filter(|(name, _)| name == "SLURM_SUBMIT_DIR") {
        *value = copy.to_string_lossy().into();
    }
    plan.directory = Some(copy);
}

fn unpack(archive: File, dir: &Path) -> io::Result<()> {
    let most = limits::SNAPSHOT_BYTES + limits::SNAPSHOT_FILES as u64 * ENTRY_BYTES;
    let mut archive = tar::Archive::new(GzDecoder::new(BufReader::new(archive)).take(most));
    // The archive has no times, and some tools fail on files from 1970.
    archive.set_preserve_mtime(false);
    let (mut bytes, mut written) = (0u64, BTreeSet::new());
    for (count, entry) in archive.entries()?.enumerate() {
        let mut entry = entry?;
        let (path, kind) = (entry.path()?.into_owned(), entry.header().entry_type());
        bytes = bytes.saturating_add(entry.size());
        if bytes > limits::SNAPSHOT_BYTES || count >= limits::SNAPSHOT_FILES {
            return Err(io::Error::other("it is larger than a snapshot may be"));
        }
        if !matches!(kind, EntryType::Regular | EntryType::Directory | EntryType::Symlink) {
            return Err(io::Error::other(format!("{path:?} is no file, directory or symbolic link")));
        }
        let failed = |error| io::Error::other(format!("{path:?}: {}", cause_of(&error)));
        if path.is_absolute() || !entry.unpack_in(dir).map_err(failed)? {
            return Err(io::Error::other(format!("{path:?} leads out of it")));
        }
        let path = dir.join(path);
        written.insert(files::parent(&path).to_owned());
        written.extend((kind == EntryType::Regular).then_some(path));
    }
    // Otherwise an attempt after a power cut could find the copy in its place, with empty files.
    written.iter().try_for_each(|path| files::sync(path))
}

fn cause_of(error: &io::Error) -> String {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}

/// Only saves work: the copy is put in its place in one step, also where the file system has no locks.
fn await_turn(lock: &Path) -> Option<File> {
    let (file, started) = (files::private().open(lock).ok()?, Instant::now());
    while matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock)) && started.elapsed() < TURN_WAIT {
        std::thread::sleep(Duration::from_millis(50));
    }
    Some(file)
}

fn unpack_unless_there(archive: File, copy: &Path) -> io::Result<()> {
    if copy.exists() {
        return Ok(());
    }
    let draft = copy.with_added_extension(format!("partial-{}", random_hex(4)));
    // Private, since the files' own modes are not kept.
    fs::DirBuilder::new().mode(0o700).create(&draft)?;
    let made = unpack(archive, &draft).and_then(|()| fs::rename(&draft, copy));
    let _it_was_renamed = fs::remove_dir_all(&draft);
    if copy.exists() { Ok(()) } else { made }
}

/// Makes `copy`, unless an earlier attempt, or another job of the array or the gang, has made it.
pub(super) fn make_copy(archive: File, copy: &Path) -> io::Result<()> {
    if !copy.exists() {
        let (runs, lock) = (files::parent(copy), copy.with_added_extension("lock"));
        match fs::create_dir(runs) {
            Ok(()) => fs::write(runs.join(".gitignore"), "*\n")?,
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error),
        }
        let _turn = await_turn(&lock);
        let made = unpack_unless_there(archive, copy);
        let _another_has = fs::remove_file(lock);
        made?;
    }
    // Where others can write, they could have put their own code there.
    let (found, own) = (fs::symlink_metadata(copy)?, Uid::effective().as_raw());
    match found.is_dir() && found.uid() == own {
        true => Ok(()),
        false => Err(io::Error::other("it is there already, and is not a directory of the job's account")),
    }
}
