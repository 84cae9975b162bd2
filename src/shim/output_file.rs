//! Copies into the log what a job appends to its `--output` file, so that `logs` shows it as any other output.
//!
//! The shim never opens the file. The job's first process does, as the job's user, and hands over the descriptor.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Seek, SeekFrom};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use nix::libc;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recv, recvmsg, sendmsg};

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

/// In the job's process. `written` is the file at `path`. A device, a pipe or an unreadable file is not copied.
pub(super) fn hand_over(line: &UnixStream, path: &Path, written: &File) -> io::Result<()> {
    let written = written.metadata()?;
    if !written.is_file() {
        return Ok(());
    }
    let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let opened = file.metadata()?;
    if (opened.dev(), opened.ino()) == (written.dev(), written.ino()) {
        file.seek(SeekFrom::End(0))?;
        let rights = [ControlMessage::ScmRights(&[file.as_raw_fd()])];
        sendmsg::<()>(line.as_raw_fd(), &[IoSlice::new(&MARK)], &rights, MsgFlags::empty(), None)?;
    }
    Ok(())
}

fn receive(line: RawFd) -> Option<File> {
    let (mut byte, mut space) = ([0], nix::cmsg_space!(RawFd));
    recv(line, &mut byte, MsgFlags::MSG_PEEK).ok().filter(|_| byte == MARK)?;
    let mut parts = [IoSliceMut::new(&mut byte)];
    let message = recvmsg::<()>(line, &mut parts, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC).ok()?;
    let ControlMessageOwned::ScmRights(descriptors) = message.cmsgs().ok()?.next()? else { return None };
    // SAFETY: the kernel has just made this descriptor for us.
    descriptors.first().map(|&descriptor| unsafe { File::from_raw_fd(descriptor) })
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

/// Each channel only tells that its other end was dropped.
pub(super) struct Copier {
    running: Sender<()>,
    copying: Receiver<()>,
}

impl Copier {
    pub fn start(process: Arc<Process>) -> io::Result<Copier> {
        let ((running, has_ended), (is_copying, copying)) = (mpsc::channel(), mpsc::channel());
        std::thread::Builder::new().spawn(move || {
            let _is_copying = is_copying;
            let Some(mut file) = receive(process.line.0.as_raw_fd()) else { return };
            let pause = Duration::from_millis(1_000 / LOOKS_PER_SECOND);
            loop {
                let is_last = has_ended.recv_timeout(pause) == Err(RecvTimeoutError::Disconnected);
                if let Err(error) = copy_news(&mut file, &process) {
                    return process.note(&format!("the output file can no longer be read: {error}"));
                }
                if is_last {
                    return;
                }
            }
        })?;
        Ok(Copier { running, copying })
    }

    /// Copies the rest, once the job has no process left.
    pub fn finish(self) {
        drop(self.running);
        let _done_or_stuck = self.copying.recv_timeout(LAST_LOOK);
    }
}
