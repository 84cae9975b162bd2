//! The terminal of a command that stands in for one on a node.

use std::io::{self, IsTerminal};

use nix::libc;
use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};

use crate::wire::api;

/// A command in the background that reads its terminal is stopped.
pub fn has_input() -> bool {
    !io::stdin().is_terminal()
        || nix::unistd::tcgetpgrp(io::stdin()).ok().is_none_or(|it| it == nix::unistd::getpgrp())
}

/// The size of the terminal, if none of the three streams is redirected.
pub fn size() -> Option<api::Terminal> {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the kernel writes one `winsize`, during the call.
    let is_known = unsafe { libc::ioctl(libc::STDOUT_FILENO, libc::TIOCGWINSZ, &raw mut size) } == 0;
    (is_known && io::stdin().is_terminal() && io::stderr().is_terminal() && has_input())
        .then(|| api::Terminal { rows: size.ws_row.into(), columns: size.ws_col.into() })
}

/// While it lives, every key goes to the other side, Ctrl-C too.
pub struct Raw(Termios);

impl Raw {
    pub fn enter() -> Option<Raw> {
        let before = tcgetattr(io::stdin()).ok()?;
        let mut raw = before.clone();
        cfmakeraw(&mut raw);
        tcsetattr(io::stdin(), SetArg::TCSANOW, &raw).ok().map(|()| Raw(before))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let _closed = tcsetattr(io::stdin(), SetArg::TCSANOW, &self.0);
    }
}
