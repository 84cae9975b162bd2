//! Starts an attempt's shim, or adopts it, and follows it until the attempt's record has an ending.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{self, UnixListener};
use std::time::Duration;

use prost::Message;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::watch;

use crate::agent::home::{LAUNCH, Paths, Place, launch_in};
use crate::config::files::{self, at};
use crate::model::FencingToken;
use crate::shim::fork::server::ForkServer;
use crate::shim::progress::{self, Update};
use crate::shim::record::{self, Blame, Ending, Record};
use crate::shim::{Desire, Order, Plan, SOCKET};
use crate::wire::api;

const MAX_PAUSE: Duration = Duration::from_secs(1);
/// Enough for a usual update in one read.
const UPDATE_BYTES: usize = 256;

pub struct Shim {
    place: Place,
    /// To a shim that has just been started, with its first order.
    first: Option<(UnixStream, Order)>,
}

/// The attempt's record, locked, unless its shim is alive.
pub fn abandoned_record(place: &Place) -> io::Result<Option<File>> {
    let file = File::options().read(true).write(true).open(place.path().join(record::FILE))?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(fs::TryLockError::WouldBlock) => Ok(None),
        Err(fs::TryLockError::Error(error)) => Err(error),
    }
}

pub fn record(paths: &Paths, token: FencingToken) -> Option<Record> {
    Record::read(&File::open(paths.attempt(token).join(record::FILE)).ok()?).ok()
}

/// `None` if an older agent started it.
pub fn launch(paths: &Paths, token: FencingToken) -> Option<api::Launch> {
    launch_in(&paths.attempt(token)).filter(|launch| launch.token == token)
}

pub async fn send(stream: &mut (impl tokio::io::AsyncWrite + Unpin), order: &Order) -> io::Result<()> {
    stream.write_all((serde_json::to_string(order)? + "\n").as_bytes()).await
}

/// Nothing here waits, so no errand can connect before the agent has.
fn spawn(place: &Place, locked: File) -> io::Result<UnixStream> {
    let socket = place.path().join(SOCKET);
    let _absent = fs::remove_file(&socket);
    let listener = UnixListener::bind(&socket)?;
    let stream = net::UnixStream::connect(&socket)?;
    ForkServer::get().start_shim(listener, locked, &place.0)?;
    stream.set_nonblocking(true)?;
    UnixStream::from_std(stream)
}

impl Shim {
    /// `launch` is kept for the next run of the agent, which must know the attempt's GPUs before it
    /// has heard from the cluster.
    pub fn start(paths: &Paths, launch: &api::Launch, plan: Plan) -> io::Result<Shim> {
        let (token, dir) = (launch.token, paths.attempt(launch.token));
        fs::DirBuilder::new().mode(0o700).create(&dir).map_err(at(&dir))?;
        let kept = files::private().open(dir.join(LAUNCH));
        kept.and_then(|mut file| io::Write::write_all(&mut file, &launch.encode_to_vec()))
            .map_err(at(&dir))?;
        let (place, file) = (paths.find(token)?, files::private().read(true).open(dir.join(record::FILE))?);
        file.lock()?;
        Record::blank().write(&file).map_err(at(&dir))?;
        Ok(Shim { first: Some((spawn(&place, file)?, Order::Start(Box::new(plan)))), place })
    }

    /// `None` if an earlier run of the agent died before anything of the attempt ran, which leaves no trace.
    pub fn adopt(paths: &Paths, token: FencingToken) -> io::Result<Option<Shim>> {
        let place = paths.find(token)?;
        let has_run = match abandoned_record(&place) {
            Ok(None) => true,
            Ok(Some(file)) => {
                file.metadata()?.len() > 0 && !Record::read(&file).is_ok_and(|it| it.footprint.is_none())
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => false,
            Err(error) => return Err(error),
        };
        if !has_run {
            fs::remove_dir_all(paths.attempt(token))?;
        }
        Ok(has_run.then_some(Shim { place, first: None }))
    }

    /// Passes on each change of `desires`, and returns once none of the attempt's processes is left.
    /// `on_activity` gets what the shim of a watched attempt has seen, and whether that is news.
    pub async fn follow(
        mut self,
        mut desires: watch::Receiver<Desire>,
        on_activity: impl Fn(api::Activity, bool),
    ) -> Ending {
        let mut pause = Duration::from_millis(1);
        loop {
            let _closed = self.converse(&mut desires, &on_activity).await;
            match self.ending() {
                Ok(Some(ending)) => {
                    progress::last_activity(&self.place.path())
                        .into_iter()
                        .for_each(|it| on_activity(it, false));
                    return ending;
                }
                Ok(None) => {}
                // Its shim sees that too, and kills the job.
                Err(error) if error.kind() == io::ErrorKind::NotFound && self.is_deaf().await => {
                    return Ending::new(Blame::Loss, "its record was deleted");
                }
                Err(error) => tracing::warn!("an attempt cannot be followed, and stays charged: {error}"),
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(MAX_PAUSE);
        }
    }

    async fn is_deaf(&self) -> bool {
        UnixStream::connect(self.place.path().join(SOCKET)).await.is_err()
    }

    async fn converse(
        &mut self,
        desires: &mut watch::Receiver<Desire>,
        on_activity: &impl Fn(api::Activity, bool),
    ) -> io::Result<()> {
        let mut stream = match self.first.take() {
            Some((mut stream, order)) => send(&mut stream, &order).await.map(|()| stream)?,
            None => UnixStream::connect(self.place.path().join(SOCKET)).await?,
        };
        let (updates, mut orders) = stream.split();
        let mut updates = BufReader::with_capacity(UPDATE_BYTES, updates).lines();
        desires.mark_changed();
        loop {
            tokio::select! {
                biased;
                Ok(()) = desires.changed() => {
                    let desire = desires.borrow_and_update().clone();
                    send(&mut orders, &Order::Desire(desire)).await?;
                }
                line = updates.next_line() => {
                    let Some(line) = line? else { return Ok(()) };
                    let update: Update = serde_json::from_str(&line)?;
                    on_activity(api::Activity::decode(update.activity.0.as_slice())?, update.is_news);
                }
            }
        }
    }

    /// If the shim was killed before it could write one, another is started to clear up after it.
    fn ending(&mut self) -> io::Result<Option<Ending>> {
        let Some(file) = abandoned_record(&self.place)? else { return Ok(None) };
        Ok(match Record::read(&file) {
            Ok(Record { ending: Some(ending), .. }) => Some(ending),
            Ok(Record { footprint: None, .. }) => {
                Some(Ending::new(Blame::Node, "a job's shim died as it started"))
            }
            Ok(_) => {
                self.first = Some((spawn(&self.place, file)?, Order::Sweep));
                None
            }
            // Only a power cut tears a record.
            Err(_) => Some(Ending::new(Blame::Loss, "its node was restarted")),
        })
    }
}
