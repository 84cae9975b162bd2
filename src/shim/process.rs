//! One command of a job, its own or an exec, with its output and input.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::libc;
use nix::poll::{PollFd, PollFlags, poll};
use nix::unistd::Pid;

use super::enter::{Entry, Line};
use super::log::{FRAME_BYTES, Writer};
use super::{OUTPUT_BYTES_PER_SECOND, Reply, Size, lock};
use crate::model::frames::Stream;

/// More than a pipe holds. What comes after that, once the command has gone, is from another.
const LAST_BYTES: usize = 2 << 20;
const TAIL_BYTES: usize = 1 << 10;
const LOOK_MS: u16 = 200;

pub struct Process {
    pub pid: Pid,
    pub line: Line,
    output: Mutex<Output>,
    changed: Condvar,
    input: Mutex<Input>,
    terminal: Option<File>,
}

pub struct Output {
    pub log: Writer,
    /// Up to where a reader that must miss nothing has come.
    pub acknowledged: Option<u64>,
    /// The end of stderr, which may say why a container did not start.
    pub tail: Vec<u8>,
    pub has_exited: bool,
    pub is_drained: bool,
    /// Of an exec, once all its output is in.
    pub code: Option<u8>,
    pub touched: Instant,
    pub bytes_per_second: u64,
    /// How much the command has written, without the shim's own notes.
    pub stored_bytes: u64,
    /// Its output waits for the reader that must miss nothing.
    pub is_held_back: bool,
}

struct Input {
    file: Option<File>,
    taken: u64,
}

/// Copies a command's output into its log.
#[must_use]
pub struct Pump {
    process: Arc<Process>,
    sources: Vec<(Stream, File)>,
    buffer: Vec<u8>,
    /// How many bytes have come since the command exited.
    after_exit: usize,
    /// When the output so far would be through at the allowed rate.
    due: Instant,
}

pub struct Streams {
    pub log: Writer,
    pub has_input: bool,
    pub terminal: Option<Size>,
    pub is_attached: bool,
}

pub fn pipe() -> io::Result<(File, File)> {
    io::pipe().map(|(reader, writer)| (OwnedFd::from(reader).into(), OwnedFd::from(writer).into()))
}

/// Its two ends, neither of which another child inherits.
pub(super) fn open_terminal(owner: u32) -> io::Result<(File, File)> {
    let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    let ours = nix::pty::posix_openpt(flags)?;
    nix::pty::unlockpt(&ours)?;
    let theirs =
        nix::fcntl::open(nix::pty::ptsname_r(&ours)?.as_str(), flags, nix::sys::stat::Mode::empty())?;
    std::os::unix::fs::fchown(&theirs, Some(owner), None)?;
    Ok((ours.as_fd().try_clone_to_owned()?.into(), theirs.into()))
}

pub(super) fn resize(terminal: &File, (ws_row, ws_col): Size) {
    let size = libc::winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the kernel only reads `size`, during the call.
    unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSWINSZ, &raw const size) };
}

impl Process {
    pub fn spawn(
        mut entry: Entry,
        streams: Streams,
        start: impl FnOnce(&Entry, [File; 3]) -> io::Result<(Pid, Line)>,
    ) -> io::Result<(Arc<Process>, Pump)> {
        let (stdio, input, sources, terminal) = if let Some(size) = streams.terminal {
            let (ours, theirs) = open_terminal(entry.account.uid)?;
            resize(&ours, size);
            let stdio = [theirs.try_clone()?, theirs.try_clone()?, theirs];
            (stdio, Some(ours.try_clone()?), vec![(Stream::Stdout, ours.try_clone()?)], Some(ours))
        } else {
            let (stdin, out, err) = (streams.has_input.then(pipe).transpose()?.unzip(), pipe()?, pipe()?);
            // So that the job can open /dev/stdout.
            for end in [&out.1, &err.1].into_iter().chain(&stdin.0) {
                std::os::unix::fs::fchown(end, Some(entry.account.uid), None)?;
            }
            let stdio = [stdin.0.map_or_else(|| File::open("/dev/null"), Ok)?, out.1, err.1];
            (stdio, stdin.1, vec![(Stream::Stdout, out.0), (Stream::Stderr, err.0)], None)
        };
        input.iter().try_for_each(|file| fcntl(file, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map(drop))?;
        entry.has_terminal = terminal.is_some();
        let (pid, line) = start(&entry, stdio)?;
        let output = Mutex::new(Output {
            log: streams.log,
            acknowledged: streams.is_attached.then_some(0),
            tail: Vec::new(),
            has_exited: false,
            is_drained: false,
            code: None,
            touched: Instant::now(),
            bytes_per_second: OUTPUT_BYTES_PER_SECOND,
            stored_bytes: 0,
            is_held_back: false,
        });
        let input = Mutex::new(Input { file: input, taken: 0 });
        let process = Arc::new(Process { pid, line, output, changed: Condvar::new(), input, terminal });
        let pump = Pump {
            process: process.clone(),
            sources,
            buffer: Vec::new(),
            after_exit: 0,
            due: Instant::now(),
        };
        Ok((process, pump))
    }

    pub fn output(&self) -> MutexGuard<'_, Output> {
        lock(&self.output)
    }

    pub fn change(&self, change: impl FnOnce(&mut Output)) {
        change(&mut self.output());
        self.changed.notify_all();
    }

    /// Adds a line of our own to the log.
    pub fn note(&self, text: &str) {
        self.change(|output| output.log.write(Stream::Stderr, format!("gpulease: {text}\n").as_bytes()));
    }

