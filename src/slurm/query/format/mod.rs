//! How Slurm writes values, and lays them out.

pub mod listing;
pub mod report;
pub mod times;

use std::cmp::Ordering;

use crate::model::host_list;

/// The widest that a column may be made.
const MOST_WIDTH: usize = 10_000;

/// 2048 MiB is `2G`, and 1500 is `1500M`.
pub fn memory(mib: u64) -> String {
    let (mut amount, mut units) = (mib, ["M", "G", "T", "P"].as_slice());
    while amount >= 1_024 && amount.is_multiple_of(1_024) && units.len() > 1 {
        (amount, units) = (amount / 1_024, &units[1..]);
    }
    match amount {
        0 => "0".into(),
        1_024.. if amount.is_multiple_of(512) && units.len() > 1 => {
            format!("{:.2}{}", amount as f64 / 1_024.0, units[1])
        }
        _ => format!("{amount}{}", units[0]),
    }
}

/// Sorted, as one host list.
pub fn nodes<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut names: Vec<_> = names.into_iter().collect();
    names.sort_by(|a, b| natural_order(a, b));
    host_list::compress(names)
}

/// Numbers within the text count by their value, so that `n9` comes before `n10`.
pub fn natural_order(a: &str, b: &str) -> Ordering {
    fn parts(text: &str) -> impl Iterator<Item = (usize, &[u8])> {
        let runs = text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
        runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { usize::MAX }, run))
    }
    parts(a).cmp(parts(b))
}

/// Slurm prints what C prints for a missing string.
pub fn or_null(text: Option<impl Into<String>>) -> String {
    text.map(Into::into).filter(|text| !text.is_empty()).unwrap_or("(null)".into())
}

/// Pads with spaces, and never cuts.
fn padded(text: &str, width: usize, is_right: bool) -> String {
    if is_right { format!("{text:>width$}") } else { format!("{text:<width$}") }
}
