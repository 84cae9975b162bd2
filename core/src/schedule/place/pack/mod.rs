//! Chooses among the places where a request fits: see `docs/placement.md`.
//!
//! What is learned here decides where a request goes, and never whether it does.

mod demand;
mod domains;
mod gang;
mod prices;
mod stock;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use demand::Demand;
use domains::Domains;
use prices::{Prices, Quote};
use stock::Stock;

use crate::ledger::{Ledger, NodeState};
use crate::model::{GpuNeed, Name, Node, NodeName, Resources, Shape, Slice};
use crate::schedule::index::by_resources::{Entries, ResourceIndex};

/// The most nodes that are priced for one request.
const CANDIDATES: usize = 96;
/// How many sizes of remainder a share is priced in, from the tightest.
const REMAINDERS: usize = 3;
/// Prices last for so many requests. In a large fleet they last longer, so that each request pays
/// for no more than `NODES_PER_REQUEST` of the walk that sets them.
const PRICE_LIFE: u64 = 128;
const NODES_PER_REQUEST: u64 = 16;
/// A fuller node is taken if it costs no more than the cheapest and this part of it.
const TOLERANCE: i64 = 256;

/// The room that is free now, brought up to date only when it is needed.
#[derive(Debug, Default)]
pub struct Free {
    index: ResourceIndex,
    nodes: BTreeMap<NodeName, Indexed>,
    domains: Domains,
    stale: BTreeSet<NodeName>,
    demand: Demand,
    prices: Prices,
    /// How many requests will have been seen when the prices are set again.
    prices_due: u64,
}

#[derive(Debug, PartialEq)]
struct Indexed {
    node: Arc<Node>,
    entries: Entries,
    stock: Stock,
}

/// A node, and room on it that holds the request.
struct Fit<'a> {
    node: &'a Node,
    room: Resources,
}

impl Indexed {
    fn tightness(&self) -> (u64, u64, u64) {
        (self.stock.gpus(), self.stock.host.cpu_milli, self.stock.host.memory_mib)
    }
}

impl Fit<'_> {
    fn slice(&self, shape: &Shape) -> Option<Slice> {
        self.room.fit(self.node, shape)
    }

    /// On the GPU that was quoted, if the request may use it.
    fn slice_as(&self, quote: Quote<'_>, shape: &Shape) -> Option<Slice> {
        let quoted = quote.gpu.and_then(|(kind, free)| {
            let mut room = self.room.clone();
            let gpus = self.node.gpus.iter().zip(&mut room.gpu_units);
            gpus.filter(|(gpu, units)| gpu.kind != *kind || stock::part_of(gpu, **units) != free)
                .for_each(|(_, units)| *units = 0);
            room.fit(self.node, shape)
        });
        quoted.or_else(|| self.slice(shape))
    }
}

impl Free {
    pub fn touch(&mut self, node: &NodeName) {
        self.stale.insert(node.clone());
    }

    pub fn refresh(&mut self, ledger: &Ledger) {
        while let Some(name) = self.stale.pop_first() {
            if let Some(old) = self.nodes.remove(&name) {
                self.index.remove(&old.entries);
                self.domains.remove(&old.node, old.stock.gpus());
            }
            let Some(state) = ledger.node(&name) else { continue };
            let (node, room) = (state.node.clone(), ledger.free(state, None));
            let (entries, stock) = (Entries::new(&node, &room), Stock::new(&node, &room));
            self.index.insert(&entries);
            self.domains.insert(&node, stock.gpus());
            self.nodes.insert(name, Indexed { node, entries, stock });
        }
        let seen = self.demand.seen;
        if seen > self.prices_due {
            self.prices = Prices::new(&self.demand, self.nodes.values().map(|it| &it.stock));
            let life = PRICE_LIFE.max(self.nodes.len() as u64 / NODES_PER_REQUEST);
            self.prices_due = seen + life.min(seen / 2);
        }
    }

    /// How many index entries the searches have looked at so far.
    pub fn probes(&self) -> u64 {
        self.index.probes()
    }

