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

/// The name of one of a job's files, with its marks replaced. `None` if it has an unknown mark.
pub fn file_name(pattern: &str, launch: &api::Launch) -> Option<String> {
    /// As in Slurm.
    const MOST_DIGITS: usize = 10;
    let (mut name, mut rest) = (String::new(), pattern);
    while let Some((before, after)) = rest.split_once('%') {
        let (width, after) = after.split_at(after.find(|c: char| !c.is_ascii_digit())?);
        let width = width.parse().unwrap_or(0).min(MOST_DIGITS);
        let padded = |number: u64| format!("{number:0width$}");
        name += before;
        name += &match after.get(..1)? {
            "j" => padded(launch.id),
            "A" => padded(launch.array.unwrap_or(launch.id)),
            "a" => padded(launch.array_index().into()),
            "r" => padded(launch.rank.into()),
            "N" => launch.nodes.get(launch.rank as usize).cloned().unwrap_or_default(),
            "u" => launch.run_as.clone(),
            "%" => "%".into(),
            _ => return None,
        };
        rest = &after[1..];
    }
    Some(name + rest)
}
