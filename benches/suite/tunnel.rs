//! Bulk data out of a job and into it, beside plain ssh on loopback, and another user's renewals meanwhile.

use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use gpulease::bench::Figures;
use nix::unistd::{Uid, User};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::cluster::Cluster;
use crate::spread::Spread;
use crate::{Args, Result, greedy, process};

const SSHD: &str = "/usr/sbin/sshd";
const CHUNK_BYTES: usize = 256 << 10;
/// The far end of every way. After a line that says the direction, it sends or takes zeros without end.
const FAR_END: &str =
    r#"read way; echo; if [ "$way" = out ]; then exec cat /dev/zero; else exec cat > /dev/null; fi"#;
/// Runs its argument for each connection, as inetd would.
const SERVER: &str = "
import socket, subprocess, sys
server = socket.create_server(('127.0.0.1', 0))
print(server.getsockname()[1], flush=True)
while True:
    with server.accept()[0] as peer:
        subprocess.Popen(['sh', '-c', sys.argv[1]], stdin=peer, stdout=peer, stderr=subprocess.DEVNULL)
";

#[derive(Clone, Copy)]
enum Way {
    PlainSsh,
    Ssh,
    PortForward,
}

/// The first is what the others are compared with.
const WAYS: [(Way, &str); 3] = [
    (Way::PlainSsh, "Plain ssh on loopback"),
    (Way::Ssh, "`gpulease ssh`"),
    (Way::PortForward, "`gpulease port-forward`"),
];

struct Ways<'a> {
    cluster: &'a Cluster,
    job: String,
    forwarded: String,
    sshd_port: u16,
    _daemons: [Child; 2],
}

/// Returns MiB a second, from when the far end has answered.
async fn transfer(
    mut reader: impl AsyncRead + Unpin,
    mut writer: impl AsyncWrite + Unpin,
    direction: &str,
    length: Duration,
) -> Result<f64> {
    writer.write_all(format!("{direction}\n").as_bytes()).await?;
    reader.read_u8().await?;
    let (mut chunk, mut bytes, started) = (vec![0; CHUNK_BYTES], 0, Instant::now());
    while started.elapsed() < length {
        let moved =
            if direction == "out" { reader.read(&mut chunk).await } else { writer.write(&chunk).await }?;
        bytes += Some(moved).filter(|&moved| moved > 0).ok_or("the transfer has ended early")?;
    }
    Ok(bytes as f64 / f64::from(1 << 20) / started.elapsed().as_secs_f64())
}

/// An ordinary sshd for this account, with the same kind of keys as a job's.
async fn start_sshd(cluster: &Cluster) -> Result<(Child, u16)> {
    let key = cluster.path("plain-key");
    process::output(Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(&key))
        .await?;
    if Uid::effective().is_root() {
        std::fs::create_dir_all("/run/sshd")?;
    }
    let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let mut sshd = Command::new(SSHD);
    sshd.args(["-D", "-f", "/dev/null", "-o", "StrictModes no", "-o", "PidFile none", "-h"]).arg(&key);
    sshd.args(["-o", &format!("ListenAddress 127.0.0.1:{port}")]);
    sshd.args([
        "-o",
        "AuthenticationMethods publickey",
        "-o",
        &format!("AuthorizedKeysFile {}.pub", key.display()),
    ]);
    let mut sshd = sshd.kill_on_drop(true).spawn()?;
    while TcpStream::connect(("127.0.0.1", port)).await.is_err() {
        if sshd.try_wait()?.is_some() {
            return Err("sshd has stopped".into());
        }
        sleep(Duration::from_millis(20)).await;
    }
    Ok((sshd, port))
}

