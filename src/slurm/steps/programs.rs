//! The command of each task: the one that was given, or with `--multi-prog` those that a file lists.

use std::path::Path;

use crate::input::Source;
use crate::slurm::options::Rejection;

/// Slurm looks for a command in the working directory too, after the path.
pub fn located(mut command: Vec<String>, directory: &Path) -> Vec<String> {
    let here = directory.join(&command[0]);
    if !command[0].contains('/') && which::which(&command[0]).is_err() && here.is_file() {
        command[0] = here.to_string_lossy().into();
    }
    command
}

/// Single quotes and backslashes keep spaces in a word.
fn words(line: &str) -> Option<Vec<String>> {
    let (mut words, mut word, mut is_quoted, mut letters) = (Vec::new(), None::<String>, false, line.chars());
    while let Some(letter) = letters.next() {
        match letter {
            '\\' => word.get_or_insert_default().push(letters.next()?),
            '\'' => {
                word.get_or_insert_default();
                is_quoted = !is_quoted;
            }
            _ if letter.is_whitespace() && !is_quoted => words.extend(word.take()),
            _ => word.get_or_insert_default().push(letter),
        }
    }
    words.extend(word);
    (!is_quoted).then_some(words)
}

/// The ranks below `tasks` in a list such as `0,2-3`. A star means all.
fn ranks(list: &str, tasks: u32) -> Option<Vec<u32>> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let (first, last): (u32, u32) =
            if item == "*" { (0, tasks - 1) } else { (first.parse().ok()?, last.parse().ok()?) };
        (first <= last && last < tasks).then_some(first..=last)
    };
    let ranges: Vec<_> = list.split(',').map(range).collect::<Option<_>>()?;
    Some(ranges.into_iter().flatten().take(tasks as usize).collect())
}

/// A command for each task by its rank. `extra` are arguments for all of them.
pub fn listed_in(
    path: &str,
    extra: &[String],
    tasks: u32,
    directory: &Path,
) -> Result<Vec<Vec<String>>, Rejection> {
    let invalid =
        |detail: String| Rejection::new(format!("Configuration file {path} invalid")).because(detail);
    let source = Source::read(Path::new(path)).map_err(|error| invalid(error.to_string()))?;
    let mut commands = vec![Vec::new(); tasks as usize];
    for (number, line) in
        (1..).zip(source.text.lines()).filter(|(_, line)| !line.trim().is_empty() && !line.starts_with('#'))
    {
        let bad = || {
            invalid(format!(
                "{path}:{number}: write ranks below {tasks}, such as 0,2-3 or *, and then a command"
            ))
        };
        let words = words(line).filter(|words| words.len() > 1).ok_or_else(bad)?;
        let command = located(words[1..].to_vec(), directory);
        let mut ranks = ranks(&words[0], tasks).ok_or_else(bad)?;
        ranks.retain(|&rank| commands[rank as usize].is_empty());
        for (offset, rank) in ranks.into_iter().enumerate() {
            let fill =
                |word: &String| word.replace("%t", &rank.to_string()).replace("%o", &offset.to_string());
            commands[rank as usize] = command.iter().map(fill).chain(extra.iter().cloned()).collect();
        }
    }
    match commands.iter().position(Vec::is_empty) {
        Some(rank) => Err(invalid(format!("it has no command for task {rank}"))),
        None => Ok(commands),
    }
}
