//! What work that runs aside tells the loop. All of it goes through one queue, so a cause that a
//! task has found is known before the ending that the task then sends.

use tokio::sync::mpsc;

use super::devices::driver::Sight;
use super::maintenance::reset::Blocked;
use super::readiness::Readiness;
use crate::device::mps::Daemon;
use crate::model::FencingToken;
use crate::shim::record::Ending;
use crate::wire::api;

pub enum News {
    Saw(Sight),
    Readiness(Readiness),
    /// A check or an MPS daemon may have a symptom more or less.
    Symptoms,
    /// The attempt can start, or ends like this.
    Prepared(Box<api::Launch>, Result<Option<Daemon>, Ending>),
    /// A watched attempt has stalled, saved or the like, and the leader is to hear of that at once.
    Activity(FencingToken),
    /// None of its processes is left.
    Gone(FencingToken, Ending),
    /// And its GPUs are fit for the next job, or known not to be.
    Ended(FencingToken, Ending),
    Treated(Vec<api::Treated>),
    /// The reset for the treatment with this id has to wait.
    ResetBlocked(u64, Blocked),
    MigEnabled(String, Result<(), String>),
    Rebooted(Result<(), String>),
}

#[derive(Clone)]
pub struct NewsSender(mpsc::UnboundedSender<News>);

impl NewsSender {
    pub fn open() -> (NewsSender, mpsc::UnboundedReceiver<News>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (NewsSender(sender), receiver)
    }

    pub fn send(&self, news: News) {
        let _the_agent_is_stopping = self.0.send(news);
    }

    pub fn send_when_done(&self, work: impl Future<Output = News> + Send + 'static) {
        let sender = self.clone();
        tokio::spawn(async move { sender.send(work.await) });
    }
}
