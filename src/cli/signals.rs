//! Signals, as the commands catch and read them.

use nix::sys::signal::Signal;

use crate::model::Invalid;
pub use crate::process::signals::*;

pub fn parse(text: &str) -> Result<Signal, Invalid> {
    crate::input::amounts::signal("the value", text)
}
