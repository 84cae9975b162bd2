//! `port-forward`.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::Signal;

use super::{Site, await_reset, connect, noise, open, ping};
use crate::harness::{Cluster, Process, Run, until};
use crate::isolation::nobody;

/// Returns what the server adds after its echo.
fn echo(address: SocketAddr, data: &[u8]) -> String {
    let (socket, mut answer) = (connect(address), Vec::new());
    std::thread::scope(|scope| {
        scope.spawn(|| (&socket).write_all(data).and_then(|()| socket.shutdown(Shutdown::Write)).unwrap());
        (&socket).read_to_end(&mut answer).unwrap();
    });
    String::from_utf8(answer.strip_prefix(data).expect("the echo is whole").into()).unwrap()
}

fn await_note(forward: &Process, text: &str) {
    until(&format!("it says {text:?}"), || forward.stderr().contains(text));
}

#[test]
fn many_connections_reach_a_rank_whole_beside_one_that_is_stalled() {
    let site = Site::new(Cluster::single("2x1xT4"));
    let id = site.start_echo_server("--nodes 2");
    let unused = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let (forward, local) = site.forward(&format!("{id} --rank 1 0:{} 0:{unused}", site.echo_port("1.1")));
    assert!(local.iter().all(|address| address.ip().is_loopback()));

    // Nobody reads this one's echo, so the buffers on the way fill up, and then it takes no more.
    let (mut stalled, chunk, mut taken) = (open(local[0]), noise(1 << 20), 0);
    stalled.set_write_timeout(Some(std::time::Duration::from_millis(500))).unwrap();
    while let Ok(length) = stalled.write(&chunk) {
        taken += length;
        assert!(taken < 512 << 20, "it is buffered without a bound");
    }
    std::thread::scope(|scope| {
        for number in 0..24 {
            let address = local[0];
            scope.spawn(move || assert_eq!(echo(address, &noise(number * 40_000)), "1.1"));
        }
    });

    await_reset(connect(local[1]));
    await_note(&forward, &format!("nothing in the job listens on port {unused}"));

    let last = open(local[0]);
    site.command(&format!("cancel {id}")).run().exits(0);
    forward.wait().exits(0).says("has ended");
    assert!(ping(&last).is_err());
}

#[test]
fn other_users_and_bad_input_are_refused_and_a_revoked_token_is_cut_off() {
    let site = Site::new(Cluster::single("1xT4"));
    let id = site.start_echo_server("");
    let port = site.echo_port("1.0");
    for (words, code, text) in [
        ("0:1 --config other.toml", 1, "only its owner and admins"),
        ("0:1 --rank 1", 2, "has no rank 1"),
        ("0", 2, "from 1 to 65535"),
        ("8888:70000", 2, "from 1 to 65535"),
        (&port.to_string(), 1, "takes a free port"),
    ] {
        site.command(&format!("port-forward {id} {words}")).run().exits(code).says(text);
    }

    // An admin gets in, and the audit trail says so.
    let (_admins, local) = site.forward(&format!("{id} 0:{port} --config cluster/client.toml"));
    let admins = open(local[0]);
    until("it is audited", || site.cluster.run("audit").stdout.contains("port-forward"));

    let (forward, local) = site.forward(&format!("{id} 0:{port}"));
    let socket = open(local[0]);
    // It must be the cluster that cuts it off, and not the command by its own good will.
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let stream = runtime.block_on(async {
        let client = site.client("user.toml");
        let part = gpulease::api::JobPart::of(&client.lease(id).await.unwrap(), 0);
        client.open_stream(part, gpulease::api::StreamTarget::port(port as u16)).await.unwrap()
    });
    site.cluster.run(&format!("token revoke {}", site.token_id)).exits(0);
    await_reset(socket);
    let (silent, _open) = tokio::io::duplex(1);
    let copy = async {
        let copy = stream.copy(silent, tokio::io::sink(), tokio::io::sink());
        tokio::time::timeout(crate::harness::PATIENCE, copy).await.unwrap()
    };
    assert_eq!(runtime.block_on(copy).unwrap_err().kind(), std::io::ErrorKind::ConnectionAborted);
    let _next = std::net::TcpStream::connect(local[0]);
    forward.wait().exits(1).says("has been revoked");
    ping(&admins).unwrap();
}

