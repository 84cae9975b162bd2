//! Prints the tasks' output, on a thread of its own, since a write may wait for as long as its reader likes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::Arc;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::sync::mpsc;

use super::News;
use super::node::Report;
use crate::wire::api::step_event::Kind;

/// A line that is longer is printed in pieces.
const LINE_BYTES: usize = 64 << 10;

/// Where one stream of one task goes.
#[derive(Clone)]
pub enum Destination {
    Stdout,
    Stderr,
    File(Arc<File>),
    Nowhere,
}

pub struct Output {
    /// For each task by its rank, where its stdout and its stderr go.
    pub destinations: Vec<[Destination; 2]>,
    /// Each line starts with its task's rank.
    pub has_labels: bool,
    /// Output is passed on as it comes. Otherwise only whole lines are, so that those of different tasks do not mix.
    pub is_unbuffered: bool,
}

/// One stream of one task.
#[derive(Default)]
struct Line {
    unfinished: Vec<u8>,
    is_begun: bool,
}

struct Printer {
    output: Output,
    label_width: usize,
    lines: BTreeMap<(u32, usize), Line>,
    /// The tasks that have exited, by their nodes.
    exited: BTreeMap<usize, Vec<u32>>,
    news: mpsc::UnboundedSender<News>,
    has_failed: bool,
}

/// Past the buffer of `io::stdout`, and also if another process has made the file non-blocking.
fn write_all(file: impl AsFd, mut data: &[u8]) -> io::Result<()> {
    while !data.is_empty() {
        match nix::unistd::write(&file, data) {
            Ok(length) => data = &data[length..],
            Err(nix::Error::EAGAIN | nix::Error::EINTR) => {
                let _interrupted =
                    poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLOUT)], PollTimeout::NONE);
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

impl Output {
    /// The news ends when the last sender of reports has been dropped.
    pub(super) fn start(
        mut self,
        tasks: u32,
    ) -> (mpsc::Sender<(usize, Report)>, mpsc::UnboundedReceiver<News>) {
        let ((reports, mut inbox), (news, outbox)) = (mpsc::channel(16), mpsc::unbounded_channel());
        self.is_unbuffered |= tasks == 1;
        let label_width = tasks.saturating_sub(1).to_string().len();
        let mut printer = Printer {
            output: self,
            label_width,
            lines: BTreeMap::new(),
            exited: BTreeMap::new(),
            news,
            has_failed: false,
        };
        std::thread::spawn(move || {
            while let Some((node, report)) = inbox.blocking_recv() {
                printer.take(node, report);
            }
        });
        (reports, outbox)
    }
}

impl Printer {
    fn tell(&self, news: News) {
        let _nobody_listens = self.news.send(news);
    }

    fn take(&mut self, node: usize, report: Report) {
        let events = match report {
            Report::Events(events) => events,
            Report::Trouble(why) => return self.tell(News::Trouble(why)),
            Report::Done => return self.finish_node(node),
        };
        for (task, kind) in events.into_iter().filter_map(|event| Some((event.task, event.kind?))) {
            match kind {
                Kind::Stdout(data) => self.print(task, 0, &data),
                Kind::Stderr(data) => self.print(task, 1, &data),
                Kind::Channel(data) => self.tell(News::Channel { node, task, data }),
                Kind::Exit(exit) => {
                    (0..2).for_each(|stream| self.finish(task, stream));
                    self.exited.entry(node).or_default().push(task);
                    self.tell(News::Exited { node, task, exit });
                }
            }
        }
    }

    /// A task's children may have written after it had exited.
    fn finish_node(&mut self, node: usize) {
        for task in self.exited.remove(&node).unwrap_or_default() {
            (0..2).for_each(|stream| self.finish(task, stream));
        }
        self.tell(News::NodeDone(node));
    }

    fn print(&mut self, task: u32, stream: usize, data: &[u8]) {
        let mut text = match self.lines.get_mut(&(task, stream)) {
            Some(line) => std::mem::take(&mut line.unfinished),
            None => Vec::new(),
        };
        text.extend(data);
        let whole = text.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        // A progress bar ends its lines with a carriage return alone.
        let goes_whole =
            self.output.is_unbuffered || text.len() - whole > LINE_BYTES || text[whole..].contains(&b'\r');
        let unfinished = if goes_whole { Vec::new() } else { text.split_off(whole) };
        self.write(task, stream, &text);
        self.lines.entry((task, stream)).or_default().unfinished = unfinished;
    }

    fn finish(&mut self, task: u32, stream: usize) {
        let Some(line) = self.lines.get_mut(&(task, stream)) else { return };
        let mut rest = std::mem::take(&mut line.unfinished);
        rest.extend((self.output.has_labels && (line.is_begun || !rest.is_empty())).then_some(b'\n'));
        self.write(task, stream, &rest);
    }

    fn write(&mut self, task: u32, stream: usize, data: &[u8]) {
        let (line, mut labelled) = (self.lines.entry((task, stream)).or_default(), Vec::new());
        for piece in data.split_inclusive(|&byte| byte == b'\n').filter(|_| self.output.has_labels) {
            if !line.is_begun {
                let _in_memory = write!(labelled, "{task:>width$}: ", width = self.label_width);
            }
            labelled.extend(piece);
            line.is_begun = !piece.ends_with(b"\n");
        }
        let data = if self.output.has_labels { &labelled } else { data };
        let written = match self.output.destinations.get(task as usize).map(|both| &both[stream]) {
            Some(Destination::Stdout) => write_all(io::stdout(), data),
            Some(Destination::Stderr) => write_all(io::stderr(), data),
            Some(Destination::File(file)) => write_all(file, data),
            Some(Destination::Nowhere) | None => Ok(()),
        };
        if let Some(error) = written.err().filter(|_| !std::mem::replace(&mut self.has_failed, true)) {
            self.tell(match error.kind() {
                io::ErrorKind::BrokenPipe => News::OutputClosed,
                _ => News::Trouble(format!("the output cannot be written: {error}")),
            });
        }
    }
}
