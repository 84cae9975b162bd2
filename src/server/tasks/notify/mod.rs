//! Sends the notifications that wait in the ledger, by mail and to chats.
//!
//! Only the leader sends, and it logs each message once its server has taken it. What one user has waiting for
//! one recipient goes in one message, so a rate limit delays news and loses none. Each user and channel has one
//! message under way at most, and each channel has connections of its own, so that a slow server delays no other.

mod mail;
mod wording;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::Semaphore;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};

use super::webhooks::Hook;
use crate::calendar;
use crate::config::{ChatFormat, NotifyConfig, unix_ms};
use crate::leader::Call;
use crate::ledger::Ledger;
use crate::metrics::METRICS;
use crate::model::{Name, Notification, Recipient, UserName, limits};
use crate::server::{Coordinator, Route};

/// How often the outbox is read. News of one moment so goes in one message.
const INTERVAL: Duration = Duration::from_millis(250);
/// For the whole of one message.
const PATIENCE: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(300);
const CONNECTIONS_PER_CHANNEL: usize = 4;

/// The name of a chat, or `None` for mail.
type Channel = Option<Name>;

enum Transport {
    Mail(Box<mail::Mailer>),
    Chat(Box<Hook>, ChatFormat),
}

pub struct Notifier {
    config: NotifyConfig,
    channels: BTreeMap<Channel, (Transport, Semaphore)>,
}

/// Notifications of one user for one recipient, oldest first.
struct Message {
    user: UserName,
    to: Recipient,
    numbers: Vec<u64>,
    notifications: Vec<Arc<Notification>>,
}

enum Failure {
    /// The server has said that it will never take this message.
    Rejected(String),
    Temporary(String),
}

/// After a failure on one user's channel.
struct Backoff {
    pause: Duration,
    until: Instant,
    /// The others go first, so that one bad address holds none of them up.
    failed: Recipient,
}

/// What the leader knows beside the ledger. A new leader starts afresh.
#[derive(Default)]
struct Pace {
    under_way: BTreeSet<(UserName, Channel)>,
    backoffs: BTreeMap<(UserName, Channel), Backoff>,
    /// When each user's allowance will be whole again.
    rested: BTreeMap<UserName, Instant>,
}

fn channel_of(recipient: &Recipient) -> Channel {
    match recipient {
        Recipient::Mail(_) => None,
        Recipient::Chat(name) => Some(name.clone()),
    }
}

impl Pace {
    /// The messages that may be sent now, which then count as under way. `gap` is the time that each costs its user.
    fn take_due(&mut self, ledger: &Ledger, gap: Duration) -> Vec<Message> {
        let now = Instant::now();
        self.rested.retain(|_, rested| *rested > now);
        let mut waiting = BTreeMap::<_, Vec<_>>::new();
        for (user, number, notification) in ledger.notifications() {
            waiting
                .entry((user.clone(), channel_of(&notification.to)))
                .or_default()
                .push((number, notification));
        }
        self.backoffs.retain(|key, _| waiting.contains_key(key));
        // The oldest first, so that one channel cannot use up all of a user's allowance.
        let mut waiting: Vec<_> = waiting.into_iter().collect();
        waiting.sort_by_key(|(_, all)| all[0].0);
        let mut due = Vec::new();
        for (key, all) in waiting {
            let backoff = self.backoffs.get(&key);
            let rested = self.rested.get(&key.0).copied().unwrap_or(now) + gap;
            if self.under_way.contains(&key)
                || backoff.is_some_and(|backoff| backoff.until > now)
                || rested > now + gap * limits::NOTIFICATION_BURST
            {
                continue;
            }
            let recipients = || all.iter().map(|(_, notification)| &notification.to);
            let next = backoff.and_then(|backoff| {
                recipients().filter(|to| **to > backoff.failed).min().or(recipients().min())
            });
            let to = next.unwrap_or(&all[0].1.to).clone();
            let own = all.iter().filter(|(_, notification)| notification.to == to);
            let (numbers, notifications) = own.map(|&(number, it)| (number, Arc::clone(it))).unzip();
            self.rested.insert(key.0.clone(), rested);
            due.push(Message { user: key.0.clone(), to, numbers, notifications });
            self.under_way.insert(key);
        }
        due
    }

    fn finish(&mut self, message: Message, is_settled: bool, gap: Duration) {
        let key = (message.user, channel_of(&message.to));
        self.under_way.remove(&key);
        let earlier = self.backoffs.remove(&key);
        if !is_settled {
            // A server that is down must not use up the allowance that other channels need.
            self.rested
                .entry(key.0.clone())
                .and_modify(|rested| *rested = rested.checked_sub(gap).unwrap_or(*rested));
            let pause = earlier.map_or(FIRST_PAUSE, |backoff| (backoff.pause * 2).min(MAX_PAUSE));
            self.backoffs.insert(key, Backoff { pause, until: Instant::now() + pause, failed: message.to });
        }
    }
}