#[test]
fn it_reaches_no_other_accounts_port_and_serves_no_other_account() {
    let Some(nobody) = nobody() else { return };
    let site = Site::new(Cluster::single("1xT4"));
    let (id, roots) = (site.start_echo_server(""), TcpListener::bind("127.0.0.1:0").unwrap());
    let ports = format!("0:{} 0:{}", site.echo_port("1.0"), roots.local_addr().unwrap().port());
    let (forward, local) = site.forward(&format!("{id} {ports}"));

    await_reset(connect(local[1]));
    await_note(&forward, "belongs to another account");
    roots.set_nonblocking(true).unwrap();
    assert!(roots.accept().is_err());

    // On the node, the connection is the job's account's, and not the agent's.
    let _open = open(local[0]);
    let to_server = |socket: &procfs::net::TcpNetEntry| {
        i32::from(socket.remote_address.port()) == site.echo_port("1.0") && socket.inode != 0
    };
    let owners: Vec<_> = procfs::net::tcp().unwrap().into_iter().filter(to_server).map(|it| it.uid).collect();
    let account = nix::unistd::User::from_name(&site.account.name).unwrap().unwrap();
    assert!(!owners.is_empty() && owners.iter().all(|&uid| uid == account.uid.as_raw()), "{owners:?}");

    let ping_as_nobody = |address: SocketAddr| {
        let script = format!(
            "import socket; s = socket.create_connection(('127.0.0.1', {})); s.send(b'ping'); print(s.recv(4))",
            address.port()
        );
        Command::new("/usr/bin/python3").args(["-c", &script]).uid(nobody.uid.as_raw()).current_dir("/").run()
    };
    ping_as_nobody(local[0]).exits(1).says("reset");
    await_note(&forward, &format!("uid {} was refused", nobody.uid));
    let (_shared, local) = site.forward(&format!("{id} {ports} --address 127.0.0.1"));
    ping_as_nobody(local[0]).exits(0).says("ping");
}

#[test]
fn a_connection_outlasts_the_leader_and_new_ones_follow_when_its_own_coordinator_dies() {
    let site = Site::new(Cluster::new("--simulate 1xT4"));
    let id = site.start_echo_server("--ttl 60s");
    site.cluster.await_agreement();
    let (leader, term) =
        (site.cluster.leader(), || site.cluster.json("status")["coordinators"][0]["term"].clone());
    let before = term();
    let (_forward, local) = site.forward(&format!("{id} 0:{}", site.echo_port("1.0")));
    let socket = open(local[0]);
    // On a busy machine the leader may change by itself, and then it is not known which coordinator was chosen.
    let is_on_a_follower = term() == before;

    site.cluster.signal(leader, Signal::SIGKILL);
    assert_eq!(echo(local[0], b"new"), "1.0");
    assert!(ping(&socket).is_ok() || !is_on_a_follower);

    for follower in (1..=3).filter(|&id| id != leader) {
        site.cluster.signal(follower, Signal::SIGKILL);
    }
    assert!(ping(&socket).is_err());
    open(local[0]);
}

#[test]
fn a_connection_ends_when_the_job_is_frozen_and_new_ones_reach_it_after_the_thaw() {
    let site = Site::new(Cluster::bare());
    let agent = site.cluster.agent("n", "--simulate 1xT4");
    let id = site.start_echo_server("--ttl 4s");
    let (forward, local) = site.forward(&format!("{id} 0:{}", site.echo_port("1.0")));
    let socket = open(local[0]);

    // With the only coordinator stopped, nothing but the node can end the stream.
    site.cluster.signal(1, Signal::SIGSTOP);
    until("it is frozen", || {
        let log = std::fs::read(site.cluster.file("n/attempts/1/out-0-0")).unwrap_or_default();
        String::from_utf8_lossy(&log).contains("the job is frozen")
    });
    site.cluster.signal(1, Signal::SIGCONT);
    await_reset(socket);
    await_note(&forward, "the job is frozen");
    let socket = open(local[0]);

    drop(agent);
    await_reset(socket);
}

#[test]
fn it_goes_on_to_the_jobs_next_attempt() {
    let site = Site::new(Cluster::single("1xT4"));
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let server = super::ECHO_SERVER
        .replace("\", 0)", &format!("\", {port})"))
        .replace("request_queue_size = 128", "allow_reuse_address = True");
    let id = site.start("", &["python3", "-c", &server]);
    let (forward, local) = site.forward(&format!("{id} 0:{port}"));
    open(local[0]);
    site.command(&format!("pause {id}")).run().exits(0);
    await_note(&forward, "is not running; it is paused");
    await_reset(connect(local[0]));
    site.command(&format!("resume {id}")).run().exits(0);
    open(local[0]);
    assert_eq!(echo(local[0], b""), "2.0");
}
