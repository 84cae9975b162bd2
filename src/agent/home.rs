//! The agent's directory: `agent.json`, `attempts/TOKEN` for each attempt that the ledger may still
//! need to hear of, and `logs/TOKEN` for the latest that are over. Beside them lie the files of `stored`.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use prost::Message;
use serde::{Deserialize, Serialize};

use super::jobs::kept_logs::{Excess, KeptLogs};
use crate::config::files::{self, at};
use crate::config::{Trust, random_number};
use crate::model::{AttemptIdentity, FencingToken, limits};
use crate::shim::{SOCKET, log, record};
use crate::wire::{self, api};

pub const IDENTITY: &str = "agent.json";
/// In an attempt's directory: an encoded `Launch`, without its program. It stays with the log, and says whose that is.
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
    /// Names the cluster, whatever its CA is by now.
    pub cluster: String,
    /// Rises with each start. Its low bits are random, to tell apart two copies of one directory.
    pub run: u64,
    kept: KeptLogs,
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
    pub fn attempt(&self, token: FencingToken) -> PathBuf {
        self.0.join(format!("attempts/{token}"))
    }

    pub fn log(&self, token: FencingToken) -> PathBuf {
        self.0.join(format!("logs/{token}"))
    }

    pub fn find(&self, token: FencingToken) -> io::Result<Place> {
        File::open(self.attempt(token)).or_else(|_| File::open(self.log(token))).map(Place)
    }
}

/// `None` if an older agent started the attempt in `dir`, or put its log there.
pub fn launch_in(dir: &Path) -> Option<api::Launch> {
    api::Launch::decode(fs::read(dir.join(LAUNCH)).ok()?.as_slice()).ok()
}

pub fn identity_in(dir: &Path) -> Option<AttemptIdentity> {
    launch_in(dir).as_ref().map(wire::identity_of_launch)
}

fn tokens_in(dir: &Path) -> io::Result<Vec<FencingToken>> {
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

fn identify(dir: &Path, trust: &Trust, node: &str) -> io::Result<Identity> {
    let path = dir.join(IDENTITY);
    let refuse = |why: String| Err(io::Error::other(format!("{} {why}", path.display())));
    let text = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && !dir.join("attempts").exists() => {
            return Ok(Identity {
                format: record::FORMAT,
                id: random_number(),
                cluster: trust.lineage().into(),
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
        Ok(known) if !trust.is_of(&known.cluster) => {
            refuse("is of another cluster; choose another --dir".into())
        }
        Ok(known) if known.node != node => {
            refuse(format!("is of node {0}; give --name {0}, or choose another --dir", known.node))
        }
        Ok(known) => Ok(known),
    }
}

impl Home {
    pub fn open(dir: &Path, trust: &Trust, node: &str, most_bytes: u64) -> io::Result<Home> {
        if !dir.exists() {
            files::create_dir(dir)?;
        }
        let (dir, lock) = (std::path::absolute(dir)?, files::lock(dir)?);
        let mut identity = identify(&dir, trust, node)?;
        identity.starts += 1;
        let _absent = fs::remove_file(dir.join(super::READY_FILE));
        files::write(&dir.join(IDENTITY), serde_json::to_vec(&identity)?)?;
        files::create_dir(&dir.join("attempts"))?;
        files::create_dir(&dir.join("logs"))?;
        let (run, paths) = (identity.starts << 20 | random_number() >> 44, Paths(dir));
        let mut home = Home {
            paths,
            id: identity.id,
            cluster: identity.cluster,
            run,
            kept: KeptLogs::default(),
            most_bytes,
            lock,
        };
        tokens_in(&home.dir().join("logs"))?.into_iter().for_each(|token| home.count_log(token));
        Ok(home)
    }

    /// The logs whose owner was not recorded count as those of one account.
    fn count_log(&mut self, token: FencingToken) {
        let log = self.paths.log(token);
        self.kept.add(&launch_in(&log).unwrap_or_default().run_as, token, size_of_dir(&log));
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

    pub fn attempts(&self) -> io::Result<Vec<FencingToken>> {
        tokens_in(&self.dir().join("attempts"))
    }

    pub fn retired(&self) -> impl Iterator<Item = FencingToken> {
        self.kept.tokens().take(limits::KEPT_ATTEMPTS)
    }

    /// Keeps only the attempt's log, and deletes others beyond the limits.
    pub fn retire(&mut self, token: FencingToken, launch: Option<&api::Launch>) {
        let log = self.paths.log(token);
        if log.exists() && !self.paths.attempt(token).exists() {
            return;
        }
        // In one step, so that a crash cannot leave an attempt that looks as if it had never run.
        let _never_started = fs::rename(self.paths.attempt(token), &log).or_else(|_| fs::create_dir(&log));
        for name in [record::FILE, SOCKET, crate::shim::progress::ACTIVITY_FILE] {
            let _absent = fs::remove_file(log.join(name));
        }
        if let Some(launch) = launch.filter(|_| !log.join(LAUNCH).exists()) {
            let _it_has_no_output = fs::write(log.join(LAUNCH), launch.encode_to_vec());
        }
        self.count_log(token);
        self.prune(Excess::Logs, Some(token), |home| home.kept.count > limits::KEPT_ATTEMPTS);
        self.prune(Excess::Bytes, Some(token), |home| home.kept.bytes > home.most_bytes);
    }

    pub fn delete_log(&mut self, token: FencingToken) {
        let _absent = fs::remove_dir_all(self.paths.log(token));
        self.kept.remove(token);
    }

    /// On a disk that is nearly full, deletes logs, unless they are too small to be the cause.
    pub fn make_room(&mut self) {
        let is_cause = |home: &Home, (free, reserve)| free < 2 * reserve && home.kept.bytes > reserve;
        self.prune(Excess::Bytes, None, |home| log::room(home.dir()).is_ok_and(|room| is_cause(home, room)));
    }

    /// How much more of the disk logs may use.
    pub fn free_for_logs(&self) -> u64 {
        log::room(self.dir()).map_or(0, |(free, reserve)| free.saturating_sub(reserve))
    }

    /// Whether an attempt's record can be written, if not its output.
    pub fn has_room(&self) -> bool {
        log::room(self.dir()).is_ok_and(|(free, reserve)| free >= reserve / 4)
    }

    /// If the turn comes to `spared`, the limit is passed by that one log, rather than have others pay for it.
    fn prune(&mut self, excess: Excess, spared: Option<FencingToken>, is_needed: impl Fn(&Home) -> bool) {
        while is_needed(self)
            && let Some(token) = self.kept.first_to_go(excess).filter(|&token| Some(token) != spared)
        {
            self.delete_log(token);
        }
    }
}
