//! The signals that a shim gets itself. They are blocked, and taken as events.

use std::io;
use std::sync::mpsc::Sender;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use super::Desire;
use super::cgroup::scope;
use super::watch::Event;

/// What stops the agent must not stop its jobs.
pub fn blocked() -> SigSet {
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, scope::STOP_SIGNAL])
}

fn of_shutdown() -> SigSet {
    SigSet::from_iter([Signal::SIGTERM, scope::STOP_SIGNAL])
}

fn event_for(number: i32) -> Event {
    match number == Signal::SIGTERM as i32 {
        true => Event::Shutdown,
        false => Event::Desire(Desire { is_shutting_down: true, ..Desire::default() }),
    }
}

/// From now on, on a thread of its own.
pub fn forward(events: Sender<Event>) -> io::Result<()> {
    let forward = move || {
        while of_shutdown().wait().is_ok_and(|signal| events.send(event_for(signal as i32)).is_ok()) {}
    };
    std::thread::Builder::new().spawn(forward).map(drop)
}

/// For the time before [`forward`]. The descriptor can be read while a signal is pending.
pub fn descriptor() -> io::Result<SignalFd> {
    Ok(SignalFd::with_flags(&of_shutdown(), SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?)
}

/// Returns whether any was pending.
pub fn forward_pending(descriptor: &SignalFd, events: &Sender<Event>) -> bool {
    let pending = std::iter::from_fn(|| descriptor.read_signal().ok()?);
    pending.filter(|signal| events.send(event_for(signal.ssi_signo as i32)).is_ok()).count() > 0
}
