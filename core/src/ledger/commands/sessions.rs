//! The commands that follow from what agents say, and from their silence.

use std::sync::Arc;

use crate::ledger::{Effects, Ledger, NodeState, Violation};
use crate::model::{
    Agent, Ending, EventKind, GpuUuid, Lease, Node, NodeName, OnLost, Part, Refusal, RefusalKind, Resources,
    Session, Text, Time, limits,
};

/// When a job on a silent node is given up. Its TTL runs from the grant at the earliest.
fn given_up_at(lease: &Lease, session: &Session) -> Option<Time> {
    lease.job.as_ref().filter(|job| job.spec.on_lost != OnLost::Wait)?;
    Some(session.heard.max(lease.held()?.at) + lease.request.ttl)
}

fn without_mig(node: &Node) -> Node {
    let mut node = node.clone();
    node.gpus.iter_mut().for_each(|gpu| gpu.mig = None);
    node
}

impl Ledger {
    /// The jobs that the node's agent is to run.
    pub fn at_work<'a>(&'a self, state: &'a NodeState) -> impl Iterator<Item = (Part, &'a Arc<Lease>)> {
        self.holders(state).filter_map(|lease| {
            let node = state.node.name.clone();
            Some((Part { lease: lease.id, token: lease.token_on(&node)?, node }, lease))
        })
    }

    /// The earliest time at which some node's silence changes something.
    pub fn next_silence(&self) -> Option<&(Time, NodeName)> {
        self.index.silences.get_min()
    }

    /// The node that has the GPU with this UUID.
    pub fn home_of(&self, uuid: &GpuUuid) -> Option<&NodeName> {
        self.index.gpus.get(uuid)
    }

    /// Whether `agent` may speak for the node.
    pub fn check_agent(&self, name: &NodeName, agent: &Agent) -> Result<(), Refusal> {
        let Some((state, session)) = self.node(name).and_then(|it| Some((it, it.session.as_ref()?))) else {
            return Ok(());
        };
        if session.agent.id == agent.id && session.agent.run > agent.run {
            return Refusal::conflict(format!(
                "a newer agent with a copy of this one's directory runs node {name}"
            ));
        }
        if session.agent.id != agent.id && !session.is_silent {
            return Refusal::conflict(format!(
                "node {name} has another agent; stop that one, or choose another --name"
            ));
        }
        if session.agent.id != agent.id && self.at_work(state).next().is_some() {
            return Refusal::conflict(format!(
                "node {name} has jobs from an agent with another directory; if they have stopped, run \
                 `gpulease node remove {name}`"
            ));
        }
        Ok(())
    }

    /// Whether the node can become `node` under the leases that it has.
    pub fn check_refit(&self, node: &Node) -> Result<(), Refusal> {
        let Some(state) = self.node(&node.name) else {
            return match self.nodes.len() < limits::NODES {
                true => Ok(()),
                false => Err(Refusal::full(RefusalKind::Conflict, "nodes", limits::NODES)),
            };
        };
        let mut room = Resources::of(node);
        for lease in self.holders(state) {
            let slice = lease.slice_on(&node.name).map(|slice| slice.renumbered(node));
            let slice = slice.filter(|it| it.satisfies(node, &lease.request.shape));
            slice.iter().for_each(|slice| room.take(node, slice));
            if slice.is_none() || room.is_overdrawn() {
                return Refusal::conflict(format!("its hardware has changed under lease {}", lease.id));
            }
        }
        Ok(())
    }

    pub(crate) fn join(&mut self, agent: Agent, node: &Node, effects: &mut Effects) -> Result<(), Refusal> {
        let name = &node.name;
        self.check_agent(name, &agent)?;
        self.check_hardware(std::slice::from_ref(node))?;
        self.check_refit(node)?;

        match self.node(name).map(|state| &*state.hardware) {
            Some(known) if known == node => {}
            // Instances come and go with jobs, which must not cost others their claims.
            Some(known) if without_mig(known) == without_mig(node) => {
                self.node_mut(name).hardware = Arc::new(node.clone());
                self.retune(name, effects);
            }
            _ => {
                self.drop_claims(name, effects);
                self.refit(Arc::new(node.clone()));
                effects.nodes.push(name.clone());
            }
        }
        let heard = self.now();
        match &mut self.node_mut(name).session {
            Some(session) if session.agent.id == agent.id => session.agent = agent,
            other => {
                *other =
                    Some(Session { agent, heard, is_silent: false, stamp: 0, closed: None, problem: None });
                self.close(name, effects);
            }
        }
        self.time_silence(name);
        Ok(())
    }

    fn session_mut(&mut self, name: &NodeName) -> Result<&mut Session, Violation> {
        let state = self.nodes.get_mut(name).filter(|state| state.session.is_some());
        let session = state.and_then(|state| Arc::make_mut(state).session.as_mut());
        session.ok_or_else(|| Violation::Node(name.clone(), "has no agent"))
    }

    pub(crate) fn heartbeat(&mut self, name: &NodeName) -> Result<(), Violation> {
        let now = self.now();
        let session = self.session_mut(name)?;
        (session.heard, session.is_silent) = (now, false);
        self.time_silence(name);
        Ok(())
    }

    pub(crate) fn open(&mut self, name: &NodeName, effects: &mut Effects) -> Result<(), Violation> {
        let session = self.session_mut(name)?;
        if session.is_silent {
            return Err(Violation::Node(name.clone(), "is silent"));
        }
        (session.closed, session.problem) = (None, None);
        effects.nodes.push(name.clone());
        self.announce(EventKind::NodeUp(name.clone()), None, effects);
        Ok(())
    }

    pub(crate) fn blame(
        &mut self,
        name: &NodeName,
        problem: &Text,
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        self.session_mut(name)?.problem = Some(problem.clone());
        self.close(name, effects);
        self.announce(EventKind::NodeDown { node: name.clone(), why: problem.clone() }, None, effects);
        Ok(())
    }

    /// Acts on the node's silence, which has lasted long enough for the session or for some job.
    pub(crate) fn silence(&mut self, name: &NodeName, effects: &mut Effects) -> Result<(), Violation> {
        let now = self.now();
        if self.node(name).and_then(|state| state.silence).is_none_or(|due| due > now) {
            return Err(Violation::Node(name.clone(), "has not been silent for long enough"));
        }
        let session = self.session_mut(name)?;
        let was = session.clone();
        session.is_silent = session.heard + session.agent.ttl <= now;
        if session.is_silent != was.is_silent || was.closed.is_none() {
            let why = if session.is_silent {
                "its agent is silent"
            } else {
                "its agent was silent for a job's TTL"
            };
            self.announce(EventKind::NodeDown { node: name.clone(), why: why.into() }, None, effects);
        }
        let is_overdue = |lease: &Lease| given_up_at(lease, &was).is_some_and(|due| due <= now);
        self.give_up(name, is_overdue, "was lost", effects)
    }

    pub(crate) fn remove_node(&mut self, name: &NodeName, effects: &mut Effects) -> Result<(), Violation> {
        let state = self.node(name).ok_or_else(|| Refusal::no_such_node(name))?;
        if state.is_in_touch() {
            let advice = "stop the agent, and wait until `gpulease nodes` shows the node as silent";
            return Ok(Refusal::conflict(format!("the agent of node {name} is in touch; {advice}"))?);
        }
        // The part that is over of a job on several nodes is still charged here.
        let stays = |lease: &&Arc<Lease>| {
            let others_at_work = |job: &crate::model::Job| {
                job.progress.gone.len() + usize::from(!job.progress.gone.contains(name))
                    < lease.slices().len()
            };
            lease.job.as_deref().is_none_or(others_at_work)
        };
        let is_pending = match self.holders(state).find(stays) {
            Some(lease) if self.holders(state).any(|it| it.job.is_none()) => {
                return Ok(Refusal::conflict(format!(
                    "node {name} has leases, such as {}; release them first",
                    lease.id
                ))?);
            }
            found => found.is_some(),
        };
        self.give_up(name, |_| true, "was removed", effects)?;
        if !is_pending {
            self.erase_node(name).iter().for_each(|old| self.forget_marks(&old.node));
            effects.nodes.push(name.clone());
            self.announce(EventKind::NodeRemoved(name.clone()), None, effects);
        }
        Ok(())
    }

    pub(crate) fn give_up_on(&mut self, part: &Part, effects: &mut Effects) -> Result<(), Violation> {
        let ending = Ending::lost(format!("its processes on {} would not die", part.node));
        self.finish(part, &ending, effects)?;
        self.close(&part.node, effects);
        Ok(())
    }

    fn give_up(
        &mut self,
        name: &NodeName,
        is_chosen: impl Fn(&Lease) -> bool,
        how: &str,
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        let chosen = self.at_work(&self.nodes[name]).filter(|(_, lease)| is_chosen(lease));
        // An attempt is charged for as long as it is known to have run.
        let heard =
            self.nodes[name].session.as_ref().map(|session| session.heard).filter(|_| self.keeps_charges());
        let with_time = chosen
            .map(|(part, lease)| (part, heard.zip(lease.held()).map(|(heard, grant)| heard - grant.at)));
        for (part, ran) in with_time.collect::<Vec<_>>() {
            self.finish(&part, &Ending { ran, ..Ending::lost(format!("node {name} {how}")) }, effects)?;
        }
        self.close(name, effects);
        Ok(())
    }

    pub(crate) fn close(&mut self, name: &NodeName, effects: &mut Effects) {
        self.drop_claims(name, effects);
        self.restamp(name, effects);
        if let Ok(session) = self.session_mut(name) {
            session.closed = Some(session.stamp);
        }
    }

    /// Marks a change in what is wanted of the node.
    pub(crate) fn restamp(&mut self, name: &NodeName, effects: &mut Effects) {
        let stamp = self.last_stamp + 1;
        if let Ok(session) = self.session_mut(name) {
            session.stamp = stamp;
            self.last_stamp = stamp;
            self.time_silence(name);
            effects.nodes.push(name.clone());
        }
    }

    pub(crate) fn time_silence(&mut self, name: &NodeName) {
        let state = &self.nodes[name];
        let due = state.session.as_ref().and_then(|session| {
            let own = (!session.is_silent).then(|| session.heard + session.agent.ttl);
            self.at_work(state).filter_map(|(_, lease)| given_up_at(lease, session)).chain(own).min()
        });
        if let Some(before) = std::mem::replace(&mut self.node_mut(name).silence, due) {
            self.index.silences.remove(&(before, name.clone()));
        }
        self.index.silences.extend(due.map(|due| (due, name.clone())));
    }
}
