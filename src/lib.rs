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
//! A program that needs only the client sets `default-features = false`, and then compiles no coordinator or agent.
//!
//! What these pages show is stable. The hidden modules are the inside of the `gpulease` program,
//! public only for its tests, and change without notice.

#[warn(missing_docs)]
// Some calls are made only by agents and the command line.
#[cfg_attr(not(feature = "program"), allow(dead_code, unused_imports))]
pub mod client;

#[doc(hidden)]
pub use gpulease_core::{access, leader, ledger, model, schedule};

#[doc(hidden)]
pub mod calendar;
#[doc(hidden)]
pub mod config;
#[doc(hidden)]
pub mod input;
#[doc(hidden)]
pub mod wire;

#[cfg(feature = "program")]
#[doc(hidden)]
pub mod agent;
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod backup;
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod bench;
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod device;
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod history;
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod launch;
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod local;
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod metrics;
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod process;
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod raft;
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod server;
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod shim;
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod sim;
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod slurm;

pub use client::{Client, Error, Held, JobStream, Notice};
#[doc(inline)]
pub use config::ClientConfig;
#[doc(inline)]
pub use input::FileError;
#[doc(inline)]
pub use model::{Refusal, RefusalKind};
#[doc(inline)]
pub use wire::api;
