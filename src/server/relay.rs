//! Carries logs, input and signals between users and agents, so that a node needs no open port and a
//! user no route to it. Nothing here is logged: a lost errand is sent again by its caller.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use prost::Message;
use tokio::sync::{oneshot, watch};
use tokio::time::Instant;
use tonic::{Result, Status};

use super::Coordinator;
use super::kept::output::key_of;
use super::shares::SharedPool;
use crate::access;
use crate::ledger::Ledger;
use crate::model::{AttemptIdentity, Caller, FencingToken, NodeName, Refusal, RefusalKind, UserName, limits};
use crate::wire::{self, Bearer, api, unavailable};

/// How long an agent may take, beyond the longest wait that an errand can ask for.
const PATIENCE: Duration = Duration::from_secs(2);
/// The same for a read that waits for little or nothing. For as long again, further reads do not try the node.
const READ_PATIENCE: Duration = Duration::from_secs(4);

/// So many bytes of output or input count as one more call of their user.
const BYTES_PER_CALL: usize = 32 << 10;

struct Mailbox {
    places: SharedPool,
    queue: VecDeque<api::Dispatch>,
    awaited: BTreeMap<u64, oneshot::Sender<api::ErrandResult>>,
    posted: watch::Sender<()>,
    /// When the agent last polled or delivered.
    heard_at: Option<Instant>,
    /// When an errand was last given up, unless the agent has been heard since that errand was posted.
    unanswered_at: Option<Instant>,
}

impl Default for Mailbox {
    fn default() -> Mailbox {
        let places = SharedPool::new(limits::ERRANDS_PER_NODE);
        Mailbox {
            places,
            queue: VecDeque::new(),
            awaited: BTreeMap::new(),
            posted: watch::Sender::default(),
            heard_at: None,
            unanswered_at: None,
        }
    }
}

#[derive(Default)]
pub struct Errands(Mutex<BTreeMap<NodeName, Mailbox>>);

/// Takes its errand back when the caller has gone.
struct Posted<'a>(&'a Errands, NodeName, u64);

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        if let Some(mailbox) = self.0.lock().get_mut(&self.1) {
            mailbox.awaited.remove(&self.2);
            mailbox.queue.retain(|dispatch| dispatch.id != self.2);
        }
    }
}

impl Errands {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<NodeName, Mailbox>> {
        self.0.lock().expect("a panic stops the process")
    }

    pub fn watch(&self, node: &NodeName) -> watch::Receiver<()> {
        self.lock().entry(node.clone()).or_default().posted.subscribe()
    }

    /// As many as fit in a response.
    pub fn take(&self, node: &NodeName) -> Vec<api::Dispatch> {
        let (mut all, mut bytes) = (self.lock(), 0);
        let Some(mailbox) = all.get_mut(node) else { return Vec::new() };
        let next = || {
            let dispatch = if bytes < limits::PAGE_BYTES { mailbox.queue.pop_front() } else { None };
            dispatch.inspect(|dispatch| bytes += dispatch.encoded_len())
        };
        std::iter::from_fn(next).collect()
    }

    pub fn note_heard(&self, node: &NodeName) {
        if let Some(mailbox) = self.lock().get_mut(node) {
            (mailbox.heard_at, mailbox.unanswered_at) = (Some(Instant::now()), None);
        }
    }

    fn has_just_failed(&self, node: &NodeName) -> bool {
        let unanswered_at = self.lock().get(node).and_then(|mailbox| mailbox.unanswered_at);
        unanswered_at.is_some_and(|time| time.elapsed() < READ_PATIENCE)
    }

    pub fn deliver(&self, node: &NodeName, id: u64, result: api::ErrandResult) {
        self.note_heard(node);
        if let Some(caller) = self.lock().get_mut(node).and_then(|mailbox| mailbox.awaited.remove(&id)) {
            let _gone = caller.send(result);
        }
    }

    /// `None` if the agent has not answered within `patience`.
    pub(super) async fn send(
        &self,
        user: &UserName,
        node: NodeName,
        dispatch: api::Dispatch,
        patience: Duration,
    ) -> Result<Option<api::ErrandResult>> {
        let ((answer, result), id) = (oneshot::channel(), dispatch.id);
        let posted_at = Instant::now();
        let _place = {
            let mut all = self.lock();
            let mailbox = all.entry(node.clone()).or_default();
            let Some(place) = mailbox.places.take(user, 1) else {
                return Err(unavailable(format!("too many calls of {user} are waiting for node {node}")));
            };
            mailbox.awaited.insert(id, answer);
            mailbox.queue.push_back(dispatch);
            mailbox.posted.send_replace(());
            place
        };
        let posted = Posted(self, node, id);
        let result = tokio::time::timeout(patience, result).await.ok().and_then(Result::ok);
        if let Some(mailbox) = self.lock().get_mut(&posted.1).filter(|_| result.is_none())
            && mailbox.heard_at < Some(posted_at)
        {
            mailbox.unanswered_at = Some(Instant::now());
        }
        Ok(result)
    }
}

