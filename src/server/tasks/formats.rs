//! Asks the other members each second what they can read, and raises the format once all agree.
//!
//! The rise also waits for every agent that is in touch, since an older agent fails the jobs that need the new format.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};

use crate::leader::Call;
use crate::model::{BASE_FORMAT, Format, NodeName, host_list};
use crate::raft::{Lane, blocking, pb};
use crate::server::{Coordinator, Route};

const INTERVAL: Duration = Duration::from_secs(1);
/// That of an agent whose reports name none.
const UNNAMED_FORMAT: u32 = 5;

impl Coordinator {
    fn cluster_format(&self) -> Format {
        self.member.replica.peek(|applied| applied.ledger.format())
    }

    pub(crate) fn note_agents_format(&self, node: &NodeName, format: Option<u32>) {
        if self.cluster_format() < self.member.max_format {
            self.agent_formats.note(node, format.unwrap_or(UNNAMED_FORMAT).into());
        }
    }

    /// Every member reads `format`. `logged` has the nodes that were last named as holding it up.
    async fn raise_unless_agents_are_older(&self, format: Format, logged: &mut String) {
        let awaited = self.agent_formats.below(format.into(), &self.member.replica.applied().ledger);
        if awaited.is_empty() && self.change_itself(Call::Upgrade(format)).await.is_ok() {
            tracing::info!("every coordinator and agent knows format {format}, so the cluster now uses it");
        }
        let older = awaited.iter().filter(|(_, known)| known.is_some());
        let older = host_list::compress(older.map(|(name, _)| &**name));
        if !older.is_empty() && older != *logged {
            tracing::info!("format {format} waits for an upgraded agent on {older}");
        }
        *logged = older;
    }

    /// Followers ask too, and on every lane, so that a new leader finds its connections open.
    async fn format_of(&self, id: u64, deadline: Instant) -> Option<u32> {
        let ask = async |lane| {
            let Some(mut peer) = self.member.peers.client(id, lane) else {
                return (id == self.config.id).then_some(self.member.max_format.into());
            };
            let position =
                timeout_at(deadline, peer.get_position(pb::GetPositionRequest {})).await.ok()?.ok()?;
            Some(position.get_ref().format.unwrap_or(BASE_FORMAT.into()))
        };
        join_all(Lane::ALL.map(ask)).await.into_iter().flatten().min()
    }

    pub(crate) async fn follow_formats(&self) -> io::Result<Infallible> {
        let (mut marked, mut route, mut logged) = (BASE_FORMAT, self.route.clone(), String::new());
        loop {
            let (deadline, members) = (Instant::now() + INTERVAL, self.member.members().all);
            let formats = join_all(members.keys().map(|&id| self.format_of(id, deadline))).await;
            self.answering.send_replace(formats.iter().flatten().count());
            // One that has not answered is the least.
            let agreed = formats.into_iter().min().flatten().and_then(|least| Format::try_from(least).ok());
            if let Some(agreed) = agreed.filter(|&agreed| agreed > self.cluster_format())
                && *self.route.borrow() == Route::Here
                && self.member.members().all == members
            {
                self.raise_unless_agents_are_older(agreed, &mut logged).await;
            }
            if self.cluster_format() > marked {
                marked = self.cluster_format();
                let member = self.member.clone();
                blocking(move || member.mark(marked)).await?;
            }
            if marked >= self.member.max_format {
                self.agent_formats.clear();
            }
            // A new leader asks at once.
            let _due_anyway = timeout_at(deadline, route.changed()).await;
        }
    }
}
