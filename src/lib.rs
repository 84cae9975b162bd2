//! A client for gpulease, a GPU lease broker whose every decision goes through a Raft log.
//!
//! ```no_run
//! use gpulease::{Client, ClientConfig, api::Request};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::new(&ClientConfig::find()?)?;
//! let held = client.hold(Request::default().with_gpus(2.0).with_priority(5)).await?;
//! for (node, device) in held.lease().devices() {
//!     println!("{node}: GPU {}, fencing token {}", device.index, held.token());
//! }
//! tokio::select! {
//!     () = train() => {}
//!     notice = held.notice() => println!("{}: checkpoint within {:?}", notice.reason, notice.time_left()),
//!     reason = held.lost() => println!("stop now: {reason}"),
//! }
//! held.release().await?;
//! # Ok(()) }
//! # async fn train() {}
//! ```
//!
//! What these pages show is stable. The hidden modules are the inside of the `gpulease` program,
//! public only for its tests, and change without notice.

#[warn(missing_docs)]
pub mod client;

#[doc(hidden)]
pub mod agent;
#[doc(hidden)]
pub mod backup;
#[doc(hidden)]
pub mod bench;
#[doc(hidden)]
pub mod calendar;
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod config;
#[doc(hidden)]
pub mod device;
#[doc(hidden)]
pub mod history;
#[doc(hidden)]
pub mod input;
#[doc(hidden)]
pub mod leader;
#[doc(hidden)]
pub mod ledger;
#[doc(hidden)]
pub mod local;
#[doc(hidden)]
pub mod metrics;
#[doc(hidden)]
pub mod model;
#[doc(hidden)]
pub mod raft;
#[doc(hidden)]
pub mod schedule;
#[doc(hidden)]
pub mod server;
#[doc(hidden)]
pub mod shim;
#[doc(hidden)]
pub mod sim;
#[doc(hidden)]
pub mod wire;

pub use client::{Client, Error, Held, Notice};
#[doc(inline)]
pub use config::ClientConfig;
#[doc(inline)]
pub use input::FileError;
#[doc(inline)]
pub use model::{Refusal, RefusalKind};
#[doc(inline)]
pub use wire::api;
