//! Fetches jobs' snapshots from the cluster, and keeps each for a while, so that an array fetches its own once.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant, SystemTime};

use ring::digest::{Context, SHA256};
use tokio::sync::{Semaphore, watch};

use super::check_runner::called_off;
use crate::client::{self, Client};
use crate::config::files::{self, Draft};
use crate::model::RefusalKind;
use crate::shim::record::{Blame, Ending};
use crate::shim::{Desire, log};
use crate::wire::{SnapshotName, api};

const DIR: &str = "code";
/// An archive goes once no job has asked for it for this long, or for a minute if there are too many.
const KEPT: Duration = Duration::from_secs(600);
const KEPT_BYTES: u64 = 1 << 30;
const TIDY_EVERY: Duration = Duration::from_secs(60);
/// The job is requeued once the cluster has sent nothing for this long.
const PATIENCE: Duration = Duration::from_secs(600);
/// So that no report waits behind many of them.
const PARTS_AT_ONCE: usize = 4;

pub struct Snapshots {
    dir: PathBuf,
    node: String,
    client: Client,
    fetching: Semaphore,
    /// Held while that snapshot is fetched.
    turns: Mutex<BTreeMap<SnapshotName, Weak<tokio::sync::Mutex<()>>>>,
}

pub fn archive_in(agent_dir: &Path, snapshot: &api::LaunchSnapshot) -> PathBuf {
    agent_dir.join(DIR).join(&snapshot.name)
}

async fn aside<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, Ending> {
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|error| Err(error.into()))
        .map_err(Ending::node_fault)
}

fn tidy(dir: &Path) -> io::Result<()> {
    let aged = |item: fs::DirEntry| {
        let file = item.metadata().ok()?;
        Some((file.modified().ok()?.elapsed().unwrap_or_default(), file.len(), item.path()))
    };
    let (mut all, mut bytes): (Vec<_>, _) = (fs::read_dir(dir)?.flatten().filter_map(aged).collect(), 0);
    all.sort();
    for (age, size, path) in all {
        bytes += size;
        if age > if bytes > KEPT_BYTES { TIDY_EVERY } else { KEPT } {
            let _absent = fs::remove_file(path);
        }
    }
    Ok(())
}

impl Snapshots {
    pub fn new(agent_dir: &Path, node: &str, client: Client) -> Snapshots {
        Snapshots {
            dir: agent_dir.join(DIR),
            node: node.into(),
            client,
            fetching: Semaphore::new(PARTS_AT_ONCE),
            turns: Mutex::default(),
        }
    }

    pub async fn tidy_forever(self: Arc<Self>) {
        loop {
            let dir = self.dir.clone();
            let _there_has_been_none = aside(move || tidy(&dir)).await;
            tokio::time::sleep(TIDY_EVERY).await;
        }
    }

    fn turn(&self, name: SnapshotName) -> Arc<tokio::sync::Mutex<()>> {
        let mut turns = self.turns.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(&name).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(name, Arc::downgrade(&turn));
        turn
    }

    /// Returns once the job's archive is here, if it has one. It then stays for at least a minute.
    pub async fn fetch(
        &self,
        launch: &api::Launch,
        desires: &mut watch::Receiver<Desire>,
    ) -> Result<(), Ending> {
        let Some(snapshot) = &launch.snapshot else { return Ok(()) };
        tokio::select! {
            fetched = self.download(launch.id, snapshot) => fetched,
            _ = desires.wait_for(|desire| desire.notice || desire.kill) => Err(called_off()),
        }
    }

    async fn download(&self, job: u64, snapshot: &api::LaunchSnapshot) -> Result<(), Ending> {
        let name = SnapshotName::parse(snapshot.name.as_bytes());
        let name = name
            .ok_or_else(|| Ending::new(Blame::Job, "its snapshot has a name that this agent cannot read"))?;
        let (turn, path) = (self.turn(name), self.dir.join(&snapshot.name));
        let _turn = turn.lock().await;
        if File::open(&path).and_then(|file| file.set_modified(SystemTime::now())).is_ok() {
            return Ok(());
        }
        let create = move || files::create_dir(files::parent(&path)).and_then(|()| Draft::of(&path));
        let (mut draft, mut hash, mut offset) = (aside(create).await?, Context::new(&SHA256), 0);
        loop {
            let api::SnapshotPart { data, is_last } = self.part(job, offset).await?;
            hash.update(&data);
            offset += data.len() as u64;
            draft = aside(move || match log::room(draft.path())? {
                (free, reserve) if free < reserve => {
                    Err(io::Error::other("the disk has no room for its snapshot"))
                }
                _ => draft.file.write_all(&data).map(|()| draft),
            })
            .await?;
            if is_last {
                break;
            }
        }
        if hash.finish().as_ref() != name.sha256 {
            return Err(Ending::new(Blame::Node, "a job's snapshot was damaged when it came"));
        }
        aside(move || draft.publish()).await
    }

    async fn part(&self, id: u64, offset: u64) -> Result<api::SnapshotPart, Ending> {
        let (call, started) =
            (api::FetchSnapshotRequest { node: self.node.clone(), id, offset }, Instant::now());
        loop {
            let _fetching = self.fetching.acquire().await;
            match self.client.fetch_snapshot(call.clone()).await {
                Ok(part) => return Ok(part),
                Err(client::Error::Unreachable { .. }) if started.elapsed() < PATIENCE => {}
                Err(error) if error.refusal() == Some(RefusalKind::NotFound) => {
                    return Err(Ending::new(Blame::Job, error));
                }
                Err(error) => {
                    return Err(Ending::new(
                        Blame::Loss,
                        format!("was not started: its snapshot cannot be fetched: {error}"),
                    ));
                }
            }
        }
    }
}
