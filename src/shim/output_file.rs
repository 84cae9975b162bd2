//! Opens a job's files, and copies into the log what it appends to its `--output` file, so that `logs` shows it as any other output.
//!
//! The shim never opens them. The job's first process does, as the job's user, and hands over the descriptors.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Seek, SeekFrom, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use nix::libc;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recv, recvmsg, sendmsg};
use serde::{Deserialize, Serialize};

use super::log::FRAME_BYTES;
use super::process::Process;
use crate::model::frames::Stream;

/// The byte that carries the descriptor. Any other on the line is the start of a failure.
const MARK: [u8; 1] = *b" ";
const LOOKS_PER_SECOND: u64 = 4;
/// A file system that hangs delays the job's end by this long.
const LAST_LOOK: Duration = Duration::from_secs(2);
/// The least that one look copies, however many jobs share the account's rate.
const LEAST_BYTES: u64 = 256 << 10;

/// What goes with a job's output file.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Redirections {
    /// By default, stderr goes where stdout does.
    pub error: Option<PathBuf>,
    pub input: Option<PathBuf>,
    /// The files of stdout and stderr are emptied first.
    pub truncates: bool,
}

impl Redirections {
    /// Always appends, since the job's steps may write to the same file from other nodes.
    fn open(&self, path: &Path) -> io::Result<File> {
        let flags = if self.truncates { libc::O_TRUNC } else { 0 };
        File::options().create(true).append(true).custom_flags(flags).open(path)
    }

    /// In the job's process. An error says what the file is for.
    pub(super) fn apply<'a>(
        &'a self,
        output: Option<&'a Path>,
        command: &mut Command,
        line: &UnixStream,
    ) -> Result<(), (&'static str, &'a Path, io::Error)> {
        if let Some(path) = &self.input {
            command.stdin(File::open(path).map_err(|error| ("the input file", path.as_path(), error))?);
        }
        let open = |what, path: &'a Path| self.open(path).map_err(|error| (what, path, error));
        let out = output.map(|path| open("the output file", path)).transpose()?;
        let err = match (&self.error, out.as_ref().zip(output)) {
            (Some(path), _) => Some(open("the error file", path)?),
            (None, Some((out, path))) => {
                Some(out.try_clone().map_err(|error| ("the output file", path, error))?)
            }
            (None, None) => None,
        };
        if let Some(err) = err {
            let readable = output.zip(out.as_ref()).and_then(|(path, out)| reopen(path, out));
            let _the_log_goes_without = hand_over(line, &err, readable.as_ref());
            command.stderr(err);
        }
        out.map(|out| command.stdout(out));
        Ok(())
    }
}

/// `written`, which is at `path`, for reading from its end. A device, a pipe or an unreadable file is not copied.
fn reopen(path: &Path, written: &File) -> Option<File> {
    let written = written.metadata().ok().filter(|written| written.is_file())?;
    let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    file.metadata().ok().filter(|opened| (opened.dev(), opened.ino()) == (written.dev(), written.ino()))?;
    file.seek(SeekFrom::End(0)).ok().map(|_| file)
}

fn hand_over(line: &UnixStream, errors: &File, output: Option<&File>) -> io::Result<()> {
    let descriptors: Vec<_> = [errors].into_iter().chain(output).map(AsRawFd::as_raw_fd).collect();
    let rights = [ControlMessage::ScmRights(&descriptors)];
    sendmsg::<()>(line.as_raw_fd(), &[IoSlice::new(&MARK)], &rights, MsgFlags::empty(), None)?;
    Ok(())
}

/// The file of stderr if it is a plain one, and the file of stdout if it can be read.
fn receive(line: RawFd) -> Option<(Option<File>, Option<File>)> {
    let (mut byte, mut space) = ([0], nix::cmsg_space!([RawFd; 2]));
    recv(line, &mut byte, MsgFlags::MSG_PEEK).ok().filter(|_| byte == MARK)?;
    let mut parts = [IoSliceMut::new(&mut byte)];
    let message = recvmsg::<()>(line, &mut parts, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC).ok()?;
    let ControlMessageOwned::ScmRights(descriptors) = message.cmsgs().ok()?.next()? else { return None };
    // SAFETY: the kernel has just made these descriptors for us.
    let mut files = descriptors.into_iter().map(|descriptor| unsafe { File::from_raw_fd(descriptor) });
    Some((files.next().filter(|file| file.metadata().is_ok_and(|it| it.is_file())), files.next()))
}

fn copy(file: &mut File, bytes: u64, process: &Process) -> io::Result<()> {
    let (mut part, mut buffer) = (file.take(bytes), vec![0; FRAME_BYTES]);
    while let length @ 1.. = part.read(&mut buffer)? {
        process.store(Stream::File, &buffer[..length]);
    }
    Ok(())
}

/// The job is never slowed, so a flood is copied only in part: the log's beginning, and the latest output.
fn copy_news(file: &mut File, process: &Process) -> io::Result<()> {
    let (for_head, most) = {
        let output = process.output();
        let most = (output.bytes_per_second / LOOKS_PER_SECOND).min(output.log.file_bytes).max(LEAST_BYTES);
        (output.log.head_bytes.saturating_sub(output.log.end), most)
    };
    let length = file.metadata()?.len();
    if length < file.stream_position()? {
        file.rewind()?;
    }
    copy(file, for_head, process)?;
    if let skipped @ 1.. = length.saturating_sub(file.stream_position()? + most) {
        let note = format!("\ngpulease: {skipped} bytes are only in the output file\n");
        process.store(Stream::File, note.as_bytes());
        file.seek(SeekFrom::Start(length - most))?;
    }
    copy(file, most, process)
}

pub(super) struct Copier {
    /// Takes the last words, which also say that the job has ended.
    running: Sender<String>,
    /// Only tells that its other end was dropped.
    copying: Receiver<()>,
    thread: JoinHandle<()>,
}

impl Copier {
    pub fn start(process: Arc<Process>) -> io::Result<Copier> {
        let ((running, has_ended), (is_copying, copying)) = (mpsc::channel(), mpsc::channel());
        let thread = std::thread::Builder::new().spawn(move || {
            let _is_copying = is_copying;
            let Some((errors, mut output)) = receive(process.line.0.as_raw_fd()) else { return };
            let pause = Duration::from_millis(1_000 / LOOKS_PER_SECOND);
            loop {
                let last_words = has_ended.recv_timeout(pause);
                if let Some(Err(error)) = output.as_mut().map(|file| copy_news(file, &process)) {
                    process.note(&format!("the output file can no longer be read: {error}"));
                    output = None;
                }
                if last_words != Err(RecvTimeoutError::Timeout) {
                    let words: String = last_words.unwrap_or_default();
                    let _the_job_has_its_ending = errors.map(|mut file| file.write_all(words.as_bytes()));
                    return;
                }
            }
        })?;
        Ok(Copier { running, copying, thread })
    }

    /// Copies the rest, once the job has no process left, and adds `last_words` to the file of its stderr.
    pub fn finish(self, last_words: String) {
        let _has_no_files = self.running.send(last_words);
        if self.copying.recv_timeout(LAST_LOOK) == Err(RecvTimeoutError::Disconnected) {
            // A shim can take another attempt only once it has no other thread.
            let _panicked = self.thread.join();
        }
    }
}
