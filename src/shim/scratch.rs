//! An attempt's private directory on a local disk. It has the job's `TMPDIR`, and is removed afterwards.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use nix::unistd::Uid;
use serde::{Deserialize, Serialize};

use super::account::{Account, PATH};
use crate::config::files::at;
use crate::process::children::Children;

const PREFIX: &str = "gl-";
const RANDOM_BYTES: usize = 5;
/// A removal that takes longer goes on beside the next job.
const REMOVAL_WAIT: Duration = Duration::from_secs(5);
/// The same for a job that may restart in place, since all its nodes wait for the last.
const RESTART_WAIT: Duration = Duration::from_millis(100);

/// The directory itself stays the shim's, so the job can put no link in the place of its parts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Scratch(PathBuf);

impl Scratch {
    /// Only names it. The name is short, since Ray and others put sockets there, whose paths may have 107 bytes.
    pub fn within(parent: &Path) -> Scratch {
        Scratch(parent.join(format!("{PREFIX}{}", crate::config::random_hex(RANDOM_BYTES))))
    }

    /// The same path on each of a job's nodes, so that a script can copy files to its `$TMPDIR` on all of them.
    /// `None` if the name is taken, as it is where the nodes share a machine.
    pub fn claim(parent: &Path, key: &str) -> Option<Scratch> {
        let suffix = key.get(..2 * RANDOM_BYTES).filter(|suffix| hex::decode(suffix).is_ok())?;
        let path = parent.join(format!("{PREFIX}{suffix}"));
        fs::DirBuilder::new().mode(0o700).create(&path).ok().map(|()| Scratch(path))
    }

    /// Whether the agent has made it, and no shim has used it.
    fn is_claimed(&self) -> bool {
        let is_untouched = |dir: fs::Metadata| {
            dir.is_dir() && dir.uid() == Uid::effective().as_raw() && dir.mode() & 0o777 == 0o700
        };
        self.0.symlink_metadata().is_ok_and(is_untouched)
    }

    pub fn tmp(&self) -> PathBuf {
        self.0.join("tmp")
    }

    /// Has the registry's login while the image is pulled. No container sees it.
    pub(super) fn login(&self) -> PathBuf {
        self.0.join("login")
    }

    /// Returns a lock, which keeps systemd-tmpfiles from deleting the old files of a long job.
    pub fn create(&self, account: &Account) -> io::Result<File> {
        if !self.is_claimed() {
            fs::DirBuilder::new().mode(0o700).create(&self.0).map_err(at(&self.0))?;
        }
        account.make_private_dir(&self.tmp())?;
        fs::set_permissions(&self.0, fs::Permissions::from_mode(0o711))?;
        let lock = File::open(&self.0)?;
        let _no_locks_on_this_disk = lock.try_lock_shared();
        Ok(lock)
    }

    /// Returns whether it is gone, as it is if the job has left nothing in it.
    pub fn remove_if_empty(&self) -> bool {
        let _not_empty = fs::remove_dir(self.tmp());
        fs::remove_dir(&self.0).is_ok() || !self.0.exists()
    }

    /// What a job has left is removed by `rm`, which copes with any depth and stays out of what is mounted there.
    pub(super) fn remove(&self, children: &Arc<Children>, may_restart: bool) {
        if self.remove_if_empty() {
            return;
        }
        // After a short job, nothing collects children yet.
        if let Ok(pid) = children.collect(|| ()).and_then(|()| children.spawn(self.removal(), || Ok(()))) {
            children.take_exit(pid, if may_restart { RESTART_WAIT } else { REMOVAL_WAIT });
        }
    }

    fn removal(&self) -> Command {
        // Only root can empty a read-only directory, and only root could be misled by a link while it changes modes.
        let script = r#"[ "$(id -u)" = 0 ] || chmod -R u+rwX "$0"; exec rm -rf --one-file-system "$0""#;
        let mut command = Command::new("/bin/sh");
        command.args(["-c", script]).arg(&self.0).env("PATH", PATH).current_dir("/");
        command
    }

    /// Removes those that a crash or a reboot has left in `parent`. It blocks for as long as that takes.
    pub fn remove_abandoned(parent: &Path) {
        let Ok(booted) = procfs::boot_time_secs() else { return };
        let is_abandoned = |item: &fs::DirEntry| {
            let suffix =
                item.file_name().to_str().and_then(|name| hex::decode(name.strip_prefix(PREFIX)?).ok());
            let is_ours_and_old = |dir: fs::Metadata| {
                dir.is_dir() && dir.uid() == Uid::effective().as_raw() && dir.mtime() < booted as i64
            };
            // The lock is for a disk that another machine uses too.
            suffix.is_some_and(|bytes| bytes.len() == RANDOM_BYTES)
                && item.metadata().is_ok_and(is_ours_and_old)
                && File::open(item.path()).is_ok_and(|dir| dir.try_lock().is_ok())
        };
        for item in fs::read_dir(parent).into_iter().flatten().flatten().filter(is_abandoned) {
            let _tried_again_at_the_next_start = Scratch(item.path()).removal().status();
        }
    }
}
