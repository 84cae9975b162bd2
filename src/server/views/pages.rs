//! Lists, a page at a time. A page token is the key of the last item that was looked at.

use prost::Message;

use crate::ledger::{Ledger, NodeState};
use crate::model::{Caller, Invalid, Lease, limits};
use crate::raft::Applied;
use crate::schedule::{Survey, is_spare_ready, view};
use crate::wire::{self, api, within};

/// The most items that one page looks at, so that a filter that matches little stays quick.
const SCANNED: usize = 20 * limits::PAGE_ITEMS;

pub fn size(page: &api::Page) -> Result<usize, Invalid> {
    let size = within("the page size", page.size as usize, 0, limits::PAGE_ITEMS)?;
    Ok(if size == 0 { limits::PAGE_ITEMS } else { size })
}

pub fn foreign(token: &str) -> Invalid {
    Invalid::value("the page token", token, "is not from this list")
}

/// `items` are keys with their message, or with `None` if the filter leaves them out.
pub fn fill<K: ToString, M: Message>(
    page: &api::Page,
    items: impl Iterator<Item = (K, Option<M>)>,
) -> Result<(Vec<M>, String), Invalid> {
    let size = size(page)?;
    let (mut listed, mut bytes, mut items) = (Vec::new(), 0, (1..).zip(items).peekable());
    while let Some((scanned, (key, message))) = items.next() {
        bytes += message.as_ref().map_or(0, Message::encoded_len);
        listed.extend(message);
        if (listed.len() == size || bytes >= limits::PAGE_BYTES || scanned == SCANNED)
            && items.peek().is_some()
        {
            return Ok((listed, key.to_string()));
        }
    }
    Ok((listed, String::new()))
}

pub fn leases(
    applied: &Applied,
    reader: &Caller,
    call: &api::ListLeasesRequest,
) -> Result<api::ListLeasesResponse, Invalid> {
    let (ledger, page) = (&applied.ledger, call.page.clone().unwrap_or_default());
    let after = match page.token.as_str() {
        "" => 0,
        token => token.parse().map_err(|_| foreign(token))?,
    };
    let after = call.array.map_or(after, |first| after.max(first.saturating_sub(1)));
    let array_of = |lease: &Lease| Some(lease.job.as_ref()?.array?.0.first);
    let listed: Box<dyn Iterator<Item = _>> = match call.node.as_deref().map(|name| ledger.node(name)) {
        Some(node) => Box::new(node.into_iter().flat_map(|it| ledger.holders(it)).filter(|it| it.id > after)),
        None => Box::new(
            ledger
                .leases(after, call.all || call.status() == api::LeaseStatus::Ended)
                .take_while(|it| call.array.is_none() || array_of(it) == call.array),
        ),
    };
    let items = listed.map(|lease| {
        let is_in =
            |queue: &str| ledger.path_to(ledger.queue_of(lease)).iter().any(|above| **above == *queue);
        let is_wanted = call.user.as_deref().is_none_or(|user| *user == *lease.user)
            && call.array.is_none_or(|first| array_of(lease) == Some(first))
            && (call.status() == api::LeaseStatus::Unspecified || call.status() == wire::status_of(lease))
            && call.queue.as_deref().is_none_or(is_in);
        (lease.id, is_wanted.then(|| wire::lease_to(view(ledger, lease)).for_reader(reader)))
    });
    let (leases, next_page) = fill(&page, items)?;
    Ok(api::ListLeasesResponse { leases, next_page, event_index: applied.last_event })
}

pub fn node(ledger: &Ledger, survey: &Survey<'_>, state: &NodeState) -> api::Node {
    let holders: Vec<_> = ledger.holders(state).map(|lease| &**lease).collect();
    let (session, available) = (state.session.as_ref(), survey.node(state));
    let mut node =
        wire::node_to(&state.node, session, &available, &holders, |unit| ledger.marks(unit), ledger.now());
    let spare = ledger.spare_on(&state.node.name);
    node.spare = spare.map(|(owner, it)| wire::spare_to(owner, &it.slice.node, is_spare_ready(ledger, it)));
    for gpu in node.gpus.iter_mut() {
        gpu.out_of_service =
            gpu.out_of_service.take().or(ledger.held_back().map(|why| format!("its node is {why}")));
    }
    node
}

pub fn nodes(ledger: &Ledger, call: api::ListNodesRequest) -> Result<api::ListNodesResponse, Invalid> {
    let page = call.page.unwrap_or_default();
    let all = ledger.nodes(&page.token).take_while(|_| call.name.is_none());
    let listed = call.name.as_deref().and_then(|name| ledger.node(name)).into_iter().chain(all);
    let survey = Survey::of(ledger);
    let items = listed.map(|state| (&state.node.name, Some(node(ledger, &survey, state))));
    fill(&page, items).map(|(nodes, next_page)| api::ListNodesResponse { nodes, next_page })
}

pub fn tokens(ledger: &Ledger, page: &api::Page) -> Result<api::ListTokensResponse, Invalid> {
    let rest = ledger.credentials().skip_while(|credential| credential.hash.id() <= page.token);
    let items = rest.map(|credential| {
        (credential.hash.id(), (!credential.is_code()).then(|| wire::credential_to(credential)))
    });
    fill(page, items).map(|(tokens, next_page)| api::ListTokensResponse { tokens, next_page })
}

pub fn local_nodes(ledger: &Ledger, machine: &api::Machine) -> api::FindLocalNodesResponse {
    const MOST: usize = 10_000;
    let (identity, host) = (machine.identity(), machine.host_name.as_str());
    let short_name = host.split('.').next().unwrap_or(host);
    let is_local = |state: &&NodeState| match state.node.host.as_ref().and_then(|host| host.machine.as_ref())
    {
        Some(machine) => *machine == identity,
        // The GPUs of a simulated node without an agent are on no other machine.
        None if state.node.simulated && state.node.host.is_none() => true,
        None => [host, short_name].iter().any(|name| name.eq_ignore_ascii_case(&state.node.name)),
    };
    let mut local: Vec<_> = ledger.nodes("").filter(is_local).collect();
    let unleased = |state: &NodeState| {
        let left = state.node.gpus.iter().zip(ledger.free(state, None).gpu_units);
        left.filter(|(gpu, units)| gpu.is_in_service() && *units == gpu.units() as i64).count()
    };
    local.sort_by_cached_key(|state| (!state.is_open(), std::cmp::Reverse(unleased(state))));
    api::FindLocalNodesResponse {
        is_whole_fleet: local.len() == ledger.node_count(),
        nodes: local.iter().take(MOST).map(|state| state.node.name.to_string()).collect(),
    }
}