/// The node and token that `call` means, and whether the attempt is still wanted there.
pub(super) fn address(
    ledger: &Ledger,
    caller: &Caller,
    call: &api::RelayRequest,
) -> Result<(NodeName, FencingToken, bool), Refusal> {
    let (id, rank) = (call.id, call.rank as usize);
    let lease = ledger.find(id, RefusalKind::NotFound)?;
    access::check_owner(caller, lease)?;
    let missing = |what: String| Refusal::new(RefusalKind::NotFound, what);
    let job = lease
        .job
        .as_ref()
        .ok_or_else(|| missing(format!("lease {id} is held by a client, and is no job")))?;
    let present = lease.held().filter(|grant| grant.attempt == call.attempt);
    let present = present.and_then(|grant| Some((&grant.slices.get(rank)?.node, grant.token)));
    let past = job.past.iter().find(|attempt| attempt.number == call.attempt);
    let past = past.and_then(|attempt| Some((attempt.nodes.get(rank)?, attempt.token)));
    let (node, token) = present
        .or(past)
        .ok_or_else(|| missing(format!("job {id} has no rank {rank} in attempt {}", call.attempt)))?;
    Ok((node.clone(), token, lease.token_on(node) == Some(token)))
}

/// Why nothing can be asked of `node`, as far as the ledger knows.
pub(super) fn absence(ledger: &Ledger, node: &NodeName) -> Option<String> {
    match ledger.node(node).and_then(|state| state.session.as_ref()) {
        Some(session) => session.is_silent.then(|| format!("node {node} is silent")),
        None => Some(format!("node {node} has left the cluster")),
    }
}

/// A read of the job's own output, for which the kept end will do. An attached reader must miss nothing.
fn read_of_log(call: &api::RelayRequest) -> Option<api::errand::Read> {
    match call.errand.as_ref().filter(|errand| errand.process == 0)?.action {
        Some(api::errand::Action::Read(read)) if !read.acknowledge => Some(read),
        _ => None,
    }
}

/// What a reader gets of a node that cannot serve it, for the reason `why`.
fn in_place_of_node(kept: Option<api::ErrandResult>, why: String) -> Result<api::ErrandResult, Refusal> {
    match kept.filter(|kept| kept.is_over || !kept.output.is_empty()) {
        Some(kept) => Ok(api::ErrandResult { kept_because: Some(why), ..kept }),
        None => Err(Refusal::new(
            RefusalKind::Conflict,
            format!("{why}, and the coordinators have no more of it"),
        )),
    }
}

fn starts_a_command(call: &api::RelayRequest) -> bool {
    match call.errand.as_ref().and_then(|errand| errand.action.as_ref()) {
        Some(api::errand::Action::Step(step)) => {
            matches!(step.action, Some(api::step_errand::Action::Start(_)))
        }
        action => matches!(action, Some(api::errand::Action::Exec(_))),
    }
}

impl Coordinator {
    pub(super) async fn run_errand(
        &self,
        bearer: &Bearer,
        call: api::RelayRequest,
    ) -> Result<api::ErrandResult> {
        wire::check_errand(call.errand.as_ref().unwrap_or(&api::Errand::default()))?;
        let mut route = self.route.clone();
        route.mark_unchanged();
        let (applied, caller) = self.read(bearer).await?;
        let (node, token, is_wanted) = address(&applied.ledger, &caller, &call)?;
        let identity = applied.ledger.lease(call.id).map(|lease| AttemptIdentity::of(lease, call.attempt));
        let owner = applied.ledger.lease(call.id).map(|lease| lease.user.clone());
        let kept_key = applied.ledger.lease(call.id).map(|lease| key_of(lease, token, call.rank as usize));
        let (read, absence) = (read_of_log(&call), absence(&applied.ledger, &node));
        drop(applied);
        let kept = async || {
            let kept = self.kept_output(kept_key.clone()?, read?.offset).await?;
            self.charge(&caller, kept.encoded_len() / BYTES_PER_CALL);
            Some(kept)
        };
        let unanswering = || format!("node {node} is silent: its agent does not answer");
        match (absence, read) {
            (Some(why), None) => return Err(Refusal::new(RefusalKind::Conflict, why).into()),
            (Some(why), Some(_)) => return Ok(in_place_of_node(kept().await, why)?),
            (None, Some(_)) if self.errands.has_just_failed(&node) => {
                return Ok(in_place_of_node(kept().await, unanswering())?);
            }
            (None, _) => {}
        }
        if let Some(owner) = owner.filter(|owner| *owner != caller.user && starts_a_command(&call)) {
            self.note(caller.clone(), "exec", &format!("in job {} of {owner}", call.id)).await?;
        }
        // Random, so that a result meant for an earlier leader answers nothing here.
        let id = crate::config::random_number();
        let identity = identity.as_ref().map(wire::identity_to);
        let dispatch = api::Dispatch { id, token, errand: call.errand, is_wanted, identity, stream: None };
        let sent = dispatch.encoded_len();
        let longest = Duration::from(limits::ERRAND_WAIT) + PATIENCE;
        let patience = read
            .map_or(longest, |read| longest.min(Duration::from_millis(read.wait_ms.into()) + READ_PATIENCE));
        let result = tokio::select! {
            result = self.errands.send(&caller.user, node.clone(), dispatch, patience) => result,
            _ = route.changed() => Err(Status::unavailable("the leader changed during the call")),
        };
        let received = result.iter().flatten().map(Message::encoded_len).sum::<usize>();
        self.charge(&caller, (sent + received) / BYTES_PER_CALL);
        match result? {
            None if read.is_some() => Ok(in_place_of_node(kept().await, unanswering())?),
            None => Err(Status::unavailable(format!("the agent of node {node} did not answer"))),
            // The node has lost the log, so no more will come.
            Some(result) if result.problem.is_some() => Ok(match kept().await {
                Some(kept) => api::ErrandResult { is_over: true, kept_because: result.problem, ..kept },
                None => result,
            }),
            Some(result) => Ok(result),
        }
    }
}
