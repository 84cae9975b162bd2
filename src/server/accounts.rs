//! The lists of queues and of use.

use std::collections::BTreeMap;

use super::pages::fill;
use crate::calendar;
use crate::ledger::{Effects, Ledger};
use crate::model::{Branch, Command, DEFAULT_QUEUE, Invalid, Name, Party, Refusal, RefusalKind, Span};
use crate::wire::{self, api, names_to};

/// An idle cluster logs nothing, so its ledger may still be in an earlier season.
pub fn as_of(mut ledger: Ledger, unix_ms: u64) -> Ledger {
    ledger.begin_batch(Span(0), unix_ms.max(ledger.unix_ms()));
    let (season, _) = calendar::season(&ledger.policy().sharing, ledger.unix_ms());
    if ledger.season() != Some(&season) {
        let _never_refused = ledger.execute(&Command::Turn(season), &mut Effects::default());
    }
    ledger
}

/// Each queue's part of the fleet, by weights alone.
fn shares(ledger: &Ledger) -> impl Fn(&Branch) -> f64 {
    let (rules, listed) = (ledger.rules(), &ledger.policy().sharing.queues);
    let default = ledger.tally(&Party::Queue(DEFAULT_QUEUE.into()));
    let is_used = default.holders + default.waiters > 0
        || listed.is_empty()
        || listed.values().any(|queue| queue.parent.as_deref() == Some(DEFAULT_QUEUE));
    let weight = move |branch: &Branch| match is_used || listed.contains_key(&branch.name) {
        true => f64::from(branch.queue.weight),
        false => 0.0,
    };
    let mut siblings = BTreeMap::<_, f64>::new();
    rules.queues().for_each(|branch| *siblings.entry(&branch.queue.parent).or_default() += weight(branch));
    move |branch| rules.along(branch).map(|above| weight(above) / siblings[&above.queue.parent]).product()
}

pub fn queues(ledger: &Ledger, page: &api::Page) -> Result<api::ListQueuesResponse, Invalid> {
    let (rules, sharing, share) = (ledger.rules(), &ledger.policy().sharing, shares(ledger));
    let season = ledger.season().cloned().unwrap_or_default();
    let items = rules.queues().skip_while(|branch| *branch.name <= *page.token).map(|branch| {
        let (name, party) = (&branch.name, Party::Queue(branch.name.clone()));
        let changes = |it: &&Name| sharing.windows.get(*it).is_some_and(|it| it.queues.contains_key(name));
        let serves =
            |it: &&Name| sharing.reservations.get(*it).is_some_and(|it| it.queue.as_ref() == Some(name));
        let state = api::QueueState {
            share: share(branch),
            windows: names_to(season.windows.iter().filter(changes)),
            reservations: names_to(season.reservations.iter().filter(serves)),
            ..wire::queue_state_to(branch, &ledger.tally(&party), &ledger.meter(&party))
        };
        (name, Some(state))
    });
    let (queues, next_page) = fill(page, items)?;
    let reserve = |(name, class)| wire::reserve_to(name, class, &ledger.tally(&Party::Class(name.clone())));
    Ok(api::ListQueuesResponse {
        queues,
        next_page,
        windows: names_to(&season.windows),
        reservations: names_to(&season.reservations),
        reserves: rules.classes().filter_map(reserve).collect(),
    })
}

/// In the order of the parties, since no name has a control character.
fn key_of(party: &Party) -> String {
    match party {
        Party::User(queue, user) => format!("{queue}\n{user}"),
        Party::Queue(name) | Party::Class(name) => name.to_string(),
    }
}

pub fn usage(ledger: &Ledger, call: &api::ListUsageRequest) -> Result<api::ListUsageResponse, Refusal> {
    let is_listed: fn(&&Party) -> bool = match (call.by.as_str(), &call.user, &call.queue) {
        ("", ..) => |party| matches!(party, Party::User(..)),
        ("queue", None, _) => |party| matches!(party, Party::Queue(_)),
        ("class", None, None) => |party| matches!(party, Party::Class(_)),
        ("queue", ..) => Err(Invalid::new("user", "needs an empty by, which lists the user's queues"))?,
        ("class", ..) => {
            Err(Invalid::new("by class", "is counted for the whole fleet; drop user and queue"))?
        }
        (by, ..) => Err(Invalid::value("by", by, "must be queue, class or empty"))?,
    };
    if let Some(queue) = &call.queue
        && ledger.rules().queue(queue).is_none()
        && !ledger.parties().any(|party| matches!(party, Party::Queue(name) if **name == **queue))
    {
        let message =
            format!("there is no queue {}; `gpulease queues` lists them", Name::parse("queue", queue)?);
        return Err(Refusal::new(RefusalKind::NotFound, message));
    }
    // A queue that has been removed keeps its account, and has no place in the tree.
    let is_within = |queue: &Name| {
        let path = ledger.rules().queue(queue).map_or(std::slice::from_ref(queue), |branch| &branch.path);
        call.queue.as_deref().is_none_or(|wanted| path.iter().any(|above| **above == *wanted))
    };
    let is_wanted = |party: &Party| match party {
        Party::User(queue, user) => is_within(queue) && call.user.as_deref().is_none_or(|it| *it == **user),
        Party::Queue(queue) => is_within(queue),
        Party::Class(_) => true,
    };
    let page = call.page.clone().unwrap_or_default();
    let keyed = ledger.parties().filter(is_listed).map(|party| (key_of(party), party));
    let items = keyed.skip_while(|(key, _)| *key <= page.token).map(|(key, party)| {
        (key, is_wanted(party).then(|| wire::usage_to(party, &ledger.tally(party), &ledger.meter(party))))
    });
    let (usage, next_page) = fill(&page, items)?;
    Ok(api::ListUsageResponse { usage, next_page })
}
