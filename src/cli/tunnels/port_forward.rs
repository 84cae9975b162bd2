//! `port-forward`: local ports that lead to those of a job, with one stream for each connection.

use std::cell::RefCell;
use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::select_all;
use futures_util::stream::FuturesUnordered;
use nix::libc;
use nix::sys::socket::{setsockopt, sockopt};
use nix::unistd::Uid;
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};

use crate::cli::args::Global;
use crate::cli::failure::{Failure, Outcome};
use crate::cli::jobs::submit::patiently;
use crate::cli::output;
use crate::client::Client;
use crate::input::JobId;
use crate::model::{Invalid, RefusalKind};
use crate::process::sockets;
use crate::wire::api::{Lease, LeaseStatus, StreamTarget};

/// A browser tries again and again, so the same problem is told only once in this long.
const REPEAT_AFTER: Duration = Duration::from_secs(10);
/// After a failure to accept, as when the process has no descriptor left.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Args {
    /// The job; 12_3 is index 3 of array 12
    #[arg(value_parser = JobId::parse)]
    id: JobId,
    /// The job's port, or LOCAL:REMOTE to listen on another here; 0:REMOTE takes any that is free
    #[arg(required = true, num_args = 1..=64, value_name = "PORT", value_parser = Ports::parse)]
    ports: Vec<Ports>,
    /// On this one of its nodes
    #[arg(long, value_name = "N", default_value_t = 0)]
    rank: u32,
    /// Listen on this address, and let in anybody who can reach it [default: 127.0.0.1, for your own account only]
    #[arg(long, value_name = "IP")]
    address: Option<IpAddr>,
}

#[derive(Clone, Copy)]
struct Ports {
    local: u16,
    remote: u16,
}

impl Ports {
    fn parse(text: &str) -> Result<Ports, Invalid> {
        let (local, remote) = text.split_once(':').unwrap_or((text, text));
        match (local.parse(), remote.parse()) {
            (Ok(local), Ok(remote @ 1..)) => Ok(Ports { local, remote }),
            _ => Err(Invalid::value(
                "the port",
                text,
                "is not one; write a number from 1 to 65535, such as 8888, or LOCAL:REMOTE, such as 9000:8888",
            )),
        }
    }
}

struct Forwarder<'a> {
    client: Client,
    args: &'a Args,
    /// As it was last seen.
    job: RefCell<Lease>,
    last_problem: RefCell<Option<(String, Instant)>>,
}

pub async fn run(global: &Global, args: Args) -> Outcome {
    let client = global.client()?;
    let job = super::find(&client, args.id, args.rank).await?;
    if job.status() == LeaseStatus::Ended {
        return Err(super::not_running(&job));
    }
    crate::config::files::allow_many();
    let (address, mut listeners) = (args.address.unwrap_or(Ipv4Addr::LOCALHOST.into()), Vec::new());
    for &Ports { local, remote } in &args.ports {
        let listener = TcpListener::bind((address, local)).await.map_err(|error| {
            Failure::new(format!("cannot listen on {address}:{local}: {error}; 0:{remote} takes a free port"))
        })?;
        listeners.push((listener.local_addr()?, listener, remote));
    }
    let forwards: Vec<_> = listeners
        .iter()
        .map(|(local, _, remote)| json!({"local": local.to_string(), "remote": remote}))
        .collect();
    global.print(json!({"id": job.id, "job_id": job.id, "forwards": forwards}), || {
        listeners.iter().try_for_each(|(local, _, remote)| {
            output::line(format!("forwarding {local} to port {remote} of job {}", args.id))
        })
    })?;

    let forwarder = Forwarder { client, args: &args, job: job.into(), last_problem: RefCell::default() };
    let serving = listeners.iter().map(|(_, listener, remote)| Box::pin(forwarder.listen(listener, *remote)));
    tokio::select! {
        ended = forwarder.follow_job() => ended,
        (failed, ..) = select_all(serving) => failed.map(|never| match never {}),
    }
}

impl Forwarder<'_> {
    /// Returns when the job has ended. Until then, new connections go to whichever attempt is running.
    async fn follow_job(&self) -> Outcome {
        let mut job = self.job.borrow().clone();
        while job.status() != LeaseStatus::Ended {
            if let Err(waiting) = super::running_part(&job, self.args.rank) {
                self.tell(&waiting);
            }
            let before = (job.status, job.attempt);
            while (job.status, job.attempt) == before {
                job = patiently(async || self.client.next_state(&job).await).await?;
            }
            self.job.replace(job.clone());
        }
        output::note(format!("gpulease: job {} has ended", self.args.id));
        Ok(())
    }

    /// Returns when no later connection could succeed.
    async fn listen(&self, listener: &TcpListener, remote: u16) -> Result<Infallible, Failure> {
        let mut connections = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok((socket, _)) => connections.push(self.forward(socket, remote)),
                    Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
                },
                Some(outcome) = connections.next() => match outcome {
                    Err(failure) if failure.is(RefusalKind::Unauthenticated) => return Err(failure),
                    Err(failure) => self.tell(&failure),
                    Ok(()) => {}
                },
            }
        }
    }

    async fn forward(&self, mut socket: TcpStream, remote: u16) -> Outcome {
        // Unless all has been passed on, the connection is reset, so that a part is never taken for the whole.
        // That holds also if this process is killed.
        reset_on_close(&socket, true)?;
        socket.set_nodelay(true)?;
        if self.args.address.is_none() {
            check_is_own(&socket).await?;
        }
        let part = super::running_part(&self.job.borrow(), self.args.rank)?;
        let stream = self.client.open_stream(part, StreamTarget::port(remote)).await?;
        let (input, output) = socket.split();
        match stream.copy(input, output, tokio::io::sink()).await {
            Ok(_) => Ok(reset_on_close(&socket, false)?),
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => Err(Failure::new(error)),
            // The program here has closed its end.
            Err(_) => Ok(()),
        }
    }

    fn tell(&self, failure: &Failure) {
        let (problem, mut last) = (failure.to_string(), self.last_problem.borrow_mut());
        if last.as_ref().is_none_or(|(told, when)| *told != problem || when.elapsed() > REPEAT_AFTER) {
            output::note(format!("gpulease: {problem}"));
            *last = Some((problem, Instant::now()));
        }
    }
}

fn reset_on_close(socket: &TcpStream, resets: bool) -> io::Result<()> {
    Ok(setsockopt(socket, sockopt::Linger, &libc::linger { l_onoff: resets.into(), l_linger: 0 })?)
}

/// On a login node, every user can connect to a loopback port. Root could read the token anyway.
async fn check_is_own(socket: &TcpStream) -> Outcome {
    let (from, to) = (socket.peer_addr()?, socket.local_addr()?);
    let refused = |whose: &str| {
        Failure::new(format!(
            "a connection to {to} {whose} was refused; `--address 127.0.0.1` lets in everybody here"
        ))
    };
    match tokio::task::spawn_blocking(move || sockets::caller(from, to)).await.map_err(io::Error::other)? {
        Some(uid) if uid == 0 || uid == Uid::effective().as_raw() => Ok(()),
        Some(uid) => Err(refused(&format!("from the account with uid {uid}"))),
        None => Err(refused("whose account could not be found")),
    }
}
