//! Packs a directory for `--snapshot`. Equal files give an equal archive, so the cluster keeps one copy.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use tar::{EntryType, Header};

use crate::cli::failure::Failure;
use crate::config::files::at;
use crate::model::{Mib, limits};
use crate::wire::RUNS_DIR;

const ADVICE: &str = "list what the job does not need in .gitignore, and reach data by its absolute path";

fn unreadable(error: impl std::fmt::Display) -> Failure {
    Failure::usage(format!("the snapshot cannot be made: {error}; {ADVICE}"))
}

/// The files, links and directories that git would not ignore, in order.
fn list(root: &Path) -> Result<Vec<(PathBuf, Metadata)>, Failure> {
    let mut walk = ignore::WalkBuilder::new(root);
    // Within a repository, the rules of the directories above that repository must not count.
    let is_in_repository = root.ancestors().any(|dir| dir.join(".git").exists());
    walk.hidden(false).ignore(false).require_git(is_in_repository).parents(is_in_repository);
    walk.sort_by_file_name(Ord::cmp)
        .filter_entry(|entry| ![".git", RUNS_DIR].iter().any(|name| entry.file_name() == *name));
    let mut entries = Vec::new();
    for entry in walk.build() {
        let entry = entry.map_err(unreadable)?;
        let metadata = entry.metadata().map_err(unreadable)?;
        if entry.depth() > 0 && (metadata.is_file() || metadata.is_dir() || metadata.is_symlink()) {
            entries.push((entry.into_path(), metadata));
        }
        if entries.len() > limits::SNAPSHOT_FILES {
            let most = limits::SNAPSHOT_FILES;
            return Err(unreadable(format!("{} has over {most} files and directories", root.display())));
        }
    }
    Ok(entries)
}

fn check_size(root: &Path, entries: &[(PathBuf, Metadata)]) -> Result<(), Failure> {
    let files = || entries.iter().filter(|(_, metadata)| metadata.is_file());
    let (total, mib) = (files().map(|(_, file)| file.len()).sum(), |bytes: u64| Mib(bytes.div_ceil(1 << 20)));
    match files().max_by_key(|(_, file)| file.len()) {
        None => Err(Failure::usage(format!(
            "{} has no file for a snapshot that git would not ignore",
            root.display()
        ))),
        Some((path, largest)) if total > limits::SNAPSHOT_BYTES => Err(unreadable(format!(
            "its files have {}, and the limit is {}; the largest is {}, with {}",
            mib(total),
            mib(limits::SNAPSHOT_BYTES),
            path.display(),
            mib(largest.len())
        ))),
        Some(_) => Ok(()),
    }
}

fn append(
    archive: &mut tar::Builder<impl io::Write>,
    name: &Path,
    path: &Path,
    metadata: &Metadata,
) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_mode(if metadata.permissions().mode() & 0o100 == 0 { 0o644 } else { 0o755 });
    header.set_size(0);
    if metadata.is_symlink() {
        header.set_entry_type(EntryType::Symlink);
        return archive.append_link(&mut header, name, fs::read_link(path)?);
    }
    // It is read whole first, since its size may have changed.
    let data = if metadata.is_dir() { Vec::new() } else { fs::read(path)? };
    header.set_entry_type(if metadata.is_dir() { EntryType::Directory } else { EntryType::Regular });
    header.set_size(data.len() as u64);
    archive.append_data(&mut header, name, &data[..])
}

pub fn pack(root: &Path) -> Result<Vec<u8>, Failure> {
    let entries = list(root)?;
    check_size(root, &entries)?;
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    for (path, metadata) in &entries {
        let name = path.strip_prefix(root).map_err(unreadable)?;
        append(&mut archive, name, path, metadata).map_err(at(path)).map_err(unreadable)?;
    }
    archive.into_inner().and_then(GzEncoder::finish).map_err(unreadable)
}