    /// Compares what a recount must give, and not what was learned.
    pub fn same_as(&self, other: &Free) -> bool {
        (&self.index, &self.nodes, &self.domains) == (&other.index, &other.nodes, &other.domains)
    }

    /// Notes a request that has arrived.
    pub fn observe(&mut self, shape: &Shape) {
        self.demand.observe(shape);
    }

    /// Each value of a label, and its nodes.
    pub fn domains(&self, key: &str) -> impl Iterator<Item = (&Name, &BTreeSet<NodeName>)> {
        self.domains.of(key)
    }

    /// Slices for `shape`, whenever there are any.
    ///
    /// `usable_resources` gives the room that the request may use on a node, which is no more than is free,
    /// except on the nodes in `first`. Those are preferred. `levels` are the labels of the
    /// topology, from the smallest domain up.
    pub fn choose(
        &self,
        ledger: &Ledger,
        shape: &Shape,
        levels: &[Name],
        first: &[&NodeName],
        mut usable_resources: impl FnMut(&NodeState) -> Option<Resources>,
    ) -> Option<Vec<Slice>> {
        let mut fit = |name: &NodeName| {
            let is_labelled =
                |it: &&NodeState| shape.within.iter().all(|key| it.node.labels.contains_key(key));
            let state = ledger.node(name).filter(is_labelled)?;
            let room = usable_resources(state).filter(|room| room.can_fit(&state.node, shape))?;
            Some(Fit { node: &state.node, room })
        };
        if shape.nodes > 1 {
            return self.choose_gang(shape, levels, first, fit)?.iter().map(|fit| fit.slice(shape)).collect();
        }
        let slice = match first.iter().find_map(|name| fit(name)) {
            Some(own) => own.slice(shape),
            None => self.choose_one(shape, fit),
        };
        slice.map(|slice| vec![slice])
    }

    /// Whether [`Free::choose`] would find slices. It compares no prices.
    pub fn has_room(
        &self,
        ledger: &Ledger,
        shape: &Shape,
        mut usable_resources: impl FnMut(&NodeState) -> Option<Resources>,
    ) -> bool {
        if shape.within.is_some() {
            return self.choose(ledger, shape, &[], &[], usable_resources).is_some();
        }
        let fits = |name: &NodeName| {
            let state = ledger.node(name)?;
            usable_resources(state)?.can_fit(&state.node, shape).then_some(())
        };
        self.index.search(shape, shape.nodes as usize, fits).len() == shape.nodes as usize
    }

    fn choose_one<'a>(
        &self,
        shape: &Shape,
        mut fit: impl FnMut(&NodeName) -> Option<Fit<'a>>,
    ) -> Option<Slice> {
        let tightest = self.index.search(shape, 1, &mut fit).pop()?;
        let is_plain = matches!(shape.gpus, GpuNeed::Whole(_)) && self.demand.classes().len() < 2;
        if shape.is_pinned() || is_plain || matches!(shape.gpus, GpuNeed::Mig(_)) {
            return tightest.slice(shape);
        }
        let mut names = vec![&tightest.node.name];
        for name in self.index.sample(shape, REMAINDERS, CANDIDATES) {
            names.extend(Some(name).filter(|name| !names.contains(name)));
        }
        let quote = |name| Some((name, self.prices.quote(&self.nodes[name].stock, shape)?));
        let mut quotes: Vec<(&NodeName, _)> = names.into_iter().filter_map(quote).collect();
        while let Some(least) = quotes.iter().map(|(_, quote)| quote.cost).min() {
            let fullest =
                quotes.iter().position(|(_, quote)| quote.cost <= least + least.abs() / TOLERANCE)?;
            let (name, quote) = quotes.remove(fullest);
            if *name == tightest.node.name {
                return tightest.slice_as(quote, shape);
            }
            if let Some(fit) = fit(name) {
                return fit.slice_as(quote, shape);
            }
        }
        tightest.slice(shape)
    }
}
