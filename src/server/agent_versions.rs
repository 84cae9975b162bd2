//! How far each agent has come with a change that must reach all of them: a new format, or a new CA.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use crate::ledger::Ledger;
use crate::model::NodeName;

/// The number that each agent has last reported to this coordinator. It is kept only while a change is under way.
#[derive(Default)]
pub struct AgentVersions(Mutex<BTreeMap<NodeName, u64>>);

impl AgentVersions {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<NodeName, u64>> {
        self.0.lock().expect("a panic stops the process")
    }

    pub fn note(&self, node: &NodeName, version: u64) {
        self.lock().insert(node.clone(), version);
    }

    pub fn clear(&self) {
        self.lock().clear();
    }

    /// The nodes whose agents are in touch and are not known to have reached `wanted`, each with what its agent has
    /// reported here, if anything.
    pub fn below(&self, wanted: u64, ledger: &Ledger) -> Vec<(NodeName, Option<u64>)> {
        let reported = self.lock();
        let in_touch = ledger.nodes("").filter(|it| it.is_in_touch()).map(|it| &it.node.name);
        let all = in_touch.map(|name| (name, reported.get(name).copied()));
        all.filter(|(_, known)| *known < Some(wanted)).map(|(name, known)| (name.clone(), known)).collect()
    }
}
