//! The limit: a Raft write that nobody has sent and that decides nothing. It has the coordinators' own
//! log, syncs and TLS. The leader runs in this process, so that it can be written to directly.

use std::sync::Arc;
use std::time::Duration;

use gpulease::bench::{Figures, measure};
use gpulease::local::{self, Port};
use gpulease::model::{Batch, FORMAT, Proposal, Span};
use gpulease::raft::{Member, Payload, Threads};
use gpulease::{Client, server};
use tempfile::TempDir;

use crate::Result;
use crate::soak::Coordinator;

pub struct Bare {
    threads: Threads,
    member: Arc<Member>,
    client: Client,
    _rest: ([Coordinator; 2], [Port; 3], TempDir),
}

impl Bare {
    pub async fn start() -> Result<Bare> {
        let (dir, ports) = (crate::scratch()?, [Port::reserve(0)?, Port::reserve(0)?, Port::reserve(0)?]);
        let client = Client::new(&local::create(dir.path(), &ports.each_ref().map(Port::number))?)?;
        let [own, second, third] = [1, 2, 3].map(|id| local::coordinator_dir(dir.path(), id));
        let followers = [Coordinator::start(second)?, Coordinator::start(third)?];
        let threads = Threads::from(server::runtime()?);
        let serve = async move {
            let started = server::start(&own, FORMAT).await?;
            let member = started.member();
            tokio::spawn(started.run());
            std::io::Result::Ok(member)
        };
        let member = threads.handle.spawn(serve).await??;
        Ok(Bare { threads, member, client, _rest: (followers, ports, dir) })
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
        Ok(self.threads.handle.spawn(measure(writers, duration, write)).await??)
    }
}
