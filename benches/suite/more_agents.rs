//! A further process with a part of a simulated fleet, since one process has too few descriptors for all of it.
//! Its agents hold jobs, report and measure like the others. No timed cycle runs on them.

use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use gpulease::ClientConfig;
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use crate::{Args, Result, scale};

pub struct MoreAgents {
    process: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl MoreAgents {
    /// Returns once its jobs run and wait.
    pub async fn start(args: &Args, config: &Path, agents: usize) -> Result<MoreAgents> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("--more-agents-for").arg(config).arg(format!("--agents={agents}"));
        command.arg(format!("--agents-per-connection={}", args.agents_per_connection));
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let mut answers = BufReader::new(process.stdout.take().ok_or("no stdout")?).lines();
        println!("{}", answers.next_line().await?.ok_or("the further agents did not join")?);
        Ok(MoreAgents { process, answers })
    }

    /// The sessions that were lost, and an agent's longest time without an answer in milliseconds.
    pub async fn finish(mut self) -> Result<(u64, u64)> {
        drop(self.process.stdin.take());
        let line = self.answers.next_line().await?.ok_or("the further agents have ended early")?;
        Ok(serde_json::from_str(&line)?)
    }
}

/// What that process does.
pub async fn serve(args: &Args, config: &Path) -> Result<()> {
    let fleet = scale::full_fleet(args, &ClientConfig::load(config)?, args.agents as usize).await?;
    tokio::task::spawn_blocking(|| std::io::stdin().read_line(&mut String::new())).await??;
    Ok(writeln!(std::io::stdout(), "[{}, {}]", fleet.lost_sessions(), fleet.longest_gap_ms())?)
}
