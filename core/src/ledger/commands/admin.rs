//! The commands that change the fleet and who may call.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::ledger::ranges::node_in_range;
use crate::ledger::{Effects, Ledger};
use crate::model::{
    Caller, Credential, EventKind, Invalid, Node, Refusal, RefusalKind, Role, SecretHash, limits,
};

impl Ledger {
    /// Whether all of `nodes` can be added, or replace those of their names. One that is the same
    /// as it was may have leases.
    pub fn check_nodes(&self, nodes: &[Node]) -> Result<(), Refusal> {
        for node in nodes.iter().filter(|node| !self.has_node(node)) {
            match (&node.name, self.node(&node.name)) {
                (name, Some(state)) if state.session.is_some() => {
                    return Refusal::conflict(format!("node {name} has an agent, which says what it has"));
                }
                (name, Some(state)) if !state.is_idle() => {
                    return Refusal::conflict(format!(
                        "node {name} has leases, so it cannot be changed; release them first"
                    ));
                }
                _ => {}
            }
        }
        self.check_hardware(nodes)
    }

    pub(crate) fn check_hardware(&self, nodes: &[Node]) -> Result<(), Refusal> {
        let mut names = BTreeSet::new();
        if let Some(twice) = nodes.iter().find(|node| !names.insert(&node.name)) {
            return Refusal::conflict(format!("node {} is listed twice", twice.name));
        }
        let mut homes = BTreeMap::new();
        for node @ Node { name, gpus, .. } in nodes {
            if !node_in_range(node) {
                return Err(Invalid::new("node", format!("{name} has an amount out of range")).into());
            }
            for uuid in gpus.iter().map(|gpu| &gpu.uuid) {
                let stays = self.index.gpus.get(uuid).filter(|home| !names.contains(home));
                if let Some(other) = homes.insert(uuid, name).or(stays) {
                    return Refusal::conflict(format!(
                        "GPU {uuid} of node {name} is already on node {other}"
                    ));
                }
            }
        }
        let added = names.iter().filter(|name| self.node(name).is_none()).count();
        match self.nodes.len() + added > limits::NODES {
            true => Err(Refusal::full(RefusalKind::Conflict, "nodes", limits::NODES)),
            false => Ok(()),
        }
    }

    /// Whether the fleet has `node` exactly as it is.
    pub fn has_node(&self, node: &Node) -> bool {
        self.node(&node.name).is_some_and(|state| *state.hardware == *node)
    }

    pub(crate) fn put_nodes(&mut self, nodes: &[Node], effects: &mut Effects) -> Result<(), Refusal> {
        self.check_nodes(nodes)?;
        let changed: Vec<_> = nodes.iter().filter(|node| !self.has_node(node)).collect();
        // All first, since a GPU may move from one to another.
        for node in &changed {
            self.drop_claims(&node.name, effects);
            self.erase_node(&node.name);
        }
        for node in changed {
            self.refit(Arc::new(node.clone()));
            effects.nodes.push(node.name.clone());
        }
        self.announce(EventKind::NodesImported(nodes.len() as u32), None, effects);
        Ok(())
    }

    pub(crate) fn add_credential(
        &mut self,
        hash: SecretHash,
        caller: &Caller,
        expires_unix_ms: Option<u64>,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        if self.credentials.contains_key(&hash) {
            return Refusal::conflict("this secret has been used before; generate a new one");
        }
        if self.credentials.len() - self.index.sign_ins.len() >= limits::CREDENTIALS {
            return Err(Refusal::full(RefusalKind::Conflict, "tokens", limits::CREDENTIALS));
        }
        let created_unix_ms = self.clock.unix_ms;
        self.credentials.insert(
            hash,
            Credential {
                hash,
                caller: caller.clone(),
                created_unix_ms,
                revoked: false,
                expires_unix_ms,
                sign_in: None,
            },
        );
        self.announce(EventKind::TokenCreated, Some(&caller.user), effects);
        Ok(())
    }

    pub(crate) fn issue(
        &mut self,
        hash: SecretHash,
        caller: &Caller,
        expires_unix_ms: u64,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        let (before, long_ago) =
            (self.credentials.clone(), self.unix_ms().saturating_sub(limits::EXPIRED_TOKENS.as_millis()));
        // An admin's is kept, so that nobody can log in under that name and own their jobs.
        let tokens = before.values().filter(|it| it.sign_in.is_none());
        for old in tokens.filter(|it| it.has_expired(long_ago) && it.caller.role != Role::Admin) {
            self.credentials.remove(&old.hash);
        }
        self.add_credential(hash, caller, Some(expires_unix_ms), effects)
            .inspect_err(|_| self.credentials = before)
    }

    pub(crate) fn revoke(&mut self, hash: &SecretHash, effects: &mut Effects) -> Result<(), Refusal> {
        let Some(credential) = self.credentials.get(hash).cloned() else {
            return Err(Refusal::new(RefusalKind::NotFound, "there is no such token"));
        };
        if credential.sign_in.is_some() {
            self.credentials.insert(*hash, Credential { revoked: true, ..credential });
            return Ok(());
        }
        let lasts = |it: &Credential| it.is_valid(u64::MAX) && it.caller.role == Role::Admin;
        if !self.credentials().any(|other| other.hash != *hash && lasts(other)) {
            return Refusal::conflict(
                "this is the last admin token that never expires; create another before revoking it",
            );
        }
        self.end_sign_ins_of(&credential);
        self.announce(EventKind::TokenRevoked, Some(&credential.caller.user), effects);
        self.credentials.insert(*hash, Credential { revoked: true, ..credential });
        Ok(())
    }
}
