//! The messages on a stream's connection, and the checks of what a stream is to reach.

use std::io;
use std::time::Duration;

use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::api::stream_frame::Kind;
use super::api::stream_target::Kind as Target;
use super::{api, within};
use crate::model::{Invalid, limits};

/// The node sends an empty frame after so long a silence. That keeps firewalls from forgetting the connection,
/// and shows both ends when it has broken.
pub const HEARTBEAT: Duration = Duration::from_secs(10);
/// How long the leader waits for an agent to say whether it has connected.
pub const AGENT_WAIT: Duration = Duration::from_secs(7);
const MESSAGE_BYTES: usize = limits::STREAM_FRAME_BYTES + 1_024;
const KEY_BYTES: usize = 16 << 10;

pub fn frame(kind: Kind) -> api::StreamFrame {
    api::StreamFrame { kind: Some(kind) }
}

pub async fn send(to: &mut (impl AsyncWrite + Unpin), message: &impl Message) -> io::Result<()> {
    let length = message.encoded_len();
    let mut bytes = Vec::with_capacity(4 + length);
    bytes.extend((length as u32).to_be_bytes());
    message.encode(&mut bytes)?;
    to.write_all(&bytes).await?;
    to.flush().await
}

pub async fn receive<M: Message + Default>(from: &mut (impl AsyncRead + Unpin)) -> io::Result<M> {
    let length = from.read_u32().await? as usize;
    if length > MESSAGE_BYTES {
        let problem = format!("a message has {length} bytes, and may have {MESSAGE_BYTES}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
    }
    let mut bytes = vec![0; length];
    from.read_exact(&mut bytes).await?;
    Ok(M::decode(&bytes[..])?)
}

/// As much as is there and fits in a frame, or `None` at the end.
pub async fn read_chunk(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<Vec<u8>>> {
    let mut chunk = Vec::with_capacity(limits::STREAM_FRAME_BYTES);
    Ok((from.read_buf(&mut chunk).await? > 0).then_some(chunk))
}

pub fn check_target(target: Option<&api::StreamTarget>) -> Result<(), Invalid> {
    match target.and_then(|target| target.kind.as_ref()) {
        Some(Target::Port(port)) => within("port", *port, 1, u16::MAX.into()).map(drop),
        Some(Target::Command(command)) => {
            within("the size in bytes of the command", command.encoded_len(), 0, limits::PROGRAM_BYTES)?;
            super::jobs::check_command(&command.command)
        }
        Some(Target::Ssh(ssh)) => {
            within("the size in bytes of host_key", ssh.host_key.len(), 1, KEY_BYTES)?;
            within("the size in bytes of authorized_key", ssh.authorized_key.len(), 1, KEY_BYTES)?;
            let is_word = |word: &str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_graphic());
            match ssh.authorized_key.split_once(' ') {
                Some((kind, key)) if is_word(kind) && is_word(key) => Ok(()),
                _ => Err(Invalid::new("authorized_key", "must be one public key, as TYPE BASE64")),
            }
        }
        None => Err(Invalid::new("target", "must be a port, a command or ssh")),
    }
}
