//! Shares under MPS, against a stand-in for its control program.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::agents::SLEEPER;
use crate::harness::{Cluster, Process, Run, is_alive, pid_in, until, write_program};
use crate::isolation::nobody;
use crate::nvml::Driver;

const POLICY: &str = "[[gpus]]\nmode = \"mps\"";
const LIMITS: &str = "echo $CUDA_MPS_PINNED_DEVICE_MEM_LIMIT $CUDA_MPS_ACTIVE_THREAD_PERCENTAGE";

/// A node with one GPU under MPS, which takes root.
struct Node {
    driver: Driver,
    cluster: Cluster,
}

impl Node {
    fn new() -> Option<Node> {
        nobody()?;
        let cluster = Cluster::bare();
        fs::set_permissions(cluster.file(""), fs::Permissions::from_mode(0o755)).unwrap();
        cluster.set_policy(POLICY);
        let driver = Driver::of(&cluster);
        driver.set("gpus", "0").mps_program();
        Some(Node { driver, cluster })
    }

    fn agent(&self) -> Process {
        self.agent_with("")
    }

    fn agent_with(&self, flags: &str) -> Process {
        let usual = "--allow-root --cpus 8 --mps-control ./nvidia-cuda-mps-control --mps-dir mps";
        let mut agent =
            self.cluster.agent_command("n", &format!("{usual} --container-runtime docker {flags}"));
        let path = format!("{}:{}", self.cluster.file("").display(), std::env::var("PATH").unwrap());
        self.driver.attach(&mut agent).env("PATH", path);
        self.cluster.start_agent("n", agent)
    }

    fn pipes(&self) -> PathBuf {
        fs::read_dir(self.cluster.file("mps")).unwrap().next().unwrap().unwrap().path().join("pipe")
    }

    /// The first word of each line of the stand-in's log, but for the clients that it terminated.
    fn history(&self) -> Vec<String> {
        let log = self.driver.get("mps.log");
        log.lines()
            .filter_map(|line| line.split(' ').next())
            .filter(|it| *it != "terminate")
            .map(Into::into)
            .collect()
    }

    fn is_exclusive(&self) -> bool {
        self.cluster.file("gpu0.exclusive").exists()
    }
}

#[test]
fn a_second_users_share_goes_to_another_gpu() {
    let Some(_) = nobody() else { return };
    let cluster = Cluster::single("2xA100");
    cluster.set_policy(POLICY);
    cluster.json("token create --user nobody --write-config nobody.toml");
    let gpus = ["", "--config nobody.toml", ""].map(|flags| {
        let id = cluster.submit(&format!("--gpus 0.25 --chdir / {flags}"), "exec sleep 1000");
        cluster.await_attempt(id, 1)["devices"][0]["index"].clone()
    });
    assert!(gpus[0] != gpus[1] && gpus[0] == gpus[2], "{gpus:?}");
    assert!(cluster.sh("run --gpus 0.1", LIMITS).run().stdout.ends_with("M 10\n"));
}

#[test]
fn clients_share_a_daemon_that_outlives_its_agent_and_goes_with_the_last() {
    let Some(node) = Node::new() else { return };
    let (cluster, agent) = (&node.cluster, node.agent());
    cluster.submit(
        "--gpus 0.5 --grace 500ms",
        &format!("trap '' TERM; test -e gpu0.exclusive && {{ {SLEEPER}; }}"),
    );
    let deaf = cluster.pid_in("pid-1-1");
    let own = "run --gpu-memory 8000MiB --env CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=80G --env CUDA_MPS_PIPE_DIRECTORY=/x";
    let told = cluster.sh(own, &format!("{LIMITS} $CUDA_MPS_PIPE_DIRECTORY")).run().stdout;
    assert_eq!(told, format!("0=8000M 10 {}\n", node.pipes().display()));

    let server = pid_in(&node.pipes().join("server"));
    node.driver.set("gpu0.processes", &format!("{server} 30 0 C\n{deaf} 2000 0 M"));
    drop(agent);
    let _agent = node.agent();
    cluster.await_lease(1, |job| job["memory_usage"] == 5);
    assert_eq!(cluster.json("gpus")[0]["outside_mib"], 0);

    let whole = cluster.submit("", "test ! -e gpu0.exclusive && test -z \"$CUDA_MPS_PIPE_DIRECTORY\"");
    cluster.run("cancel 1").exits(0);
    cluster.run(&format!("wait {whole}")).exits(0);
    assert!(node.driver.get("mps.log").ends_with(&format!("terminate {deaf}\nquit\n")) && !is_alive(server));
    assert_eq!(node.history(), ["start", "quit"]);

    cluster.run("run --gpus 0.5 --user nobody --chdir / -- true").exits(0);
    let uid = nobody().unwrap().uid;
    assert!(node.driver.get("mps.log").ends_with(&format!("start {} {uid}\nquit\n", node.driver.uuid(0))));
}

