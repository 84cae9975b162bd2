//! From a GPU's fault to its job running on another node.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, UNIX_EPOCH};

use tokio::time::sleep;

use crate::Result;
use crate::cluster::Cluster;
use crate::spread::Spread;

const FAULTS: usize = 20;
const GRACE_SECONDS: f64 = 1.0;
/// It ignores its notice, and so takes its whole grace.
const JOB: &str = "trap '' TERM; date +%s.%N; sleep 1000";
const XID: &str = "NVRM: Xid (PCI:0000:10:00): 119, Timeout waiting for RPC from GSP\n";

/// With one GPU or none, renamed into place so that the agent never reads half of it.
fn write_report(path: &Path, gpus: usize) -> Result<()> {
    let gpu = "<gpu id=\"00000000:10:00.0\"><product_name>T4</product_name><uuid>GPU-sick</uuid>\
               <minor_number>0</minor_number><fb_memory_usage><total>16384 MiB</total></fb_memory_usage></gpu>";
    let (text, draft) =
        (format!("<attached_gpus>{gpus}</attached_gpus>{}", gpu.repeat(gpus)), path.with_extension("new"));
    fs::write(&draft, format!("<nvidia_smi_log>{text}</nvidia_smi_log>"))?;
    Ok(fs::rename(draft, path)?)
}

/// When the job's attempt of this number began, once it has.
async fn start_of(cluster: &Cluster, id: &str, attempt: usize) -> Result<f64> {
    loop {
        let log = cluster.call(&format!("logs {id}")).await?;
        match log.lines().filter_map(|line| line.parse().ok()).nth(attempt - 1) {
            Some(time) => return Ok(time),
            None => sleep(Duration::from_millis(200)).await,
        }
    }
}

async fn time(
    cluster: &Cluster,
    what: &str,
    sicken: impl Fn() -> Result<()>,
    mend: impl Fn() -> Result<()>,
) -> Result<()> {
    let mut all = Vec::new();
    for _ in 0..FAULTS {
        cluster.call("node drain sim-1").await?;
        let id = cluster
            .call(&format!("submit --grace {GRACE_SECONDS}s {}", cluster.path("job.sh").display()))
            .await?;
        start_of(cluster, &id, 1).await?;
        cluster.call("node resume sim-1").await?;
        // Anywhere between two of the agent's looks.
        sleep(Duration::from_millis(fastrand::u64(..1_000))).await;
        let before = UNIX_EPOCH.elapsed()?.as_secs_f64();
        sicken()?;
        all.push(start_of(cluster, &id, 2).await? - before - GRACE_SECONDS);
        mend()?;
        cluster.call(&format!("cancel {id}")).await?;
    }
    let millis: Spread = all.iter().map(|seconds| seconds * 1e3).collect();
    println!("{what} to the job running elsewhere, less its grace: {millis} ms, of {FAULTS}");
    Ok(())
}

pub async fn measure(cluster: &Cluster) -> Result<()> {
    let (report, log, policy) =
        (cluster.path("report.xml"), cluster.path("kernel.log"), cluster.path("policy.toml"));
    let kernel_log = File::create(&log)?;
    write_report(&report, 1)?;
    fs::write(cluster.path("job.sh"), JOB)?;
    fs::write(&policy, "[health]\nhold = '0s'")?;
    cluster.call(&format!("policy apply {}", policy.display())).await?;

    let mut agent = cluster.command("agent --name sick --allow-root --ttl 2s --dir");
    agent.arg(cluster.path("sick")).arg("--simulate").arg(&report).arg("--kernel-log").arg(&log);
    let _agent = agent.stderr(Stdio::null()).kill_on_drop(true).spawn()?;

    time(cluster, "An Xid", || Ok((&kernel_log).write_all(XID.as_bytes())?), || Ok(())).await?;
    time(cluster, "A GPU's vanishing", || write_report(&report, 0), || write_report(&report, 1)).await?;
    while cluster.call("ls --json").await? != "[]" {}
    Ok(())
}
