//! `ssh`, `ssh-config` and `ssh-proxy`: OpenSSH's own programs, with a stream into the job as their connection.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::unix::pipe;

use super::ssh_keys::{self, HOST_ALIAS, IDENTITY, KNOWN_HOSTS, Keys};
use crate::cli::args::Global;
use crate::cli::failure::{Failure, Outcome};
use crate::cli::output;
use crate::input::{JobId, shell_quoted};
use crate::model::{Invalid, Role};
use crate::wire::api::Lease;

const HOST_PREFIX: &str = "gpulease-";

#[derive(clap::Args)]
pub struct Args {
    /// The job; 12_3 is index 3 of array 12
    #[arg(value_parser = JobId::parse)]
    id: JobId,
    /// On this one of its nodes
    #[arg(long, value_name = "N", default_value_t = 0)]
    rank: u32,
    /// Give the command a terminal
    #[arg(long, short)]
    tty: bool,
    /// The command, which a shell in the job reads, as with ssh [default: a shell]
    #[arg(trailing_var_arg = true, value_name = "CMD")]
    command: Vec<String>,
}

#[derive(clap::Args)]
pub struct ProxyArgs {
    /// gpulease-12 is job 12, gpulease-12_3 is index 3 of array 12, and gpulease-12.1 is the node with rank 1
    #[arg(value_parser = parse_host)]
    host: (JobId, u32),
    /// The account that ssh logs in to, which must be the job's
    #[arg(long, value_name = "NAME")]
    account: Option<String>,
    /// The directory of the keys [default: ~/.config/gpulease/ssh]
    #[arg(long, value_name = "DIR")]
    keys: Option<PathBuf>,
}

fn parse_host(host: &str) -> Result<(JobId, u32), Invalid> {
    let parse = || {
        let part = host.strip_prefix(HOST_PREFIX)?;
        let (job, rank) = part.split_once('.').unwrap_or((part, "0"));
        Some((JobId::parse(job).ok()?, rank.parse().ok()?))
    };
    let advice =
        "names no job; write it like gpulease-12, gpulease-12_3 in an array, or gpulease-12.1 for a rank";
    parse().ok_or_else(|| Invalid::value("the host", host, advice))
}

fn account_of(job: &Lease) -> &str {
    job.job.as_ref().map_or("", |job| &job.run_as)
}

/// As ssh_config writes them. They name every file in full, since an editor starts `ssh` without the shell's variables.
fn options(global: &Global) -> Result<Vec<String>, Failure> {
    let keys = Keys::open(None)?;
    let text = |path: &Path| match std::path::absolute(path)?.to_str() {
        Some(text) if !text.contains(|c: char| c.is_control() || c == '"') => Ok(text.replace('%', "%%")),
        _ => Err(Failure::new(format!("ssh's settings cannot name the path {path:?}"))),
    };
    let mut proxy = format!(
        "{} ssh-proxy '%h' --account '%r' --keys {}",
        shell_quoted(&text(&std::env::current_exe()?)?),
        shell_quoted(&text(&keys.dir)?)
    );
    if let Some(config) = &global.client_config()?.path {
        proxy += &format!(" --config {}", shell_quoted(&text(config)?));
    }
    if let Some(timeout) = global.timeout {
        proxy += &format!(" --timeout {}ms", timeout.as_millis());
    }
    Ok(vec![
        format!("ProxyCommand {proxy}"),
        format!("IdentityFile \"{}\"", text(&keys.dir.join(IDENTITY))?),
        "IdentitiesOnly yes".into(),
        format!("HostKeyAlias {HOST_ALIAS}"),
        format!("UserKnownHostsFile \"{}\"", text(&keys.dir.join(KNOWN_HOSTS))?),
        "StrictHostKeyChecking yes".into(),
        "CheckHostIP no".into(),
    ])
}

pub async fn run(global: &Global, args: Args) -> Outcome {
    if global.json {
        return Err(Failure::usage(
            "ssh prints what the job's command does; for JSON, use `gpulease exec --json`",
        ));
    }
    let job = super::find(&global.client()?, args.id, args.rank).await?;
    super::running_part(&job, args.rank)?;
    let mut ssh = Command::new("ssh");
    ssh.args(options(global)?.iter().flat_map(|option| ["-o", option]));
    // A shared connection might lead to a job with the same id in another cluster.
    ssh.args(["-o", "ControlPath none", "-l", account_of(&job)]).args(args.tty.then_some("-t"));
    ssh.args(["--", &format!("{HOST_PREFIX}{}.{}", job.id, args.rank)]).args(&args.command);
    Err(ssh_keys::missing_program("ssh", ssh.exec()))
}

pub async fn print_config(global: &Global) -> Outcome {
    let (caller, mut options) = (global.client()?.who_am_i().await?, options(global)?);
    // An admin's jobs run as whichever account the admin is logged in to, and that is ssh's default.
    if caller.role != Role::Admin.as_str() {
        options.push(format!("User \"{}\"", caller.user));
    }
    let lines: String = options.iter().map(|option| format!("\n    {option}")).collect();
    let config = format!("Host {HOST_PREFIX}*{lines}");
    global.print(json!({ "ssh_config": config }), || config.lines().try_for_each(output::line))
}

pub async fn proxy(global: &Global, args: ProxyArgs) -> Outcome {
    let ((id, rank), client) = (args.host, global.client()?);
    let job = super::find(&client, id, rank).await?;
    let account = account_of(&job);
    if args.account.is_some_and(|asked| asked != account) {
        return Err(Failure::new(format!(
            "job {id} runs as {account}; connect to {account}@{HOST_PREFIX}{id}"
        )));
    }
    let stream =
        client.open_stream(super::running_part(&job, rank)?, Keys::open(args.keys)?.server()?).await?;
    // The server's exit code is no news to ssh, which has seen how the connection ended.
    stream.copy(stdin()?, stdout()?, as_file(io::stderr())?).await?;
    Ok(())
}

fn as_file(stream: impl AsFd) -> io::Result<tokio::fs::File> {
    Ok(std::fs::File::from(stream.as_fd().try_clone_to_owned()?).into())
}

/// ssh gives its proxy pipes, which need no second thread.
fn stdin() -> io::Result<Box<dyn AsyncRead + Unpin>> {
    Ok(match pipe::Receiver::from_owned_fd(io::stdin().as_fd().try_clone_to_owned()?) {
        Ok(pipe) => Box::new(pipe),
        Err(_) => Box::new(as_file(io::stdin())?),
    })
}

fn stdout() -> io::Result<Box<dyn AsyncWrite + Unpin>> {
    Ok(match pipe::Sender::from_owned_fd(io::stdout().as_fd().try_clone_to_owned()?) {
        Ok(pipe) => Box::new(pipe),
        Err(_) => Box::new(as_file(io::stdout())?),
    })
}