impl Ways<'_> {
    async fn open(cluster: &Cluster) -> Result<Ways<'_>> {
        let job = process::output(cluster.command("submit -- python3 -c").args([SERVER, FAR_END])).await?;
        let port = loop {
            match cluster.call(&format!("logs {job}")).await {
                Ok(port) if !port.is_empty() => break port.parse::<u16>().map_err(|_| port)?,
                _ => sleep(Duration::from_millis(100)).await,
            }
        };
        let mut forward = cluster.command(&format!("port-forward --json {job} 0:{port}"));
        let mut forward = forward.stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true).spawn()?;
        let line = BufReader::new(forward.stdout.take().ok_or("no stdout")?).lines().next_line().await?;
        let said: serde_json::Value = serde_json::from_str(&line.ok_or("port-forward has failed")?)?;
        let forwarded = said["forwards"][0]["local"].as_str().ok_or("port-forward names no address")?.into();
        let (sshd, sshd_port) = start_sshd(cluster).await?;
        Ok(Ways { cluster, job, forwarded, sshd_port, _daemons: [forward, sshd] })
    }

    async fn measure(&self, way: Way, direction: &str, length: Duration) -> Result<f64> {
        let mut ssh = match way {
            Way::PortForward => {
                let (reader, writer) = TcpStream::connect(&self.forwarded).await?.into_split();
                return transfer(reader, writer, direction, length).await;
            }
            Way::Ssh => self.cluster.command(&format!("ssh {}", self.job)),
            Way::PlainSsh => {
                let mut ssh = Command::new("ssh");
                ssh.args(["-o", "StrictHostKeyChecking no", "-o", "UserKnownHostsFile /dev/null", "-i"]);
                ssh.arg(self.cluster.path("plain-key")).args(["-p", &self.sshd_port.to_string()]);
                ssh.arg(format!("{}@127.0.0.1", User::from_uid(Uid::effective())?.ok_or("no account")?.name));
                ssh
            }
        };
        ssh.arg(FAR_END).env("XDG_CONFIG_HOME", self.cluster.path("config"));
        let mut ssh = ssh.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let (reader, writer) = ssh.stdout.take().zip(ssh.stdin.take()).ok_or("no pipes")?;
        let rate = transfer(reader, writer, direction, length).await;
        ssh.kill().await?;
        rate
    }
}

pub async fn run(args: &Args) -> Result<()> {
    if !Path::new(SSHD).exists() {
        println!("Skipped: it needs openssh-server.");
        return Ok(());
    }
    let cluster = Cluster::start(&["--simulate", "2xH100"]).await?;
    let mut holder = cluster.config.clone();
    holder.token = cluster.client.create_token("holder", "user").await?.1;
    let (ways, length) = (Ways::open(&cluster).await?, Duration::from_secs(args.seconds));
    cluster.settled().await?;
    let term = cluster.term().await?;
    let beside_renewals = async |load: Option<(Way, &str)>| {
        let (stop, done) = oneshot::channel();
        let load = async {
            let _stops_the_renewals = stop;
            match load {
                Some((way, direction)) => ways.measure(way, direction, length).await,
                None => {
                    sleep(length).await;
                    Ok(0.0)
                }
            }
        };
        tokio::try_join!(load, greedy::renewals(holder.clone(), done))
    };
    let latencies = |rounds: &[(f64, Figures)]| {
        let median =
            |figure: fn(&Figures) -> f64| rounds.iter().map(|round| figure(&round.1)).collect::<Spread>();
        let (p50, p99) = (median(|figures| figures.p50_ms).median, median(|figures| figures.p99_ms).median);
        format!("{p50:.1}, {p99:.1}, {:.0}", median(|figures| figures.max_ms).most)
    };

    println!(
        "| Transfer | MiB a second | Of plain ssh's | Another's renewal, ms: p50, p99, most |\n|---|---|---|---|"
    );
    let mut idle = Vec::new();
    for _ in 0..args.rounds {
        idle.push(beside_renewals(None).await?);
    }
    println!("| None | | | {} |", latencies(&idle));
    for (direction, words) in [("out", "out of the job"), ("in", "into the job")] {
        let mut results = WAYS.map(|_| Vec::new());
        for _ in 0..args.rounds {
            for ((way, _), rounds) in WAYS.iter().zip(&mut results) {
                rounds.push(beside_renewals(Some((*way, direction))).await?);
            }
        }
        let rates = results.each_ref().map(|rounds| rounds.iter().map(|round| round.0).collect::<Vec<_>>());
        for (((_, name), rounds), own) in WAYS.iter().zip(&results).zip(&rates) {
            let (rate, ratio) = (Spread::of(own), Spread::ratio(own, &rates[0]));
            println!("| {name}, {words} | {rate:.0} | {ratio:.2} | {} |", latencies(rounds));
        }
    }
    println!(
        "\nElections: {}. A coordinator had at most {:.0} MiB.",
        cluster.term().await? - term,
        cluster.peak_mib()?
    );
    cluster.call(&format!("cancel --now {}", ways.job)).await?;
    drop(ways);
    cluster.stop().await
}
