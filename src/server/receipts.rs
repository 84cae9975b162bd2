//! Signs a receipt for each answer, and halts the cluster when a caller shows one that the ledger lacks.
//!
//! The key comes from files outside `data/`, so an old copy of the data has the same one, no user knows it,
//! and a cluster that was restored from a backup has another.

use ring::hmac;
use tonic::Result;
use tonic::codegen::http::{HeaderMap, HeaderValue};

use super::access::auth::{bearer_in, identify};
use super::{Coordinator, Route};
use crate::config::unix_ms;
use crate::leader::Call;
use crate::ledger::counter_floor;
use crate::model::{Counters, Evidence, NodeName, Receipt, Refusal, RefusalKind, Report, Text};
use crate::wire::{RECEIPT_HEADER, api, come_back_after, unavailable};

/// How long an agent waits before it asks a halted cluster for work again.
const POLL_AGAIN: std::time::Duration = std::time::Duration::from_secs(1);

/// Clients keep the receipt whose first three numbers are the highest.
fn sign(key: &hmac::Key, receipt: &Receipt) -> String {
    let Receipt { generation, epoch, sequence, epoch_began_unix_ms, counters } = receipt;
    let Counters { lease, token } = counters;
    let text = format!("{generation}.{epoch}.{sequence}.{epoch_began_unix_ms}.{lease}.{token}");
    let signature = hex::encode(hmac::sign(key, text.as_bytes()));
    format!("{text}.{signature}")
}

fn has_signed(key: &hmac::Key, text: &str, signature: &str) -> bool {
    hex::decode(signature).is_ok_and(|signature| hmac::verify(key, text.as_bytes(), &signature).is_ok())
}

fn parse(text: &str) -> Option<Receipt> {
    let mut numbers = text.split('.').map(|number| number.parse().ok());
    let mut next = || numbers.next().flatten();
    Some(Receipt {
        generation: next()?,
        epoch: next()?,
        sequence: next()?,
        epoch_began_unix_ms: next()?,
        counters: Counters { lease: next()?, token: next()? },
    })
}

impl Coordinator {
    /// A halted cluster gives none, so that its witnesses keep their evidence.
    pub(super) fn receipt(&self) -> Option<HeaderValue> {
        let receipt =
            self.member.replica.peek(|it| it.ledger.receipt().filter(|_| it.ledger.halt().is_none()));
        HeaderValue::from_str(&sign(&self.keys.borrow().receipt_key, &receipt?)).ok()
    }

    /// Why the cluster is halted, if it is.
    pub(super) fn halt(&self) -> Option<String> {
        self.member.replica.peek(|applied| applied.ledger.halt().map(ToString::to_string))
    }

    /// A receipt counts without a valid token, which may be among the lost changes.
    pub(super) async fn check_receipt(&self, headers: &HeaderMap) -> Result<()> {
        let shown = headers.get(RECEIPT_HEADER).and_then(|header| header.to_str().ok()?.rsplit_once('.'));
        let Some((text, signature)) = shown else { return Ok(()) };
        let is_missing = |receipt: &Receipt| self.member.replica.peek(|it| it.ledger.lacks(receipt));
        let Some(receipt) = parse(text).filter(is_missing) else { return Ok(()) };
        // A follower, which answers only for the status, may simply lag.
        if *self.route.borrow() != Route::Here
            || !has_signed(&self.keys.borrow().receipt_key, text, signature)
        {
            return Ok(());
        }
        let caller = bearer_in(headers).and_then(|hash| self.member.replica.peek(|it| identify(it, &hash)));
        let witness = caller.map_or("a client".into(), |it| format!("{} {}", it.role.as_str(), it.user));
        self.weigh(&witness, Evidence::Receipt(receipt)).await
    }

    pub(super) async fn check_report(&self, report: &Report) -> Result<()> {
        let tokens = report.running.iter().map(|it| it.0).chain(report.ended.iter().map(|it| it.0));
        self.check_agents_numbers(&report.name, report.stamp, tokens.max().unwrap_or(0)).await
    }

    pub(super) async fn check_poll(&self, node: &NodeName, poll: &api::PollRequest) -> Result<()> {
        self.check_agents_numbers(node, poll.after, poll.known.iter().copied().max().unwrap_or(0)).await?;
        self.check_halt("Poll")
    }

    /// For an agent that has no receipt. Numbers that no cluster can have counted to by now are ignored,
    /// since a recovery could not start above them.
    async fn check_agents_numbers(&self, node: &NodeName, revision: u64, token: u64) -> Result<()> {
        if revision.max(token) >= counter_floor(unix_ms()) {
            return Ok(());
        }
        self.weigh(&format!("agent {node}"), Evidence::Report { revision, token }).await
    }

    /// Returns once the cluster has halted, or has found no reason to.
    pub(super) async fn weigh(&self, witness: &str, evidence: Evidence) -> Result<()> {
        let witness = Text::clip(witness);
        if self.member.replica.peek(|applied| applied.ledger.halt_for(&witness, &evidence).is_none()) {
            return Ok(());
        }
        let was_halted = self.halt().is_some();
        if let Err(status) = self.change_itself(Call::WeighEvidence { witness, evidence }).await {
            return Err(unavailable(format!(
                "the ledger may lack what this caller has seen: {}",
                status.message()
            )));
        }
        if let Some(halt) = self.halt().filter(|_| !was_halted) {
            tracing::error!("{halt}");
        }
        Ok(())
    }

    /// Turns away the calls that would act on a halted ledger's word, and that the leader's loop never sees.
    pub(super) fn check_halt(&self, path: &str) -> Result<()> {
        let method = path
            .rsplit('/')
            .next()
            .filter(|method| ["Poll", "Relay", "OpenStream", "Check"].contains(method));
        match method.and_then(|method| Some((method, self.halt()?))) {
            Some(("Poll", halt)) => Err(come_back_after(POLL_AGAIN, halt)),
            Some((_, halt)) => Err(Refusal::new(RefusalKind::Conflict, halt).into()),
            None => Ok(()),
        }
    }
}
