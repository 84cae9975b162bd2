//! This side of a command that runs elsewhere: its input, and its terminal.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::{Notify, mpsc};

use super::follow::Remote;
pub use crate::launch::terminal::{Raw, has_input, size};
use crate::model::limits;
use crate::wire::api::errand::{Action, Write};

pub const KEPT_INPUT: usize = 64 << 20;
const CTRL_C: u8 = 0x03;
const CTRL_BRACKET: u8 = 0x1d;

/// What a raw terminal's keys mean here, beside going to the other side.
#[derive(Default)]
pub struct Keys {
    pub has_interrupted: AtomicBool,
    /// Ctrl-] three times in a row, which gives up on the other side.
    pub escape: Notify,
}

/// Stdin, which is first read when there is a command to take it.
pub struct Input {
    keys: Option<Arc<Keys>>,
    chunks: Option<mpsc::Receiver<Vec<u8>>>,
    /// All that has been read, for the next attempt. `None` once that is too much.
    kept: Option<Vec<Vec<u8>>>,
    bytes: usize,
}

fn read_stdin(keys: Option<Arc<Keys>>) -> mpsc::Receiver<Vec<u8>> {
    // Keys are read on even while the other side takes none.
    let (send, chunks) = mpsc::channel(if keys.is_some() { 1_024 } else { 1 });
    std::thread::spawn(move || {
        let (mut buffer, mut escapes) = (vec![0; limits::ERRAND_BYTES], 0);
        while let Ok(length @ 1..) = io::stdin().read(&mut buffer) {
            for (keys, &key) in keys.iter().cycle().zip(&buffer[..length]) {
                keys.has_interrupted.fetch_or(key == CTRL_C, Relaxed);
                escapes = if key == CTRL_BRACKET { escapes + 1 } else { 0 };
                if escapes == 3 {
                    keys.escape.notify_one();
                }
            }
            if send.blocking_send(buffer[..length].into()).is_err() {
                return;
            }
        }
    });
    chunks
}

impl Input {
    /// With `keys` if it is a raw terminal.
    pub fn new(keys: Option<Arc<Keys>>) -> Input {
        Input { keys, chunks: None, kept: Some(Vec::new()), bytes: 0 }
    }

    /// Whether another attempt can be given what the last one was.
    pub fn can_start_over(&self) -> bool {
        self.kept.is_some()
    }

    /// The chunk with this number, which is empty at the end. Keys are not typed again.
    async fn chunk(&mut self, number: usize) -> Vec<u8> {
        if let Some(again) = self.kept.as_ref().and_then(|kept| kept.get(number)) {
            return again.clone();
        }
        let data =
            self.chunks.get_or_insert_with(|| read_stdin(self.keys.clone())).recv().await.unwrap_or_default();
        if self.keys.is_none() {
            self.bytes += data.len();
            self.kept.take_if(|_| self.bytes > KEPT_INPUT);
            self.kept.iter_mut().for_each(|kept| kept.push(data.clone()));
        }
        data
    }

    /// Returns when either side has no more to give or take.
    pub async fn forward(&mut self, to: Remote<'_>) {
        let mut offset = 0;
        for number in 0.. {
            let data = self.chunk(number).await;
            let (end, is_last) = (offset + data.len() as u64, data.is_empty());
            loop {
                match to.insist(Action::Write(Write { offset, data: data.clone(), is_last })).await {
                    Ok(result) if !result.is_over && (result.offset < end || is_last) => {}
                    Ok(result) if !result.is_over => break,
                    _ => return,
                }
            }
            offset = end;
        }
    }
}
