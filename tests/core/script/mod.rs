//! Runs the golden scripts in `tests/scripts`. `UPDATE_GOLDEN=1` rewrites their outputs.
//!
//! A script is blocks with an empty line between them: commands, `---`, and what they print. A line
//! of output starts with the real time since the script began. `#` starts a comment.
//!
//! ```text
//! node NAME[,NAME] gpus=N [model=T4,A10] [gpu-memory=16GiB] [cpus=N] [memory=SIZE] [uuids=A,B] [dry-run]
//! policy KEY=VALUE...                    keys as in a policy file
//! preview KEY=VALUE... | why LABEL       whom a policy would preempt; why a lease waits
//! acquire LABEL [REQUEST] [no-wait] [id=KEY] [count=N]       the TTL is 1h unless given
//!     [hold]                             a holder renews it from then on
//!     [lose-answer | lose-batch]         the leader dies after, or before, the commit
//! renew LABEL [token=N] | release LABEL [token=N] [force] | check LABEL token=N | show LABEL
//! token-create SECRET user=NAME [role=admin] | token-revoke SECRET       the first is `founder`
//! advance TIME | stall TIME              time passes, with the leader running or frozen
//! kill-leader [outage=TIME]
//! cut-off LABEL | reconnect LABEL        the holder's network
//! ```
//!
//! Leases belong to `ada` and the rest is done by `admin`, unless `as=USER` says otherwise.

mod line;
mod session;
mod transcript;

use std::fs;
use std::path::Path;

use session::Session;

fn run(script: &str) -> String {
    let mut session = Session::new();
    let blocks = script.trim_end().split("\n\n").map(|block| {
        let input: Vec<_> = block.lines().take_while(|line| *line != "---").collect();
        let commands: Vec<_> = input.iter().filter(|line| !line.starts_with('#')).collect();
        let mut lines: Vec<_> = input.iter().map(ToString::to_string).collect();
        if !commands.is_empty() {
            commands.into_iter().for_each(|command| session.run(command));
            lines.push("---".into());
            lines.extend(session.take_output());
        }
        lines.join("\n") + "\n"
    });
    blocks.collect::<Vec<_>>().join("\n")
}

#[test]
fn scripts_print_what_they_say() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/scripts");
    let paths: Vec<_> = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!paths.is_empty());
    let mut failures = Vec::new();
    for path in paths {
        let (expected, name) = (fs::read_to_string(&path).unwrap(), path.display());
        match std::panic::catch_unwind(|| run(&expected)) {
            Ok(actual) if actual == expected => {}
            Ok(actual) if std::env::var_os("UPDATE_GOLDEN").is_some() => fs::write(&path, actual).unwrap(),
            Ok(actual) => {
                let line = 1 + actual.lines().zip(expected.lines()).take_while(|(a, b)| a == b).count();
                failures.push(format!("{name}:{line} differs; the script now gives\n{actual}"));
            }
            Err(_) => failures.push(format!("{name} panicked")),
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
