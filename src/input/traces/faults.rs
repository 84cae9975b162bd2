//! Fault traces, as the InfiniteHBD trace has them: each event starts or ends a fault of one server.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::history::json_list;
use crate::input::{FileError, Source};
use crate::model::{FaultKind, FaultLog, Invalid, NodeName, Outage, Span, Time, limits};
use crate::wire::within;

const EXPECTED: &str = "an array of events with node_id, event_time in days, and event_type";

#[derive(Debug, Default, PartialEq)]
pub struct Faults {
    pub outages: Vec<Outage>,
    /// How many servers the file names, and for how many of those the fleet has no node left.
    pub servers: usize,
    pub servers_left_out: usize,
}

#[derive(Deserialize)]
struct Event {
    node_id: String,
    event_time: Days,
    event_type: Kind,
    /// Anything may stand here. Only a `Class` in an object is read.
    #[serde(default)]
    fault_type: serde_json::Value,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    FaultStart,
    FaultEnd,
}

#[derive(Deserialize)]
#[serde(try_from = "f64")]
struct Days(Time);

impl TryFrom<f64> for Days {
    type Error = Invalid;

    fn try_from(days: f64) -> Result<Days, Invalid> {
        const DAY_MS: f64 = 86_400_000.0;
        let days = within("event_time", days, 0.0, limits::SIM_SPAN.as_millis() as f64 / DAY_MS)?;
        Ok(Days(Time(0) + Span::millis((days * DAY_MS).round() as u64)))
    }
}

/// A server that has the name of one of `nodes` is that node. The others, in the order of their
/// ids, each take one of the remaining nodes, so that a small fleet does not get a large one's faults.
pub fn parse_faults(source: &Source, nodes: &[NodeName]) -> Result<Faults, FileError> {
    let mut servers = BTreeMap::<_, Vec<_>>::new();
    for event in json_list::<Event>(source, EXPECTED)? {
        servers.entry(event.node_id).or_default().push((event.event_time.0, event.event_type));
    }
    let positions: BTreeMap<&str, usize> = nodes.iter().map(|name| &**name).zip(0..).collect();
    let mut unnamed = (0..nodes.len()).filter(|&at| !servers.contains_key(&*nodes[at]));
    let mut faults = Faults { servers: servers.len(), ..Faults::default() };
    for (id, events) in &servers {
        match positions.get(id.as_str()).copied().or_else(|| unnamed.next()) {
            Some(node) => faults.outages.extend(outages(node, events.clone())),
            None => faults.servers_left_out += 1,
        }
    }
    Ok(faults)
}

/// All the file's faults, for a simulation that scales them to its own fleet.
pub fn parse_fault_log(source: &Source) -> Result<FaultLog, FileError> {
    let mut servers = BTreeMap::<_, Vec<_>>::new();
    for event in json_list::<Event>(source, EXPECTED)? {
        servers.entry(event.node_id.clone()).or_default().push(event);
    }
    let mut log = FaultLog { servers: servers.len(), ..FaultLog::default() };
    for (server, events) in servers.values().enumerate() {
        let starts = events.iter().filter(|event| event.event_type == Kind::FaultStart);
        let kinds: BTreeMap<_, _> = starts.map(|start| (start.event_time.0, kind_of(start))).collect();
        let times: Vec<_> = events.iter().map(|event| (event.event_time.0, event.event_type)).collect();
        log.length = times.iter().map(|(time, _)| Span(time.0)).fold(log.length, Span::max);
        let with_kind = |outage: Outage| Some((outage, *kinds.get(&outage.from)?));
        log.faults.extend(outages(server, times).into_iter().filter_map(with_kind));
    }
    Ok(log)
}

/// An agent sees a GPU's fault, and a broken link leaves a collective waiting. Nothing is known
/// of the other classes, so they count as the kind of node fault that takes the longest to notice.
fn kind_of(start: &Event) -> FaultKind {
    match start.fault_type["Class"].as_str() {
        Some("GPU") => FaultKind::Sick,
        Some("NIC" | "Parameter Plane Cable") => FaultKind::Hang,
        _ => FaultKind::Lost,
    }
}

/// A fault without a start began before the trace, and one without an end outlasts it.
fn outages(node: usize, mut events: Vec<(Time, Kind)>) -> Vec<Outage> {
    events.sort();
    let (mut open, mut outages) = (Vec::new(), Vec::new());
    for (time, kind) in events {
        match kind {
            Kind::FaultStart => open.push(time),
            Kind::FaultEnd => outages.push(Outage { node, from: open.pop().unwrap_or(Time(0)), until: time }),
        }
    }
    outages.extend(open.into_iter().map(|from| Outage { node, from, until: Time::NEVER }));
    outages
}
