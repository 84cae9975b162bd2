//! Tells those who wait for a job what they would else not notice: that it is paused, or flagged as quiet or idle.

use std::collections::BTreeSet;

use super::submit::patiently;
use crate::cli::output;
use crate::client::{self, Client};
use crate::model::count;
use crate::wire::api::{Lease, LeaseStatus};

/// What holds now and has been told, by lease and attempt.
#[derive(Default)]
pub struct News(BTreeSet<(u64, u32, &'static str)>);

/// "paused", "quiet" or "idle".
fn plight(lease: &Lease) -> Option<&'static str> {
    match lease.status() {
        LeaseStatus::Paused => Some("paused"),
        LeaseStatus::Running if lease.quiet => Some("quiet"),
        LeaseStatus::Running if lease.idle => Some("idle"),
        _ => None,
    }
}

/// "stopping: cancelled by ada", but "paused by ada" where the reason has the word itself.
pub fn explained(word: &str, lease: &Lease) -> String {
    let reason = lease.reason();
    if reason.starts_with(word) { reason.into() } else { format!("{word}: {reason}") }
}

impl News {
    /// Takes all the leases that are watched, as they are now.
    pub fn tell<'a>(&mut self, leases: impl IntoIterator<Item = &'a Lease>) {
        self.lines(leases).iter().for_each(output::note);
    }

    fn lines<'a>(&mut self, leases: impl IntoIterator<Item = &'a Lease>) -> Vec<String> {
        let (told, mut fresh) = (std::mem::take(&mut self.0), Vec::new());
        for (lease, word) in leases.into_iter().filter_map(|lease| Some((lease, plight(lease)?))) {
            let key = (lease.id, lease.attempt, word);
            self.0.insert(key);
            fresh.extend((!told.contains(&key)).then_some((lease, word)));
        }
        // An array that is paused as a whole would else fill the screen.
        let line = |word: &str| {
            let mut alike = fresh.iter().filter(|it| it.1 == word);
            let (lease, _) = alike.next()?;
            let more = match alike.count() {
                0 => String::new(),
                more => format!(", with {} of its array,", count(more, "more job")),
            };
            Some(format!("gpulease: {} {}{more} is {}", lease.noun(), lease.id, explained(word, lease)))
        };
        ["paused", "quiet", "idle"].into_iter().filter_map(line).collect()
    }
}

/// Tells the news of one job until it has ended.
pub async fn follow(client: &Client, mut lease: Lease) -> client::Result<()> {
    let mut news = News::default();
    while lease.status() != LeaseStatus::Ended {
        news.tell([&lease]);
        lease = patiently(async || client.next_state(&lease).await).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(id: u64, status: LeaseStatus, idle: bool) -> Lease {
        let (job, reason) = (Some(Default::default()), Some("why".into()));
        Lease { id, status: status.into(), idle, job, reason, ..Lease::default() }
    }

    #[test]
    fn each_spell_is_told_once() {
        let (mut news, idle) = (News::default(), job(1, LeaseStatus::Running, true));
        assert_eq!(news.lines([&idle]), ["gpulease: job 1 is idle: why"]);
        assert_eq!(news.lines([&idle]), [""; 0]);
        assert_eq!(news.lines([&job(1, LeaseStatus::Running, false)]), [""; 0]);
        assert_eq!(news.lines([&idle]).len(), 1);

        let array = [1, 2, 3].map(|id| job(id, LeaseStatus::Paused, false));
        assert_eq!(news.lines(&array), ["gpulease: job 1, with 2 more jobs of its array, is paused: why"]);
        assert_eq!(news.lines(&array), [""; 0]);
    }
}