    fn wait_while(
        &self,
        patience: Duration,
        holds: impl FnMut(&mut Output) -> bool,
    ) -> MutexGuard<'_, Output> {
        self.changed.wait_timeout_while(self.output(), patience, holds).unwrap_or_else(|it| it.into_inner()).0
    }

    /// Returns once all that the command wrote is in the log.
    pub fn drain(&self) {
        self.change(|output| output.has_exited = true);
        drop(self.wait_while(Duration::MAX, |output| !output.is_drained));
    }

    pub fn store(&self, stream: Stream, data: &[u8]) {
        let is_needed = |output: &Output| {
            output.log.would_drop_to().zip(output.acknowledged).is_some_and(|(to, seen)| seen < to)
        };
        let mut output = self.wait_while(Duration::MAX, |output| {
            output.is_held_back = is_needed(output) && !output.has_exited;
            output.is_held_back
        });
        output.stored_bytes += data.len() as u64;
        if output.log.would_drop_to().is_some() && !is_needed(&output) {
            output.log.rotate();
        }
        output.log.write(stream, data);
        if stream == Stream::Stderr || self.terminal.is_some() {
            output.tail.extend(&data[data.len().saturating_sub(TAIL_BYTES)..]);
            let excess = output.tail.len().saturating_sub(TAIL_BYTES);
            output.tail.drain(..excess);
        }
        self.changed.notify_all();
    }

    pub fn await_output(&self, offset: u64, wait: Duration, acknowledge: bool) -> Reply {
        self.change(|output| {
            output.acknowledged =
                output.acknowledged.map(|seen| if acknowledge { seen.max(offset) } else { seen })
        });
        let output = self.wait_while(wait, |output| output.log.end <= offset && output.code.is_none());
        Reply {
            offset: output.log.end,
            is_over: output.code.is_some(),
            code: output.code,
            ..Reply::default()
        }
    }

    /// Takes what it has not taken before, as far as the command reads it within a moment.
    pub fn write(&self, offset: u64, data: &[u8], is_last: bool) -> Reply {
        let mut input = lock(&self.input);
        let Input { file, taken } = &mut *input;
        let mut rest = taken.checked_sub(offset).and_then(|seen| data.get(usize::try_from(seen).ok()?..));
        while let (Some(open), Some(data @ [_, ..])) = (file.as_mut(), rest) {
            match open.write(data) {
                Ok(length) => (*taken, rest) = (*taken + length as u64, Some(&data[length..])),
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => *file = None,
                Err(_)
                    if poll(&mut [PollFd::new(open.as_fd(), PollFlags::POLLOUT)], 10 * LOOK_MS) == Ok(0) =>
                {
                    break;
                }
                // A terminal that nobody has open is ready, and takes nothing.
                Err(_) if self.output().is_drained => *file = None,
                Err(_) => {}
            }
        }
        if is_last && rest.is_some_and(<[u8]>::is_empty) {
            *file = None;
        }
        Reply { offset: *taken, is_over: file.is_none(), ..Reply::default() }
    }

    pub fn resize(&self, size: Size) {
        self.terminal.iter().for_each(|terminal| resize(terminal, size));
    }
}

impl Pump {
    /// On a thread of its own.
    pub fn start(self) -> io::Result<()> {
        std::thread::Builder::new().spawn(move || self.run()).map(drop)
    }

    /// On this thread, for a command that has exited.
    pub fn finish(self) {
        self.process.change(|output| output.has_exited = true);
        self.run();
    }

    /// Those that have not been read to their end.
    pub fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.sources.iter().map(|(_, file)| file.as_fd())
    }

    fn run(mut self) {
        while !self.sources.is_empty() && self.after_exit < LAST_BYTES {
            let has_exited = self.process.output().has_exited;
            if !self.copy_once(if has_exited { 0 } else { 5 * LOOK_MS }, has_exited) && has_exited {
                break;
            }
            let soon = Instant::now() + Duration::from_millis(LOOK_MS.into());
            std::thread::sleep(self.due.saturating_duration_since(soon));
        }
        self.process.change(|output| output.is_drained = true);
    }

    /// Reads once from each source that is ready. Returns false if none was within `wait_ms`.
    pub fn copy_once(&mut self, wait_ms: u16, has_exited: bool) -> bool {
        let rate = if has_exited { OUTPUT_BYTES_PER_SECOND } else { self.process.output().bytes_per_second };
        let mut polled: Vec<_> =
            self.sources().map(|source| PollFd::new(source, PollFlags::POLLIN)).collect();
        if poll(&mut polled, wait_ms) == Ok(0) {
            return false;
        }
        let mut are_ready = polled.iter().map(|it| it.any() == Some(true)).collect::<Vec<_>>().into_iter();
        // One byte is enough to find the end of a command that writes nothing.
        let has_data = polled.iter().any(|it| it.revents().is_some_and(|it| it.contains(PollFlags::POLLIN)));
        self.buffer.resize(if has_data { FRAME_BYTES } else { self.buffer.len().max(1) }, 0);
        self.sources.retain_mut(|(stream, file)| {
            match are_ready.next().filter(|&ready| ready).map(|_| file.read(&mut self.buffer)) {
                None => true,
                Some(Ok(length @ 1..)) => {
                    self.process.store(*stream, &self.buffer[..length]);
                    self.after_exit += if has_exited { length } else { 0 };
                    self.due =
                        self.due.max(Instant::now()) + Duration::from_secs_f64(length as f64 / rate as f64);
                    true
                }
                Some(Err(error)) => {
                    matches!(error.kind(), io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock)
                }
                Some(Ok(0)) => false,
            }
        });
        true
    }
}
