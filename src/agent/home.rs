//! The agent's directory: `agent.json`, `attempts/TOKEN` for each attempt that the ledger may still
//! need to hear of, and `logs/TOKEN` for the latest that are over. Beside them lie the files of `stored`.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::config::files::{self, at};
use crate::config::random_number;
use crate::model::{Token, limits};
use crate::shim::{SOCKET, log, record};

pub const IDENTITY: &str = "agent.json";
/// In an attempt's directory: an encoded `Launch`, without its program.
pub const LAUNCH: &str = "launch";

#[derive(Serialize, Deserialize)]
struct Identity {
    format: u32,
    id: u64,
    cluster: String,
    node: String,
    starts: u64,
}

pub struct Home {
    pub paths: Paths,
    pub id: u64,
    /// Rises with each start. Its low bits are random, to tell apart two copies of one directory.
    pub run: u64,
    /// With their sizes, oldest first.
    kept: VecDeque<(Token, u64)>,
    kept_bytes: u64,
    most_bytes: u64,
    lock: File,
}

#[derive(Clone)]
pub struct Paths(PathBuf);

/// An attempt's directory, wherever it moves, by a path that is short enough for a socket.
pub struct Place(pub File);

impl Place {
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}

impl Paths {
    pub fn attempt(&self, token: Token) -> PathBuf {
        self.0.join(format!("attempts/{token}"))
    }

    pub fn log(&self, token: Token) -> PathBuf {
        self.0.join(format!("logs/{token}"))
    }

    pub fn find(&self, token: Token) -> io::Result<Place> {
        File::open(self.attempt(token)).or_else(|_| File::open(self.log(token))).map(Place)
    }
}

fn tokens_in(dir: &Path) -> io::Result<Vec<Token>> {
    let items = fs::read_dir(dir).map_err(at(dir))?.flatten();
    let mut tokens: Vec<_> = items.filter_map(|item| item.file_name().to_str()?.parse().ok()).collect();
    tokens.sort_unstable();
    Ok(tokens)
}

fn size_of_dir(dir: &Path) -> u64 {
    fs::read_dir(dir)
        .into_iter()
        .flatten()
        .filter_map(|item| Some(item.ok()?.metadata().ok()?.blocks() * 512))
        .sum()
}

fn identify(dir: &Path, cluster: &str, node: &str) -> io::Result<Identity> {
    let path = dir.join(IDENTITY);
    let refuse = |why: String| Err(io::Error::other(format!("{} {why}", path.display())));
    let text = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && !dir.join("attempts").exists() => {
            return Ok(Identity {
                format: record::FORMAT,
                id: random_number(),
                cluster: cluster.into(),
                node: node.into(),
                starts: 0,
            });
        }
        text => text.map_err(at(&path))?,
    };
    let format = serde_json::from_slice::<serde_json::Value>(&text).ok().and_then(|it| it["format"].as_u64());
    match serde_json::from_slice::<Identity>(&text) {
        _ if format > Some(record::FORMAT.into()) => refuse("is in a newer format; upgrade gpulease".into()),
        Err(error) => {
            refuse(format!("is damaged ({error}); delete its directory, which kills the node's jobs"))
        }
        Ok(known) if known.cluster != cluster => refuse("is of another cluster; choose another --dir".into()),
        Ok(known) if known.node != node => {
            refuse(format!("is of node {0}; give --name {0}, or choose another --dir", known.node))
        }
        Ok(known) => Ok(known),
    }
}

impl Home {
    pub fn open(dir: &Path, cluster: &str, node: &str, most_bytes: u64) -> io::Result<Home> {
        if !dir.exists() {
            files::create_dir(dir)?;
        }
        let (dir, lock) = (std::path::absolute(dir)?, files::lock(dir)?);
        let mut identity = identify(&dir, cluster, node)?;
        identity.starts += 1;
        let _absent = fs::remove_file(dir.join(super::READY_FILE));
        files::write(&dir.join(IDENTITY), serde_json::to_vec(&identity)?)?;
        files::create_dir(&dir.join("attempts"))?;
        files::create_dir(&dir.join("logs"))?;
        let (run, paths) = (identity.starts << 20 | random_number() >> 44, Paths(dir));
        let kept: VecDeque<_> = tokens_in(&paths.0.join("logs"))?
            .into_iter()
            .map(|it| (it, size_of_dir(&paths.log(it))))
            .collect();
        let kept_bytes = kept.iter().map(|(_, bytes)| bytes).sum();
        Ok(Home { paths, id: identity.id, run, kept, kept_bytes, most_bytes, lock })
    }

    pub fn dir(&self) -> &Path {
        &self.paths.0
    }

    /// Fails once the directory is gone, and with it the agent's right to its node.
    pub fn check(&self) -> io::Result<()> {
        match self.lock.metadata()?.nlink() {
            0 => Err(io::Error::other(format!("{} was deleted", self.dir().display()))),
            _ => Ok(()),
        }
    }

    pub fn attempts(&self) -> io::Result<Vec<Token>> {
        tokens_in(&self.dir().join("attempts"))
    }

    pub fn retired(&self) -> impl Iterator<Item = Token> {
        self.kept.iter().rev().take(limits::KEPT_ATTEMPTS).map(|&(token, _)| token)
    }

    /// Keeps only the attempt's log, and deletes the oldest beyond the limits.
    pub fn retire(&mut self, token: Token) {
        let log = self.paths.log(token);
        if log.exists() && !self.paths.attempt(token).exists() {
            return;
        }
        // In one step, so that a crash cannot leave an attempt that looks as if it had never run.
        let _never_started = fs::rename(self.paths.attempt(token), &log).or_else(|_| fs::create_dir(&log));
        for name in [record::FILE, SOCKET, LAUNCH] {
            let _absent = fs::remove_file(log.join(name));
        }
        let bytes = size_of_dir(&log);
        self.kept.push_back((token, bytes));
        self.kept_bytes += bytes;
        self.prune(1, |home| home.kept.len() > limits::KEPT_ATTEMPTS || home.kept_bytes > home.most_bytes);
    }

    /// On a disk that is nearly full, deletes the oldest logs, unless they are too small to be the cause.
    pub fn make_room(&mut self) {
        let is_cause = |home: &Home, (free, reserve)| free < 2 * reserve && home.kept_bytes > reserve;
        self.prune(0, |home| log::room(home.dir()).is_ok_and(|room| is_cause(home, room)));
    }

    /// Whether an attempt's record can be written, if not its output.
    pub fn has_room(&self) -> bool {
        log::room(self.dir()).is_ok_and(|(free, reserve)| free >= reserve / 4)
    }

    fn prune(&mut self, spared: usize, is_needed: impl Fn(&Home) -> bool) {
        while self.kept.len() > spared
            && is_needed(self)
            && let Some((oldest, bytes)) = self.kept.pop_front()
        {
            let _absent = fs::remove_dir_all(self.paths.log(oldest));
            self.kept_bytes -= bytes;
        }
    }
}
