//! The lists of queues and of use.

use std::collections::BTreeMap;

use super::pages::fill;
use crate::calendar;
use crate::ledger::{Effects, Ledger};
use crate::model::{
    AccountOwner, Command, DEFAULT_QUEUE, Invalid, Meter, Name, QueueNode, Refusal, RefusalKind, Span,
    UserName,
};
use crate::wire::{self, api, names_to};

/// An idle cluster logs nothing, so its ledger may still be in an earlier calendar state.
pub fn as_of(mut ledger: Ledger, unix_ms: u64) -> Ledger {
    ledger.begin_batch(Span(0), unix_ms.max(ledger.unix_ms()));
    let (calendar_state, _) = calendar::system().calendar_state(&ledger.policy().sharing, ledger.unix_ms());
    let calendar_state = calendar_state.in_format(ledger.format());
    if ledger.calendar_state() != Some(&calendar_state) {
        let _never_refused = ledger.execute(&Command::SetCalendar(calendar_state), &mut Effects::default());
    }
    ledger
}

/// Each queue's part of the fleet, by weights alone.
fn shares(ledger: &Ledger) -> impl Fn(&QueueNode) -> f64 {
    let (rules, listed) = (ledger.rules(), &ledger.policy().sharing.queues);
    let default = ledger.tally(&AccountOwner::Queue(DEFAULT_QUEUE.into()));
    let is_used = default.holders + default.waiters + default.paused > 0
        || listed.is_empty()
        || listed.values().any(|queue| queue.parent.as_deref() == Some(DEFAULT_QUEUE));
    let weight = move |queue_node: &QueueNode| match is_used || listed.contains_key(&queue_node.name) {
        true => f64::from(queue_node.queue.weight),
        false => 0.0,
    };
    let mut siblings = BTreeMap::<_, f64>::new();
    rules
        .queues()
        .for_each(|queue_node| *siblings.entry(&queue_node.queue.parent).or_default() += weight(queue_node));
    move |queue_node| {
        rules.along(queue_node).map(|above| weight(above) / siblings[&above.queue.parent]).product()
    }
}

pub fn queues(ledger: &Ledger, page: &api::Page) -> Result<api::ListQueuesResponse, Invalid> {
    let (rules, sharing, share) = (ledger.rules(), &ledger.policy().sharing, shares(ledger));
    let calendar_state = ledger.calendar_state().cloned().unwrap_or_default();
    let items = rules.queues().skip_while(|queue_node| *queue_node.name <= *page.token).map(|queue_node| {
        let (name, account_owner) = (&queue_node.name, AccountOwner::Queue(queue_node.name.clone()));
        let changes = |it: &&Name| sharing.windows.get(*it).is_some_and(|it| it.queues.contains_key(name));
        let serves =
            |it: &&Name| sharing.reservations.get(*it).is_some_and(|it| it.queue.as_ref() == Some(name));
        let state = api::QueueState {
            share: share(queue_node),
            windows: names_to(calendar_state.windows.iter().filter(changes)),
            reservations: names_to(calendar_state.reservations.iter().filter(serves)),
            ..wire::queue_state_to(queue_node, &ledger.tally(&account_owner), &ledger.meter(&account_owner))
        };
        (name, Some(state))
    });
    let (queues, next_page) = fill(page, items)?;
    let reserve =
        |(name, class)| wire::reserve_to(name, class, &ledger.tally(&AccountOwner::Class(name.clone())));
    Ok(api::ListQueuesResponse {
        queues,
        next_page,
        windows: names_to(&calendar_state.windows),
        reservations: names_to(&calendar_state.reservations),
        reserves: rules.classes().filter_map(reserve).collect(),
    })
}

/// The row that it counts in. These sort as the parties do, since no name has a control character.
fn key_of(account_owner: &AccountOwner) -> String {
    match account_owner {
        AccountOwner::User(queue, user) | AccountOwner::ShortJobs(queue, user) => format!("{queue}\n{user}"),
        AccountOwner::Former(path, user) => format!("{}\n{user}", path.last().map_or("", |queue| queue)),
        AccountOwner::Queue(name) | AccountOwner::Class(name) => name.to_string(),
    }
}

pub fn usage(ledger: &Ledger, call: &api::ListUsageRequest) -> Result<api::ListUsageResponse, Refusal> {
    let is_listed: fn(&&AccountOwner) -> bool = match (call.by.as_str(), &call.user, &call.queue) {
        ("", ..) => {
            |account_owner| matches!(account_owner, AccountOwner::User(..) | AccountOwner::Former(..))
        }
        ("queue", None, _) => |account_owner| matches!(account_owner, AccountOwner::Queue(_)),
        ("class", None, None) => |account_owner| matches!(account_owner, AccountOwner::Class(_)),
        ("queue", ..) => Err(Invalid::new("user", "needs an empty by, which lists the user's queues"))?,
        ("class", ..) => {
            Err(Invalid::new("by class", "is counted for the whole fleet; drop user and queue"))?
        }
        (by, ..) => Err(Invalid::value("by", by, "must be queue, class or empty"))?,
    };
    if let Some(queue) = &call.queue
        && ledger.rules().queue(queue).is_none()
        && !ledger
            .account_owners()
            .any(|account_owner| matches!(account_owner, AccountOwner::Queue(name) if **name == **queue))
    {
        let message =
            format!("there is no queue {}; `gpulease queues` lists them", Name::parse("queue", queue)?);
        return Err(Refusal::new(RefusalKind::NotFound, message));
    }
    let is_within = |path: &[Name]| {
        call.queue.as_deref().is_none_or(|wanted| path.iter().any(|above| **above == *wanted))
    };
    let is_of_user = |user: &UserName| call.user.as_deref().is_none_or(|wanted| *wanted == **user);
    let is_wanted = |account_owner: &&AccountOwner| match account_owner {
        AccountOwner::User(queue, user) => is_within(ledger.path_to(queue)) && is_of_user(user),
        AccountOwner::Former(path, user) => is_within(path) && is_of_user(user),
        AccountOwner::Queue(queue) => is_within(ledger.path_to(queue)),
        AccountOwner::Class(_) => true,
        AccountOwner::ShortJobs(..) => false,
    };
    let page = call.page.clone().unwrap_or_default();
    let mut rows = BTreeMap::<_, Vec<_>>::new();
    ledger
        .account_owners()
        .filter(is_listed)
        .filter(is_wanted)
        .for_each(|account_owner| rows.entry(key_of(account_owner)).or_default().push(account_owner));
    let items = rows.into_iter().skip_while(|(key, _)| *key <= page.token).map(|(key, account_owners)| {
        // Only a row's first party can hold GPUs: the others are its past.
        let (mut meter, held) = (Meter::default(), ledger.tally(account_owners[0]).held.total());
        account_owners.iter().for_each(|account_owner| meter.add_gpu_time(&ledger.meter(account_owner)));
        (key, Some(wire::usage_to(account_owners[0], held, &meter)))
    });
    let (usage, next_page) = fill(&page, items)?;
    Ok(api::ListUsageResponse { usage, next_page })
}
