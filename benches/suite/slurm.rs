//! Slurm on this machine, set up for many short jobs: no delays in scheduling, no accounting, no cgroups.

use std::process::Stdio;
use std::time::Duration;

use gpulease::local::Port;
use nix::sys::signal::Signal;
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tokio::time::sleep;

use crate::jobs::{JOBS, SLOTS};
use crate::{Result, process};

pub struct Slurm {
    daemons: Vec<Child>,
    dir: TempDir,
}

fn config(dir: &str, controller: u16, node: u16) -> String {
    format!(
        "ClusterName=bench
         SlurmctldHost=localhost
         SlurmctldPort={controller}
         SlurmdPort={node}
         SlurmUser=root
         AuthInfo=socket={dir}/munge
         StateSaveLocation={dir}/state
         SlurmdSpoolDir={dir}/spool
         SlurmctldPidFile={dir}/slurmctld.pid
         SlurmdPidFile={dir}/slurmd.pid
         SlurmctldDebug=error
         SlurmdDebug=error
         ProctrackType=proctrack/pgid
         TaskPlugin=task/none
         JobAcctGatherType=jobacct_gather/none
         JobCompType=jobcomp/filetxt
         JobCompLoc={dir}/completed
         MpiDefault=none
         SelectType=select/cons_tres
         SelectTypeParameters=CR_CPU
         SlurmdParameters=config_overrides
         SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
         NodeName=n1 NodeAddr=127.0.0.1 CPUs={SLOTS}
         PartitionName=all Nodes=n1 Default=YES\n"
    )
}

impl Slurm {
    fn command(&self, words: &str) -> Command {
        let mut words = words.split(' ');
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words).env("SLURM_CONF", self.dir.path().join("slurm.conf")).current_dir(&self.dir);
        command
    }

    async fn call(&self, words: &str) -> Result<String> {
        process::output(&mut self.command(words)).await
    }

    /// `None` where it cannot run.
    pub async fn start() -> Result<Option<Slurm>> {
        // Not under the build, since the path of a socket must be short.
        let mut slurm = Slurm { daemons: Vec::new(), dir: tempfile::tempdir()? };
        let Some(version) =
            slurm.call("slurmctld -V").await.ok().filter(|_| nix::unistd::geteuid().is_root())
        else {
            println!("Skipped Slurm: it needs root, and slurmctld, slurmd, slurm-client and munge");
            return Ok(None);
        };
        let (dir, ports) = (slurm.dir.path().display().to_string(), [Port::reserve(0)?, Port::reserve(0)?]);
        std::fs::write(
            slurm.dir.path().join("slurm.conf"),
            config(&dir, ports[0].number(), ports[1].number()),
        )?;
        slurm.call("mkdir state spool").await?;
        slurm.call("mungekey --create --keyfile key").await?;
        let munged =
            format!("munged -F -f --key-file key --socket {dir}/munge --pid-file munge.pid --seed-file seed");
        for words in [munged.as_str(), "slurmctld -D -c", "slurmd -D -N n1"] {
            let daemon =
                slurm.command(words).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true).spawn();
            slurm.daemons.push(daemon?);
            sleep(Duration::from_secs(1)).await;
        }
        for _ in 0..60 {
            if slurm.call("sinfo -h -o %T").await? == "idle" {
                println!("{version}");
                return Ok(Some(slurm));
            }
            sleep(Duration::from_secs(1)).await;
        }
        Err("Slurm's node did not come up within a minute".into())
    }

    /// The end is read from its log of completions, since `sbatch --wait` looks only now and then.
    pub async fn run(&self) -> Result<()> {
        let completed = || std::fs::read_to_string(self.dir.path().join("completed")).unwrap_or_default();
        let goal = completed().lines().count() + JOBS as usize;
        self.call(&format!("sbatch --array 1-{JOBS} --output /dev/null --wrap true")).await?;
        while completed().lines().count() < goal {
            sleep(Duration::from_millis(100)).await;
        }
        match completed().lines().find(|line| !line.contains("JobState=COMPLETED")) {
            Some(line) => Err(format!("a job of Slurm's has failed: {line}").into()),
            None => Ok(()),
        }
    }

    pub async fn stop(mut self) -> Result<()> {
        for daemon in self.daemons.iter_mut().rev() {
            process::stop(daemon, Signal::SIGTERM).await?;
        }
        Ok(())
    }
}
