//! The signals that ask a command to stop.

use std::io;

use futures_util::FutureExt;
use futures_util::future::select_all;
use nix::sys::signal::Signal;
use tokio::signal::unix::{self, SignalKind};

pub const STOPPING: [Signal; 3] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP];

/// From its making, these signals no longer end the process.
pub struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    /// Under `nohup`, SIGHUP stays ignored.
    pub fn catch(signals: &[Signal]) -> io::Result<Signals> {
        let wanted = signals.iter().filter(|&&signal| signal != Signal::SIGHUP || !is_ignored(signal));
        let caught = wanted.map(|&signal| Ok((signal, unix::signal(SignalKind::from_raw(signal as i32))?)));
        caught.collect::<io::Result<_>>().map(Signals)
    }

    pub async fn next_stopping(&mut self) -> Signal {
        loop {
            match self.next().await {
                signal if is_stopping(signal) => return signal,
                _ => {}
            }
        }
    }

    pub async fn next(&mut self) -> Signal {
        let waits = self.0.iter_mut().map(|(signal, stream)| Box::pin(stream.recv().map(|_| *signal)));
        select_all(waits).await.0
    }
}

fn is_ignored(signal: Signal) -> bool {
    super::tree::ignores(nix::unistd::Pid::this(), signal as i32)
}

pub fn is_stopping(signal: Signal) -> bool {
    STOPPING.contains(&signal) || signal == Signal::SIGQUIT
}

/// The exit code that a shell gives to a process that `signal` ended.
pub fn exit_code(signal: Signal) -> u8 {
    128 + signal as u8
}
