//! What a follower hears from its leader.

use tokio::sync::watch;

use crate::raft::Vote;

#[derive(Clone, Copy, Default)]
pub struct Heard {
    /// The vote of the latest leader that has sent an append since this member started.
    pub leader: Option<Vote>,
    /// Counts signs of life: appends, heartbeats and answers to probes.
    pub signs: u64,
    /// How many of the leader's streams of appends are open. One stays open while the leader has nothing to send.
    pub streams: usize,
    /// This member takes the leader for gone, until the next sign of life.
    pub is_lost: bool,
}

/// Subscribers are woken when the leader is lost or found again, and when its last stream closes.
#[derive(Clone, Default)]
pub struct Contact(watch::Sender<Heard>);

impl Contact {
    pub fn subscribe(&self) -> watch::Receiver<Heard> {
        self.0.subscribe()
    }

    pub fn heard(&self) -> Heard {
        *self.0.borrow()
    }

    pub fn note_sign_of_life(&self, leader: Vote) {
        self.0.send_if_modified(|heard| {
            let was_lost = heard.is_lost;
            if Some(leader) > heard.leader {
                (heard.leader, heard.streams) = (Some(leader), 0);
            }
            if Some(leader) == heard.leader {
                heard.signs += 1;
                heard.is_lost = false;
            }
            was_lost != heard.is_lost
        });
    }

    /// Does nothing if there has been a sign of life since `as_of`.
    pub fn note_loss(&self, as_of: Heard) {
        self.0.send_if_modified(|heard| {
            heard.signs == as_of.signs && !std::mem::replace(&mut heard.is_lost, true)
        });
    }

    pub fn new_stream(&self) -> AppendStream {
        AppendStream { contact: self.clone(), leader: None }
    }
}

/// Counts as an open stream of its leader from its first append until it is dropped.
pub struct AppendStream {
    contact: Contact,
    leader: Option<Vote>,
}

impl AppendStream {
    pub fn note_append(&mut self, leader: Vote) {
        self.contact.note_sign_of_life(leader);
        if self.leader.is_none() {
            self.contact.0.send_if_modified(|heard| {
                self.leader = heard.leader.filter(|latest| *latest == leader);
                heard.streams += usize::from(self.leader.is_some());
                false
            });
        }
    }
}

impl Drop for AppendStream {
    fn drop(&mut self) {
        self.contact.0.send_if_modified(|heard| {
            let was_counted = self.leader.is_some() && self.leader == heard.leader;
            heard.streams -= usize::from(was_counted);
            was_counted && heard.streams == 0
        });
    }
}
