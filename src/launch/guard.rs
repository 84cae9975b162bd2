//! Ends a step at once if its caller is killed. Otherwise that would take the step's whole timeout.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use crate::config::{ClientConfig, own_path};

/// A shell waits in far less memory than this program would.
const SCRIPT: &str = r#"trap '' HUP INT QUIT TERM USR1 USR2 ALRM XCPU; read -r word || exec "$0" "$@""#;

/// A process that runs `gpulease` with some arguments if this one dies before it has dropped the guard.
pub struct Guard(Child);

impl Guard {
    fn start(config: &ClientConfig, arguments: &[&str]) -> io::Result<Guard> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", SCRIPT]).arg(own_path()?).args(arguments).process_group(0);
        command.envs(config.path.iter().map(|path| ("GPULEASE_CONFIG", path)));
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().map(Guard)
    }

    pub fn of_step(config: &ClientConfig, job: u64, step: u32) -> Option<Guard> {
        Guard::start(config, &["steps", &job.to_string(), "--cancel", "--step", &step.to_string()]).ok()
    }

    pub fn of_job(config: &ClientConfig, job: u64) -> Option<Guard> {
        Guard::start(config, &["cancel", "--now", &job.to_string()]).ok()
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let _gone = self.0.stdin.take().map(|mut line| line.write_all(b"done\n"));
        let _collected = self.0.wait();
    }
}
