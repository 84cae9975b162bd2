//! Streams into a job: `port-forward`, `ssh`, and the library's own. python/tests/test_jupyter.py has JupyterLab.

mod ports;
pub mod ssh;
mod streams;

use std::fs;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use gpulease::{Client, ClientConfig};
use nix::unistd::{Uid, User};

use crate::harness::{Cluster, PATIENCE, Process, Run, eventually, until};

/// Sends back what it gets, and then its attempt and rank. It writes its port to a file.
const ECHO_SERVER: &str = r#"
import os, socketserver
class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        while data := self.rfile.read1(1 << 16):
            self.wfile.write(data)
        self.wfile.write(part.encode())
class Server(socketserver.ThreadingTCPServer):
    request_queue_size = 128
part = os.environ["GPULEASE_ATTEMPT"] + "." + os.environ["GPULEASE_NODE_RANK"]
server = Server(("127.0.0.1", 0), Echo)
print(server.server_address[1], file=open("port-" + part, "w"), flush=True)
server.serve_forever()
"#;

/// An ordinary account with a login shell: a new one if the tests run as root, and else their own.
pub struct Account {
    pub name: String,
}

impl Account {
    pub fn new() -> Account {
        if !Uid::effective().is_root() {
            return Account { name: User::from_uid(Uid::effective()).unwrap().unwrap().name };
        }
        let name = format!("gpulease-{}", gpulease::config::random_hex(4));
        let flags = ["--no-create-home", "--home-dir", "/", "--no-user-group", "--shell", "/bin/sh", &name];
        // Another test may have the lock on the user database.
        until("the account is made", || Command::new("useradd").args(flags).run().code == 0);
        Account { name }
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        if Uid::effective().is_root() {
            until("the account is removed", || {
                Command::new("userdel").args(["--force", &self.name]).run();
                User::from_name(&self.name).unwrap().is_none()
            });
        }
    }
}

/// A cluster with an ordinary user, whose config is `user.toml`, and another with `other.toml`.
pub struct Site {
    pub cluster: Cluster,
    /// After the cluster, so that its jobs are gone first.
    pub account: Account,
    token_id: String,
}

impl Site {
    pub fn new(cluster: Cluster) -> Site {
        let account = Account::new();
        fs::set_permissions(cluster.file(""), fs::Permissions::from_mode(0o777)).unwrap();
        let token = cluster.json(&format!("token create --user {} --write-config user.toml", account.name));
        cluster.json("token create --user other --write-config other.toml");
        Site { cluster, account, token_id: token["id"].as_str().unwrap().into() }
    }

    /// As the user.
    fn command(&self, words: &str) -> Command {
        let mut command = self.cluster.command(words);
        command.env("GPULEASE_CONFIG", self.cluster.file("user.toml"));
        command.env("XDG_CONFIG_HOME", self.cluster.file("my config"));
        command.env("PATH", "/usr/bin:/bin").env("SHELL", "/bin/sh");
        command
    }

    fn client(&self, config: &str) -> Client {
        Client::new(&ClientConfig::load(self.cluster.file(config)).unwrap()).unwrap().with_timeout(PATIENCE)
    }

    /// Returns once the job has been granted.
    fn start(&self, flags: &str, command: &[&str]) -> u64 {
        let submitted =
            self.command(&format!("submit --timeout 60s {flags} --")).args(command).run().exits(0);
        let id = submitted.stdout.trim().parse().unwrap();
        self.cluster.await_attempt(id, 1);
        id
    }

    fn start_echo_server(&self, flags: &str) -> u64 {
        self.start(flags, &["python3", "-c", ECHO_SERVER])
    }

    /// `part` is the attempt and the rank, as in "1.0".
    fn echo_port(&self, part: &str) -> i32 {
        self.cluster.pid_in(&format!("port-{part}"))
    }

    /// Returns the command, and where it listens for each port.
    fn forward(&self, words: &str) -> (Process, Vec<SocketAddr>) {
        let mut forward = self.command(&format!("port-forward --json --timeout 60s {words}")).start();
        let said: serde_json::Value = eventually("it listens", || {
            assert!(forward.is_running(), "{}", forward.stderr());
            serde_json::from_str(&forward.stdout()).ok()
        });
        let local = |each: &serde_json::Value| each["local"].as_str().unwrap().parse().unwrap();
        (forward, said["forwards"].as_array().unwrap().iter().map(local).collect())
    }
}

fn connect(address: SocketAddr) -> TcpStream {
    let socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

fn ping(mut socket: &TcpStream) -> io::Result<()> {
    let mut answer = [0; 4];
    socket.write_all(b"ping")?;
    socket.read_exact(&mut answer)?;
    assert_eq!(&answer, b"ping");
    Ok(())
}

/// A connection that has reached the echo server.
fn open(address: SocketAddr) -> TcpStream {
    eventually("a connection gets through", || Some(connect(address)).filter(|socket| ping(socket).is_ok()))
}

/// A plain end would let a part of a download pass for the whole.
#[track_caller]
fn await_reset(mut socket: TcpStream) {
    assert_eq!(socket.read(&mut [0]).map_err(|error| error.kind()), Err(io::ErrorKind::ConnectionReset));
}

/// Bytes that show if any are lost or out of order.
fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::fill(&mut bytes);
    bytes
}