#[test]
fn when_a_daemon_dies_its_jobs_start_again_under_a_new_one() {
    let Some(node) = Node::new() else { return };
    let (cluster, _agent) = (&node.cluster, node.agent());
    cluster.submit("--gpus 0.5", SLEEPER);
    let old = [cluster.pid_in("pid-1-1"), pid_in(&node.pipes().join("server"))];
    kill(Pid::from_raw(pid_in(&node.pipes().join("nvidia-cuda-mps-control.pid"))), Signal::SIGKILL).unwrap();
    cluster.pid_in("pid-1-2");
    let job = &cluster.json("show 1")["job"];
    assert!(
        job["past"][0]["reason"].to_string().contains("its MPS daemon died") && job["retries_used"] == 0,
        "{job}"
    );
    assert!(!old.into_iter().any(is_alive) && node.is_exclusive());
    assert_eq!(node.history(), ["start", "start"]);
    cluster.run("cancel 1").exits(0);
    cluster.await_status(1, "ended");
    assert!(!node.is_exclusive() && !cluster.file("mps").exists());
}

#[test]
fn a_fenced_client_is_taken_off_its_server_and_killed_without_its_agent() {
    let Some(node) = Node::new() else { return };
    let (cluster, agent) = (&node.cluster, node.agent());
    cluster.submit("--gpus 0.5 --on-lost fence --ttl 3s", SLEEPER);
    let pid = cluster.pid_in("pid-1-1");
    drop(agent);
    until("it is killed", || !is_alive(pid));
    assert!(node.driver.get("mps.log").ends_with(&format!("terminate {pid}\n")));
    cluster.run("cancel 1").exits(0);
    let _agent = node.agent();
    until("the daemon has gone", || !node.is_exclusive());
}

#[test]
fn no_job_starts_without_its_daemon_and_a_crash_leaves_none_behind() {
    let Some(node) = Node::new() else { return };
    let (cluster, agent) = (&node.cluster, node.agent());
    node.driver.set("mps-broken", "");
    cluster.submit("--gpus 0.5", "touch ran");
    assert!(cluster.await_node("n", "blocked")["problem"].to_string().contains("MPS cannot be set up"));
    assert!(!node.is_exclusive());
    cluster.run("cancel 1").exits(0);
    drop(agent);

    node.driver.unset("mps-broken").set("mps-hang", "");
    let agent = node.agent();
    cluster.submit("--gpus 0.5", "touch ran");
    until("the daemon has started", || node.history() == ["start"]);
    let daemon = pid_in(&node.pipes().join("nvidia-cuda-mps-control.pid"));
    drop(agent);
    cluster.run("cancel 2").exits(0);
    node.driver.unset("mps-hang");
    let _agent = node.agent();
    cluster.sh("run", "test ! -e gpu0.exclusive && test ! -e ran").run().exits(0);
    // The dead agent's last command may keep the daemon from hearing `quit`. Then the daemon is killed.
    assert!(!is_alive(daemon) && !node.history()[1..].contains(&"start".into()));
}

#[test]
fn a_container_gets_the_pipes_and_the_hosts_shared_memory() {
    let Some(node) = Node::new() else { return };
    let docker = "#!/bin/sh\n[ $1 = run ] && echo \"$* $CUDA_MPS_PIPE_DIRECTORY\"; true\n";
    write_program(&node.cluster.file("docker"), docker);
    let _agent = node.agent();
    let call = node.cluster.run("run --gpus 0.5 --image lab -- true").exits(0).stdout;
    let pipes = call.split_whitespace().last().unwrap();
    assert!(pipes.ends_with("/pipe") && call.contains(&format!("--volume={pipes}:{pipes} ")), "{call}");
    assert!(call.contains("--ipc=host") && !call.contains("--shm-size"), "{call}");
}

#[test]
fn a_client_is_given_a_number_for_its_gpu_unless_that_could_name_another() {
    let Some(node) = Node::new() else { return };
    let visible = || node.cluster.sh("run --gpus 0.5", "echo $CUDA_VISIBLE_DEVICES").run().exits(0).stdout;
    let agent = node.agent_with("--cgroups off");
    assert_eq!(visible().trim(), node.driver.uuid(0));
    drop(agent);
    let _agent = node.agent();
    if !node.cluster.json("nodes")[0]["gaps"].to_string().contains("can open GPUs") {
        assert_eq!(visible(), "0\n");
    }
}

#[test]
fn a_daemon_that_a_killed_client_has_left_hanging_or_at_fault_is_replaced() {
    for (fact, text) in [("mps-needs-running-clients", ""), ("mps-status", "FAULT")] {
        let Some(node) = Node::new() else { return };
        let (cluster, _agent) = (&node.cluster, node.agent());
        cluster.submit("--gpus 0.25", SLEEPER);
        cluster.submit(
            "--gpus 0.25 --grace 500ms",
            "trap '' TERM; echo $$ > stopped; while :; do kill -STOP $$; done",
        );
        let neighbour = cluster.pid_in("pid-1-1");
        let stat = format!("/proc/{}/stat", cluster.pid_in("stopped"));
        until("it has stopped", || fs::read_to_string(&stat).unwrap().contains(") T "));
        node.driver.set(fact, text);
        cluster.run("cancel 2").exits(0);
        cluster.pid_in("pid-1-2");
        assert!(!is_alive(neighbour) && cluster.json("show 1")["job"]["retries_used"] == 0, "{fact}");
        cluster.run("cancel 1").exits(0);
        until("the daemon has gone", || !node.is_exclusive());
    }
}
