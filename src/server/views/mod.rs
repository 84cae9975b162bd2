//! Read-only views of the ledger, for lists, the dashboard and the metrics.

pub mod accounts;
pub mod bill;
pub mod census;
pub mod gauges;
pub mod history;
pub mod overview;
pub mod pages;
pub mod preview;
pub mod search;
pub mod status;
pub mod why_idle;
