//! Splits words into options as `getopt_long` does when it stops at the first word that is not an option.

use super::table::{ALIASES, Spec, options_of};
use super::values::Argument;
use super::{Rejection, Tool};

pub struct Found {
    pub spec: &'static Spec,
    pub value: Option<String>,
    /// The index of the word that names it.
    pub at: usize,
}

/// The option with this name, or the only one whose name begins so.
fn by_long_name(tool: Tool, typed: &str, word: &str) -> Result<&'static Spec, String> {
    let aliases = ALIASES
        .into_iter()
        .filter_map(|(alias, name)| Some((alias, options_of(tool).find(|spec| spec.name == name)?)));
    let names = options_of(tool).map(|spec| (spec.name, spec)).chain(aliases);
    let matches: Vec<_> = names.filter(|(name, _)| name.starts_with(typed)).collect();
    match (matches.iter().find(|(name, _)| *name == typed), matches.first()) {
        (Some((_, exact)), _) => Ok(exact),
        (_, None) => Err(format!("unrecognized option '{word}'")),
        (_, Some((_, first))) if matches.iter().all(|(_, spec)| spec.name == first.name) => Ok(first),
        _ => {
            let names: String = matches.iter().map(|(name, _)| format!(" '--{name}'")).collect();
            Err(format!("option '{word}' is ambiguous; possibilities:{names}"))
        }
    }
}

/// Reads the options of one word, and says whether the last took the `next` word as its value.
fn read_word(
    tool: Tool,
    word: &str,
    next: Option<&String>,
    mut found: impl FnMut(&'static Spec, Option<&str>),
) -> Result<bool, String> {
    if let Some(long) = word.strip_prefix("--") {
        let (typed, value) = long.split_once('=').map_or((long, None), |(name, value)| (name, Some(value)));
        let spec = by_long_name(tool, typed, word)?;
        let takes_next = match (spec.kind.argument(), value) {
            (Argument::None, Some(_)) => {
                return Err(format!("option '--{}' doesn't allow an argument", spec.name));
            }
            (Argument::Required, None) if next.is_none() => {
                return Err(format!("option '--{}' requires an argument", spec.name));
            }
            (argument, value) => argument == Argument::Required && value.is_none(),
        };
        found(spec, if takes_next { next.map(String::as_str) } else { value });
        return Ok(takes_next);
    }
    let mut letters = word[1..].chars();
    while let Some(letter) = letters.next() {
        let spec = options_of(tool).find(|spec| spec.short == Some(letter));
        let spec = spec.ok_or_else(|| format!("invalid option -- '{letter}'"))?;
        match (spec.kind.argument(), letters.as_str()) {
            (Argument::None, _) | (Argument::Optional, "") => found(spec, None),
            (Argument::Required, "") => {
                found(spec, Some(next.ok_or_else(|| format!("option requires an argument -- '{letter}'"))?));
                return Ok(true);
            }
            (_, rest) => {
                found(spec, Some(rest));
                break;
            }
        }
    }
    Ok(false)
}

/// The options, and the index of the first word after them. An error has the index of its word.
pub fn split(tool: Tool, words: &[String]) -> Result<(Vec<Found>, usize), (usize, Rejection)> {
    let (mut all, mut at) = (Vec::new(), 0);
    while let Some(word) = words.get(at).filter(|word| word.starts_with('-') && word.len() > 1) {
        if word == "--" {
            return Ok((all, at + 1));
        }
        let found = |spec, value: Option<&str>| all.push(Found { spec, value: value.map(Into::into), at });
        let took_next = read_word(tool, word, words.get(at + 1), found)
            .map_err(|message| (at, Rejection::syntax(message)))?;
        at += 1 + usize::from(took_next);
    }
    Ok((all, at))
}
