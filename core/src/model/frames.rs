//! The frames in which a job's output is stored, on its node and on the coordinators.
//!
//! A frame is the stream in one byte, three bytes of length, and the data. An offset in a log counts all the
//! bytes of the frames before it.

pub const HEADER_BYTES: usize = 4;
/// The most data in one frame.
pub const DATA_BYTES: usize = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stream {
    Stdout = 1,
    Stderr = 2,
    /// A copy of what was appended to the job's `--output` file.
    File = 3,
}

pub fn encode(stream: Stream, data: &[u8]) -> Vec<u8> {
    let mut frame = (data.len() as u32).to_be_bytes().to_vec();
    frame[0] = stream as u8;
    frame.extend(data);
    frame
}

/// The whole frames at the start of `bytes`.
pub fn decode(mut bytes: &[u8]) -> impl Iterator<Item = (Stream, &[u8])> {
    std::iter::from_fn(move || {
        let (&[stream, a, b, c], after) = bytes.split_first_chunk::<HEADER_BYTES>()?;
        let stream =
            [Stream::Stdout, Stream::Stderr, Stream::File].into_iter().find(|&it| it as u8 == stream)?;
        let (data, rest) = after.split_at_checked(u32::from_be_bytes([0, a, b, c]) as usize)?;
        bytes = rest;
        Some((stream, data))
    })
}

/// The offset in `bytes` at which each whole frame ends.
pub fn ends(bytes: &[u8]) -> impl Iterator<Item = usize> {
    decode(bytes).scan(0, |end, (_, data)| {
        *end += HEADER_BYTES + data.len();
        Some(*end)
    })
}
