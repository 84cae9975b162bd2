//! A job's output, from the frames in which it is stored.

use super::api;
use crate::model::frames::{self, Stream};

/// Joins the frames of one stream that follow each other. An attached reader gets none of the `--output` file.
pub fn output_from(frames: &[u8], is_attached: bool) -> Vec<api::Output> {
    let mut output = Vec::<api::Output>::new();
    for (stream, data) in frames::decode(frames).filter(|&(stream, _)| !is_attached || stream != Stream::File)
    {
        let is_stderr = stream == Stream::Stderr;
        match output.last_mut() {
            Some(last) if last.is_stderr == is_stderr => last.data.extend(data),
            _ => output.push(api::Output { is_stderr, data: data.into() }),
        }
    }
    output
}
