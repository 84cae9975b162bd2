//! Host lists, as Slurm and pdsh write them: `n[01-04,07]`, `r[1-2]n[1-8]` and `a1,b[1-2]`.

use crate::model::{Invalid, Name, limits};

const EXAMPLE: &str = "write it like n[01-04,07]";

/// The names in `list`, in order. Fails before it makes more than `most`.
pub fn expand(field: &str, list: &str, most: usize) -> Result<Vec<String>, Invalid> {
    if list.contains(Name::is_control) {
        Name::parse(&format!("{field} name"), list)?;
    }
    let mut depth = 0;
    let is_top_comma = |c: char| {
        depth += i32::from(c == '[') - i32::from(c == ']');
        c == ',' && depth == 0
    };
    let mut names = Vec::new();
    for pattern in list.split(is_top_comma) {
        let outside_brackets = || pattern.trim().split(['[', ']']).step_by(2);
        if pattern != list && outside_brackets().any(|text| text.contains(char::is_whitespace)) {
            return Err(Invalid::value(field, list, format!("has a comma, and is no host list; {EXAMPLE}")));
        }
        let more = names_in(pattern.trim(), most - names.len());
        names.extend(more.map_err(|problem| Invalid::value(field, list, problem))?);
    }
    Ok(names)
}

/// `names` as one list that [`expand`] reads back in the same order. Neighbours that differ only in their last
/// number share one pair of brackets.
pub fn compress<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let split = |name: &'a str| {
        let (stem, digits) = name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        (stem, digits, digits.parse::<u64>().ok())
    };
    let names: Vec<_> = names.into_iter().map(split).collect();
    let alike = names.chunk_by(|a, b| a.0 == b.0 && a.2.is_some() && b.2.is_some());
    let patterns = alike.map(|group| match group {
        [(stem, digits, _)] => format!("{stem}{digits}"),
        _ => {
            let follows = |a: &(_, &str, Option<u64>), b: &(_, &str, _)| {
                let next = a.2.and_then(|number| number.checked_add(1));
                next.is_some_and(|next| format!("{next:0width$}", width = a.1.len()) == b.1)
            };
            let ranges = group.chunk_by(follows).map(|run| match run {
                [first, .., last] => format!("{}-{}", first.1, last.1),
                _ => run[0].1.to_string(),
            });
            format!("{}[{}]", group[0].0, ranges.collect::<Vec<_>>().join(","))
        }
    });
    patterns.collect::<Vec<_>>().join(",")
}

/// Like [`expand`], where text without a comma or a bracket is always one name.
pub fn name_or_list(field: &str, text: &str, most: usize) -> Result<Vec<String>, Invalid> {
    if text.contains([',', '[']) { expand(field, text, most) } else { Ok(vec![text.into()]) }
}

fn names_in(pattern: &str, most: usize) -> Result<Vec<String>, String> {
    if is_other_range(pattern) {
        return Err(format!("looks like several nodes; {EXAMPLE}"));
    }
    let too_many = || format!("makes the list longer than its limit of {most} more nodes");
    let (mut names, mut rest) = (vec![String::new()], pattern);
    while let Some((before, after)) = rest.split_once('[') {
        let (ranges, after) =
            after.split_once(']').ok_or(format!("has a [ that is never closed; {EXAMPLE}"))?;
        let numbers = numbers_in(ranges, most / names.len())?.ok_or_else(too_many)?;
        if names[0].len() + before.len() > limits::NAME_BYTES {
            return Err(format!("has names of over {} bytes", limits::NAME_BYTES));
        }
        names = names
            .iter()
            .flat_map(|name| numbers.iter().map(move |it| format!("{name}{before}{it}")))
            .collect();
        rest = after;
    }
    if names[0].contains(']') || rest.contains(']') {
        return Err(format!("has a ] that is never opened; {EXAMPLE}"));
    }
    if names.len() > 1 && rest.len() > limits::NAME_BYTES {
        return Err(format!("has names of over {} bytes", limits::NAME_BYTES));
    }
    names.iter_mut().for_each(|name| name.push_str(rest));
    if names.len() > most { Err(too_many()) } else { Ok(names) }
}

/// `01-03,7` is 01, 02, 03 and 7. `None` if there are more than `most`.
fn numbers_in(ranges: &str, most: usize) -> Result<Option<Vec<String>>, String> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        // A word processor makes an en dash of the hyphen.
        let (first, last) = range.split_once(['-', '–']).unwrap_or((range, range));
        let (first, last) = (first.trim(), last.trim());
        let number =
            |text: &str| text.parse::<u64>().ok().filter(|_| !text.starts_with('+') && text.len() <= 20);
        let (from, to) = number(first)
            .zip(number(last))
            .ok_or(format!("has a range that is not of numbers; {EXAMPLE}"))?;
        if from > to {
            return Err(format!("has the range {from} to {to}, which runs backwards"));
        }
        if to - from >= (most - numbers.len()) as u64 {
            return Ok(None);
        }
        numbers.extend((from..=to).map(|number| format!("{number:0width$}", width = first.len())));
    }
    Ok(Some(numbers))
}

/// `n01-n04`, `n01 to n04`, `n01..04` and `n{01..04}`, which would else be taken for one node.
fn is_other_range(pattern: &str) -> bool {
    let stem = |name: &str| {
        let stem = name.trim().trim_end_matches(|c: char| c.is_ascii_digit());
        (stem.len() < name.trim().len() && !stem.is_empty()).then(|| stem.to_string())
    };
    let joins_two_alike = |mark: &str| {
        let mut halves =
            pattern.match_indices(mark).map(|(at, _)| (&pattern[..at], &pattern[at + mark.len()..]));
        halves.any(|(first, last)| stem(first).is_some() && stem(first) == stem(last))
    };
    pattern.len() <= 2 * limits::NAME_BYTES
        && (pattern.contains(['{', '…'])
            || pattern.contains("..")
            || ["-", "–", " to ", " ", ";"].into_iter().any(joins_two_alike))
}

#[test]
fn a_compressed_list_expands_to_the_same_names() {
    for list in ["n[01-03,07],big", "n[8-11]", "n[08-10],m1", "n[9,010]", "a,b", "r1n[1-2],r2n1", "n[2,1]"] {
        let names = expand("nodes", list, 100).unwrap();
        assert_eq!(compress(names.iter().map(String::as_str)), list);
    }
}