impl Notifier {
    pub fn new(config: Option<&NotifyConfig>, dir: &Path) -> io::Result<Notifier> {
        let config = config.cloned().unwrap_or_default();
        let mut channels = BTreeMap::new();
        let mut add = |channel, transport| {
            channels.insert(channel, (transport, Semaphore::new(CONNECTIONS_PER_CHANNEL)))
        };
        if let Some(mail) = &config.mail {
            add(None, Transport::Mail(Box::new(mail::Mailer::new(mail, dir)?)));
        }
        for chat in &config.chats {
            let hook = Box::new(Hook::new(&chat.webhook(), dir)?);
            add(Some(chat.name.as_str().into()), Transport::Chat(hook, chat.format));
        }
        Ok(Notifier { config, channels })
    }
}

impl Coordinator {
    pub(crate) async fn keep_notifying(self, notifier: Notifier) {
        let mut routes = self.route.clone();
        while routes.wait_for(|route| *route == Route::Here).await.is_ok() {
            tokio::select! {
                never = self.empty_outbox(&notifier) => match never {},
                _ = routes.changed() => {}
            }
        }
    }

    async fn empty_outbox(&self, notifier: &Notifier) -> Infallible {
        let gap = Duration::from_secs(3_600) / notifier.config.max_per_hour();
        let (mut pace, mut sending) = (Pace::default(), FuturesUnordered::new());
        let mut ticks = interval(INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some((message, is_settled)) = sending.next() => pace.finish(message, is_settled, gap),
                _ = ticks.tick() => {
                    let due = pace.take_due(&self.member.replica.applied().ledger, gap);
                    sending.extend(due.into_iter().map(|message| self.settle(notifier, message)));
                }
            }
        }
    }

    /// Tries to send `message`. Returns whether it has left the outbox.
    async fn settle(&self, notifier: &Notifier, message: Message) -> (Message, bool) {
        let Message { user, to, .. } = &message;
        let mut numbers = message.numbers.clone();
        let result = self.send(notifier, &message).await;
        match &result {
            Ok(()) => {}
            Err(Failure::Rejected(why)) => {
                tracing::error!("a notification of {user} to {to} is dropped: {why}")
            }
            Err(Failure::Temporary(why)) => {
                let too_old = unix_ms().saturating_sub(limits::NOTIFICATION_LIFE.as_millis());
                numbers.truncate(message.notifications.iter().take_while(|it| it.unix_ms < too_old).count());
                let fate = if numbers.is_empty() { "is tried again" } else { "is too old to try again" };
                tracing::warn!("a notification of {user} to {to} has failed, and {fate}: {why}");
            }
        }
        if result.is_err() {
            METRICS.notification_failures.inc();
        }
        // Until this is logged, the message must not be sent again.
        while !numbers.is_empty()
            && self
                .change_itself(Call::Notified { user: user.clone(), numbers: numbers.clone() })
                .await
                .is_err()
        {
            sleep(FIRST_PAUSE).await;
        }
        (message, !matches!(result, Err(Failure::Temporary(_))))
    }

    async fn send(&self, notifier: &Notifier, message: &Message) -> Result<(), Failure> {
        // The next leader's config may have it.
        let lacking = || Failure::Temporary("this coordinator's [notify] lacks it; give all the same".into());
        let (transport, connections) = notifier.channels.get(&channel_of(&message.to)).ok_or_else(lacking)?;
        if !notifier.config.allows(&message.user, &message.to) {
            return Err(Failure::Rejected("[notify] no longer allows the recipient".into()));
        }
        let _connection = connections.acquire().await.expect("it is never closed");
        let attempt = async {
            match transport {
                Transport::Mail(mailer) => {
                    let zone = self.member.replica.peek(|it| it.ledger.policy().sharing.time_zone.clone());
                    let zone = calendar::system().zone(&zone).unwrap_or(jiff::tz::TimeZone::UTC);
                    mailer.send(message, wording::mail(message, &zone), &self.config.cluster_id).await
                }
                Transport::Chat(hook, format) => {
                    let posted = hook.post(wording::chat(message, *format).to_string()).await;
                    posted.map_err(|error| Failure::Temporary(error.to_string()))
                }
            }
        };
        let late = |_| Failure::Temporary(format!("its server has not taken it in {} s", PATIENCE.as_secs()));
        timeout(PATIENCE, attempt).await.map_err(late)?
    }
}
