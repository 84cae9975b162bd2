//! Finds the `#SBATCH` lines of a script, and splits them into words as sbatch does.

use super::{Given, HETEROGENEOUS, Options, Origin, Rejection, Tool, getopt};
use crate::input::Source;

/// `#SLURM` is the older mark, which sbatch still reads.
const MARKS: [&str; 2] = ["#SBATCH", "#SLURM"];

/// `None` if a quote is not closed.
pub fn words(text: &str) -> Option<Vec<String>> {
    let (mut words, mut word, mut quote, mut chars) = (Vec::new(), None::<String>, None, text.chars());
    while let Some(c) = chars.next() {
        match (c, quote) {
            ('\\', _) => word.get_or_insert_default().extend(chars.next()),
            (_, Some(open)) if c == open => quote = None,
            ('"' | '\'', None) => (_, quote) = (word.get_or_insert_default(), Some(c)),
            ('#', None) => break,
            (_, None) if c.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(c),
        }
    }
    words.extend(word);
    quote.is_none().then_some(words)
}

fn is_command(line: &str) -> bool {
    !line.trim().is_empty() && !line.trim_start().starts_with('#')
}

/// The numbered lines before the first command.
pub fn header(source: &Source) -> impl Iterator<Item = (u64, &str)> {
    (1..).zip(source.text.lines()).take_while(|(_, line)| !is_command(line))
}

/// Whether sbatch would find options in it.
pub fn has_directives(source: &Source) -> bool {
    header(source).any(|(_, line)| line.starts_with(MARKS[0]))
}

/// A note for each line that looks as if sbatch read it, though it does not.
pub fn unread_lines(source: &Source) -> Vec<String> {
    let header_lines = header(source).count() as u64;
    let notes = (1..).zip(source.text.lines()).filter_map(|(number, line)| {
        line.trim_start().get(..MARKS[0].len()).filter(|start| start.eq_ignore_ascii_case(MARKS[0]))?;
        let why = match line.starts_with(MARKS[0]) {
            true if number <= header_lines => return None,
            true => "it comes after the first command",
            false => "#SBATCH must be in capitals, at the very start of its line",
        };
        Some(source.error(number, format!("this line is not read: {why}")).to_string())
    });
    notes.collect()
}

/// Slurm would turn the options of PBS and LSF into its own.
pub fn refuse_other_schedulers(source: &Source) -> Result<(), Rejection> {
    let is_foreign = |line: &str| {
        let options = line.strip_prefix("#PBS").or(line.strip_prefix("#BSUB"));
        options.is_some_and(|options| options.trim_start().starts_with('-'))
    };
    let problem = "#PBS and #BSUB lines are not translated; write #SBATCH lines, or give --ignore-pbs";
    match header(source).find(|(_, line)| is_foreign(line)) {
        Some((number, _)) => Err(Rejection::new(source.error(number, problem))),
        None => Ok(()),
    }
}

/// Refuses now what `srun` would refuse once the job has waited its turn. It sees only the options that are written
/// out on a line that starts with `srun`.
pub fn refuse_unsupported_steps(source: &Source) -> Result<(), Rejection> {
    let mut lines = (1..).zip(source.text.lines());
    while let Some((line, text)) = lines.next() {
        let mut command = text.to_string();
        while command.ends_with('\\')
            && let Some((_, next)) = lines.next()
        {
            command.pop();
            command += next;
        }
        let words = words(&command).unwrap_or_default();
        let start = words.iter().take_while(|word| ["exec", "time"].contains(&word.as_str())).count();
        let Some(([program], arguments)) = words[start..].split_first_chunk() else { continue };
        if program != "srun" {
            continue;
        }
        let Ok((found, _)) = getopt::split(Tool::Srun, arguments) else { continue };
        let literal =
            found.into_iter().filter(|option| !option.value.iter().any(|value| value.contains(['$', '`'])));
        for getopt::Found { spec, value, .. } in literal {
            let origin = Origin::Line { file: source.path.display().to_string(), line };
            let option = Options(vec![Given { spec, value, origin }]);
            option.check()?;
            if option.text("mpi") != Some("list") {
                option.has_pmi()?;
            }
        }
    }
    Ok(())
}

impl Options {
    /// As in Slurm, the words of all lines make one list, so a value may be on the line after its option.
    pub fn from_script(source: &Source) -> Result<Options, Rejection> {
        let (mut all_words, mut lines) = (Vec::new(), Vec::new());
        for (number, line) in header(source) {
            let Some(rest) = MARKS.iter().find_map(|mark| line.strip_prefix(mark)) else { continue };
            let unclosed = || Rejection::new(source.error(number, "a quote is not closed"));
            all_words.extend(words(rest).ok_or_else(unclosed)?);
            lines.resize(all_words.len(), number);
        }
        let (found, rest) = getopt::split(Tool::Sbatch, &all_words).map_err(|(at, rejection)| {
            let detail = source.error(lines[at], &rejection.headline);
            rejection.because(detail)
        })?;
        if let Some(word) = all_words.get(rest) {
            let problem = match word.to_lowercase().as_str() {
                "hetjob" | "packjob" | ":" => format!("{word}: {HETEROGENEOUS}"),
                _ => format!(
                    "{word:?} is not an option; one starts with plain hyphens, and has no spaces around its ="
                ),
            };
            let headline = format!("Invalid directive found in batch script: {word}");
            return Err(Rejection::bad_value(headline).because(source.error(lines[rest], problem)));
        }
        let mut options = Options::default();
        for option in found {
            let origin = Origin::Line { file: source.path.display().to_string(), line: lines[option.at] };
            options.add(option.spec, option.value, origin)?;
        }
        Ok(options)
    }
}

#[test]
fn a_step_that_srun_would_refuse_is_refused_with_its_line_at_submission() {
    let refusal = |body: &str| {
        let source = Source { path: "job.sh".into(), text: format!("#!/bin/sh\n{body}\n") };
        refuse_unsupported_steps(&source).err().map(|rejection| rejection.lines(Tool::Sbatch).join("\n"))
    };
    assert!(refusal("srun -n $N --mpi=pmix ./a.out").unwrap().contains("job.sh:2: --mpi=pmix"));
    assert!(
        refusal("cd x\n  time srun -N 2 \\\n --task-prolog p ./a")
            .unwrap()
            .contains("job.sh:3: --task-prolog=p")
    );
    for fine in
        ["srun --mpi=pmi2 ./a --x11", "srun --mpi=$MPI ./a", "# srun --mpi=pmix a", "echo srun --x11", "srun"]
    {
        assert_eq!(refusal(fine), None, "{fine}");
    }
}
