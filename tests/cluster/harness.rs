//! A cluster started with `gpulease up`, and ways to talk to it and to hurt it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use gpulease::{Client, ClientConfig};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

/// Only a test that fails waits this long.
pub const PATIENCE: Duration = Duration::from_secs(90);

pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()));
}

/// The program, with no way to find a cluster of the person who runs the tests.
pub fn gpulease(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpulease"));
    command
        .args(words.split_whitespace())
        .env("GPULEASE_CONFIG", "/nonexistent/client.toml")
        .stdin(Stdio::null());
    command
}

pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Ran {
        assert_eq!(self.code, code, "stdout: {}\nstderr: {}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Ran {
        let all = format!("{}{}", self.stdout, self.stderr);
        assert!(all.contains(text), "expected {text:?} in:\n{all}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|e| panic!("{e} in {:?}; stderr: {}", self.stdout, self.stderr))
    }
}

/// A process that is killed if the test ends first.
pub struct Process {
    child: Child,
    output: TempDir,
}

pub trait Run {
    fn start(&mut self) -> Process;

    fn run(&mut self) -> Ran {
        self.start().wait()
    }
}

impl Run for Command {
    fn start(&mut self) -> Process {
        let output = tempfile::tempdir().unwrap();
        let file = |name| fs::File::create(output.path().join(name)).unwrap();
        Process { child: self.stdout(file("out")).stderr(file("err")).spawn().unwrap(), output }
    }
}

impl Process {
    fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path().join(name)).unwrap()).into()
    }

    pub fn stdout(&self) -> String {
        self.read("out")
    }

    pub fn stderr(&self) -> String {
        self.read("err")
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    pub fn stdin(&mut self) -> std::process::ChildStdin {
        self.child.stdin.take().unwrap()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn wait(mut self) -> Ran {
        let status = eventually("the command ends", || self.child.try_wait().unwrap());
        Ran { code: status.code().unwrap_or(-1), stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let said = self.stderr();
            let last: Vec<_> = said.lines().skip(said.lines().count().saturating_sub(30)).collect();
            eprintln!("process {} said:\n{}", self.child.id(), last.join("\n"));
        }
        if self.is_running() {
            self.signal(Signal::SIGKILL);
            self.child.wait().unwrap();
        }
    }
}

/// A zombie counts as gone.
pub fn is_alive(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub fn pid_in(file: &Path) -> i32 {
    eventually("a pid is written", || fs::read_to_string(file).ok()?.strip_suffix('\n')?.parse().ok())
}

pub struct Cluster {
    up: Option<Process>,
    scratch: TempDir,
    max_format: Option<u8>,
}

impl Cluster {
    pub fn new(flags: &str) -> Cluster {
        Cluster::up_to_format(None, flags)
    }

    pub fn up_to_format(max_format: Option<u8>, flags: &str) -> Cluster {
        let mut cluster = Cluster { up: None, scratch: tempfile::tempdir().unwrap(), max_format };
        cluster.resume(flags);
        cluster
    }

    /// `up` has the variable only this once, and not when it is resumed.
    pub fn with_variable(name: &str, value: &Path, flags: &str) -> Cluster {
        let mut cluster = Cluster { up: None, scratch: tempfile::tempdir().unwrap(), max_format: None };
        cluster.await_up(cluster.up_command(flags).env(name, value).start());
        cluster
    }

    /// From the next `resume` on.
    pub fn lift_max_format(&mut self) {
        self.max_format = None;
    }

    /// The name of a user who is no admin, whose jobs can run here, and whose config is `NAME.toml`.
    pub fn ordinary_user(&self) -> String {
        let me = nix::unistd::User::from_uid(nix::unistd::Uid::effective()).unwrap().unwrap();
        let name = if me.uid.is_root() { "nobody".into() } else { me.name };
        fs::set_permissions(self.scratch.path(), std::os::unix::fs::PermissionsExt::from_mode(0o755))
            .unwrap();
        self.json(&format!("token create --user {name} --write-config {name}.toml"));
        name
    }

    /// One coordinator, for a test that starts its own agents.
    pub fn bare() -> Cluster {
        Cluster::new("--coordinators 1 --no-agent")
    }

    /// For what has nothing to do with replication.
    pub fn single(spec: &str) -> Cluster {
        Cluster::new(&format!("--coordinators 1 --simulate {spec}"))
    }

    pub fn up_command(&self, flags: &str) -> Command {
        let mut command = gpulease(&format!("up --port 0 {flags} --dir"));
        command
            .arg(self.dir())
            .envs(self.max_format.map(|format| ("GPULEASE_MAX_FORMAT", format.to_string())));
        command
    }

    pub fn resume(&mut self, flags: &str) {
        self.await_up(self.up_command(flags).start());
    }

    fn await_up(&mut self, up: Process) {
        let up = self.up.insert(up);
        until("the cluster is up", || {
            assert!(up.is_running(), "up has stopped: {}", up.stderr());
            up.stdout().contains("is up")
        });
    }

    pub fn up(&self) -> &Process {
        self.up.as_ref().unwrap()
    }

    /// Returns once every coordinator has gone.
    pub fn stop(&mut self, signal: Signal) -> Ran {
        let pids = self.pids();
        self.up().signal(signal);
        let ran = self.up.take().unwrap().wait();
        until("the coordinators have gone", || !pids.iter().copied().any(is_alive));
        ran
    }

    pub fn dir(&self) -> PathBuf {
        self.file("cluster")
    }

    /// A path for the test's own use.
    pub fn file(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.file(name), text).unwrap();
    }

    /// As the admin, in the directory of the test's files.
    pub fn command(&self, words: &str) -> Command {
        let mut command = gpulease(words);
        command.env("GPULEASE_CONFIG", self.dir().join("client.toml")).current_dir(self.scratch.path());
        command.env("XDG_STATE_HOME", self.file("state"));
        command
    }

    pub fn run(&self, words: &str) -> Ran {
        self.command(words).run()
    }

    #[track_caller]
    pub fn json(&self, words: &str) -> Value {
        self.run(&format!("--json --timeout 60s {words}")).exits(0).json()
    }

    /// `words`, then a shell script as the command.
    pub fn sh(&self, words: &str, script: &str) -> Command {
        let mut command = self.command(words);
        command.args(["--", "sh", "-c", script]);
        command
    }

    /// Submits a shell script, and returns its id.
    #[track_caller]
    pub fn submit(&self, flags: &str, script: &str) -> u64 {
        self.sh(&format!("submit --timeout 60s {flags}"), script)
            .run()
            .exits(0)
            .stdout
            .trim()
            .parse()
            .unwrap()
    }

    /// The pid that a job writes to a file of this name.
    pub fn pid_in(&self, name: &str) -> i32 {
        pid_in(&self.file(name))
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.file(name)).unwrap_or_default()
    }

    /// An agent with a token and a directory of its own, which are the same when it is started again.
    pub fn agent_command(&self, name: &str, flags: &str) -> Command {
        if !self.file(&format!("{name}.toml")).exists() {
            self.json(&format!("token create --role agent --user {name} --write-config {name}.toml"));
        }
        self.command(&format!("agent --exit-with-stdin --config {name}.toml --dir {name} --name {name} --address 127.0.0.1 {flags}"))
    }

    /// Returns once the cluster has heard it, and its node is up.
    pub fn start_agent(&self, name: &str, mut command: Command) -> Process {
        let ready = self.file(name).join("ready");
        let _absent = fs::remove_file(&ready);
        let mut agent = command.stdin(Stdio::piped()).start();
        until("the agent is ready", || {
            assert!(agent.is_running(), "the agent has stopped: {}", agent.stderr());
            ready.exists()
        });
        self.await_node(name, "up");
        agent
    }

    pub fn agent(&self, name: &str, flags: &str) -> Process {
        self.start_agent(name, self.agent_command(name, &format!("--allow-root {flags}")))
    }

    pub fn await_node(&self, name: &str, state: &str) -> Value {
        eventually(&format!("node {name} is {state}"), || {
            self.json("nodes")
                .as_array()?
                .iter()
                .find(|node| node["name"] == name && node["state"] == state)
                .cloned()
        })
    }

    /// Returns the lease once `holds` of it.
    pub fn await_lease(&self, id: u64, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(&format!("lease {id} is as expected"), || {
            Some(self.json(&format!("show {id}"))).filter(&holds)
        })
    }

    /// Returns the job once it runs in this attempt.
    pub fn await_attempt(&self, id: u64, attempt: u32) -> Value {
        self.await_lease(id, |job| job["status"] == "running" && job["attempt"] == attempt)
    }

    /// Returns the GPUs once `holds` of them.
    pub fn await_gpus(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(what, || Some(self.json("gpus")).filter(&holds))
    }

    pub fn set_policy(&self, text: &str) {
        self.write("policy.toml", text);
        self.run("policy apply policy.toml").exits(0);
    }

    pub fn config(&self) -> ClientConfig {
        ClientConfig::load(self.dir().join("client.toml")).unwrap()
    }

    pub fn client(&self) -> Client {
        Client::new(&self.config()).unwrap().with_timeout(PATIENCE)
    }

    pub fn await_status(&self, id: u64, status: &str) -> Value {
        eventually(&format!("lease {id} is {status}"), || {
            Some(self.run(&format!("show {id} --json")).json()).filter(|lease| lease["status"] == status)
        })
    }

    pub fn leader(&self) -> u64 {
        eventually("there is a leader", || self.run("status --json").json()["leader"].as_u64())
    }

    /// Waits until all coordinators are up and have the same ledger.
    pub fn await_agreement(&self) {
        until("the replicas agree", || {
            let status = self.run("status --json").json();
            let Some(all) = status["coordinators"].as_array().filter(|_| status["leader"].is_u64()) else {
                return false;
            };
            all.iter().all(|it| it["digest"].is_string() && it["digest"] == all[0]["digest"])
        });
    }

    pub fn pid(&self, id: u64) -> i32 {
        pid_in(&self.dir().join(format!("coordinator-{id}/pid")))
    }

    pub fn pids(&self) -> Vec<i32> {
        let read = |id| {
            fs::read_to_string(self.dir().join(format!("coordinator-{id}/pid"))).ok()?.trim().parse().ok()
        };
        (1..=5).filter_map(read).collect()
    }

    pub fn signal(&self, id: u64, signal: Signal) {
        let pid = self.pid(id);
        kill(Pid::from_raw(pid), signal).unwrap();
        if signal == Signal::SIGKILL {
            until("the coordinator has died", || !is_alive(pid));
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // `up` kills its children, also those that a test has paused.
        if let Some(mut up) = self.up.take()
            && up.is_running()
        {
            up.signal(Signal::SIGTERM);
            up.child.wait().unwrap();
        }
        clear_away(self.scratch.path());
    }
}

/// A shim whose directory is deleted kills its job and removes its cgroup.
pub fn clear_away(scratch: &Path) {
    let _busy = fs::remove_dir_all(scratch);
    let is_ours = |item: fs::DirEntry| {
        let is_shim = fs::read(item.path().join("comm")).is_ok_and(|name| name == b"gpulease-shim\n");
        is_shim && fs::read_link(item.path().join("cwd")).is_ok_and(|dir| dir.starts_with(scratch))
    };
    until("the shims have gone", || !fs::read_dir("/proc").unwrap().flatten().any(is_ours));
}

/// Written past the test harness, which would hide it.
pub fn skip(why: &str) {
    let name = std::thread::current().name().unwrap_or_default().to_string();
    std::io::Write::write_all(&mut std::io::stderr(), format!("skipped {name}: {why}\n").as_bytes()).unwrap();
}

pub fn write_program(path: &Path, text: &str) {
    // By another process: a file that this one has open for writing during a fork cannot be run.
    let mut write = Command::new("sh");
    write.args(["-c", r#"printf %s "$1" > "$0" && chmod 755 "$0""#]).arg(path).arg(text).run().exits(0);
}
