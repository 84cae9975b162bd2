//! Passes open files to another process, over a Unix socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

/// Sends up to three descriptors, with one byte that carries them.
pub fn send(socket: impl AsFd, descriptors: &[OwnedFd]) -> io::Result<()> {
    let numbers: Vec<_> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
    let rights = (!numbers.is_empty()).then(|| ControlMessage::ScmRights(&numbers));
    let socket = socket.as_fd().as_raw_fd();
    sendmsg::<()>(socket, &[IoSlice::new(b" ")], rights.as_slice(), MsgFlags::MSG_NOSIGNAL, None)?;
    Ok(())
}

/// Takes one byte, and returns the descriptors that came with it.
pub fn receive(socket: impl AsFd) -> io::Result<Vec<OwnedFd>> {
    let (mut byte, mut space) = ([0], nix::cmsg_space!([RawFd; 3]));
    let (socket, mut buffers) = (socket.as_fd().as_raw_fd(), [IoSliceMut::new(&mut byte)]);
    let message = recvmsg::<()>(socket, &mut buffers, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
    let Some(ControlMessageOwned::ScmRights(numbers)) = message.cmsgs()?.next() else {
        return Ok(Vec::new());
    };
    // SAFETY: the kernel has just made these, for nobody else.
    Ok(numbers.into_iter().map(|number| unsafe { OwnedFd::from_raw_fd(number) }).collect())
}
