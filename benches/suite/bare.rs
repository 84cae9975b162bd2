//! The limit: a Raft write that nobody has sent and that decides nothing. It has the coordinators' own
//! log, syncs and TLS. The leader runs in this process, so that it can be written to directly.

use std::sync::Arc;
use std::time::Duration;

use gpulease::bench::{Figures, measure};
use gpulease::local::{self, Port};
use gpulease::model::{Batch, FORMAT, Proposal, Span};
use gpulease::raft::{Member, Payload};
use gpulease::{Client, server};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::Result;
use crate::soak::Coordinator;

pub struct Bare {
    runtime: Leading,
    member: Arc<Member>,
    client: Client,
    _rest: ([Coordinator; 2], [Port; 3], TempDir),
}

/// A runtime cannot be dropped inside another.
struct Leading(Option<Runtime>);

impl Drop for Leading {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Leading {
    async fn run<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> Result<T> {
        Ok(self.0.as_ref().ok_or("it has stopped")?.spawn(work).await?)
    }
}

impl Bare {
    pub async fn start() -> Result<Bare> {
        let (dir, ports) = (crate::scratch()?, [Port::reserve(0)?, Port::reserve(0)?, Port::reserve(0)?]);
        let client = Client::new(&local::create(dir.path(), &ports.each_ref().map(Port::number))?)?;
        let [own, second, third] = [1, 2, 3].map(|id| local::coordinator_dir(dir.path(), id));
        let followers = [Coordinator::start(second)?, Coordinator::start(third)?];
        let runtime = Leading(Some(server::runtime()?));
        let serve = async move {
            let started = server::start(&own, FORMAT).await?;
            let member = started.member();
            tokio::spawn(started.run());
            std::io::Result::Ok(member)
        };
        let member = runtime.run(serve).await??;
        Ok(Bare { runtime, member, client, _rest: (followers, ports, dir) })
    }

    /// Each write is an entry of its own.
    pub async fn bench(&self, writers: u32, duration: Duration) -> Result<Figures> {
        self.client.transfer_leader(1).await?;
        // The ledger passes over a batch from a past epoch.
        let batch = Batch { epoch: 0, sequence: 1, elapsed: Span(0), unix_ms: 0, commands: Vec::new() };
        let (member, payload) = (self.member.clone(), Payload::encode(&Proposal::Batch(batch), FORMAT));
        let write = move |_| {
            let (member, payload) = (member.clone(), payload.clone());
            async move { member.raft.client_write(payload).await.map(drop) }
        };
        Ok(self.runtime.run(measure(writers, duration, write)).await??)
    }
}
