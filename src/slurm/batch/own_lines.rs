//! The `#GPULEASE` lines of a batch script. They set what Slurm has no option for, and Slurm takes them for comments.

use crate::input::{RecoveryFlags, Source};
use crate::slurm::options::Rejection;
use crate::slurm::options::script::{header, words};

const MARK: &str = "#GPULEASE";
const KNOWN: &str = "a #GPULEASE line takes --stall, --stall-start, --spares and --retries";

/// Of two lines that set the same, the later wins.
pub fn read(source: &Source) -> Result<RecoveryFlags, Rejection> {
    let mut flags = RecoveryFlags::default();
    for (number, line) in header(source) {
        let Some(rest) = line.strip_prefix(MARK).filter(|rest| rest.starts_with([' ', '\t'])) else {
            continue;
        };
        let refuse = |problem: String| Rejection::new(source.error(number, problem));
        let mut words = words(rest).ok_or_else(|| refuse("a quote is not closed".into()))?.into_iter();
        while let Some(word) = words.next() {
            let (name, value) =
                word.split_once('=').map_or((&*word, None), |(name, it)| (name, Some(it.into())));
            let flag = match name {
                "--stall" => &mut flags.stall,
                "--stall-start" => &mut flags.stall_start,
                "--spares" => &mut flags.spares,
                "--retries" => &mut flags.retries,
                _ => return Err(refuse(format!("{name:?} is unknown; {KNOWN}"))),
            };
            *flag =
                Some(value.or_else(|| words.next()).ok_or_else(|| refuse(format!("{name} needs a value")))?);
        }
        flags.check_values().map_err(|invalid| refuse(invalid.to_string()))?;
    }
    Ok(flags)
}

#[test]
fn lines_before_the_first_command_are_read_and_faults_name_their_line() {
    let read = |text: &str| read(&Source { path: "job.sh".into(), text: text.into() });
    let flags =
        read("#!/bin/sh\n#GPULEASE --stall=5m --spares 1\n#GPULEASE --stall auto # why\ntrue\n#GPULEASE --x");
    let flags = flags.unwrap();
    assert_eq!((flags.stall.as_deref(), flags.spares.as_deref()), (Some("auto"), Some("1")));
    for (line, problem) in
        [("--gpus 1", "is unknown"), ("--stall", "needs a value"), ("--stall soon", "or auto")]
    {
        let rejection = read(&format!("#!/bin/sh\n#GPULEASE {line}\n")).err().unwrap().to_string();
        assert!(rejection.contains(problem) && rejection.contains("job.sh"), "{rejection}");
    }
}
