//! HyperQueue's server and one worker, through its Python package.

use std::process::Stdio;

use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use crate::Result;
use crate::jobs::{JOBS, SLOTS};

pub struct HyperQueue {
    python: Child,
    answers: Lines<BufReader<ChildStdout>>,
    _dir: TempDir,
}

impl HyperQueue {
    /// `None` where it cannot run.
    pub async fn start() -> Result<Option<HyperQueue>> {
        let Some(python) = std::env::var_os("HYPERQUEUE_PYTHON") else {
            println!("Skipped HyperQueue: set HYPERQUEUE_PYTHON to a Python that has its package");
            return Ok(None);
        };
        let (dir, mut command) = (crate::scratch()?, Command::new(python));
        command
            .args(["-c", include_str!("hyperqueue_rounds.py")])
            .args([SLOTS, JOBS].map(|it| it.to_string()));
        command.current_dir(&dir).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut python = command.kill_on_drop(true).spawn()?;
        let mut answers = BufReader::new(python.stdout.take().ok_or("no stdout")?).lines();
        println!("HyperQueue {}", answers.next_line().await?.ok_or("HyperQueue did not start")?);
        Ok(Some(HyperQueue { python, answers, _dir: dir }))
    }

    /// Seconds, by its own clock.
    pub async fn run(&mut self) -> Result<f64> {
        self.python.stdin.as_mut().ok_or("no stdin")?.write_all(b"\n").await?;
        Ok(self.answers.next_line().await?.ok_or("a task of HyperQueue's has failed")?.parse()?)
    }
}
