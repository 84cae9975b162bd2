//! OpenSSH's own programs, through the stream.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use super::{Site, noise, open};
use crate::harness::{Cluster, Run, eventually, is_alive, skip, until, write_program};
use crate::isolation::nobody;

pub fn has_openssh() -> bool {
    let has_all =
        ["/usr/sbin/sshd", "/usr/bin/ssh", "/usr/bin/rsync"].iter().all(|path| Path::new(path).exists());
    if !has_all {
        skip("it needs openssh-server, openssh-client and rsync");
    }
    has_all
}

fn sshd_can_make_terminals() -> bool {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    let can = nix::unistd::Uid::effective().is_root()
        || mounts.lines().any(|line| line.contains(" /dev/pts ") && line.contains("gid="));
    if !can {
        skip("its terminal needs root, or /dev/pts mounted with gid=5");
    }
    can
}

impl Site {
    fn ssh(&self, words: &str, script: &str) -> Command {
        let mut command = self.command(&format!("ssh --timeout 60s {words}"));
        command.arg(script);
        command
    }

    /// Runs `line` with none of gpulease's variables, as an editor would. `ssh -F config` knows the jobs.
    fn with_ssh_config(&self, line: &str) -> Command {
        self.cluster.write("config", &self.command("ssh-config --timeout 60s").run().exits(0).stdout);
        let mut shell = Command::new("sh");
        shell.args(["-c", line]).env_clear().env("PATH", "/usr/bin:/bin").current_dir(self.cluster.file(""));
        shell.stdin(Stdio::null());
        shell
    }
}

#[test]
fn ssh_lands_in_the_jobs_account_cgroup_variables_and_directory_without_a_word() {
    if !has_openssh() {
        return;
    }
    let site = Site::new(Cluster::single("2x2xT4"));
    let facts = r#"echo "$(id -un) $PWD $GPULEASE_NODE_RANK $CUDA_VISIBLE_DEVICES $GPULEASE_GPU_UUIDS $PATH $ODD"
        cat /proc/self/cgroup; grep Cpus_allowed_list /proc/self/status"#;
    let script =
        format!("{{ {facts}; }} > facts-$GPULEASE_NODE_RANK; echo $$ > pid-$GPULEASE_NODE_RANK; sleep 1000");
    let mut submit = site.command("submit --nodes 2 --gpus 1 --env");
    submit
        .args(["ODD=it's \"$(touch made)\"\n", "--env", "not-a-name=1", "--", "sh", "-c", &script])
        .run()
        .exits(0);
    site.cluster.pid_in("pid-1");

    let inside = site.ssh("1 --rank 1", &format!("{facts}; exit 7")).run().exits(7);
    assert_eq!((inside.stdout, inside.stderr), (site.cluster.read("facts-1"), String::new()));
    assert!(!site.cluster.file("made").exists());

    if sshd_can_make_terminals() {
        let on_terminal = site
            .with_ssh_config(
                "echo 'tty; echo rank=$GPULEASE_NODE_RANK; exit' | ssh -F config -tt gpulease-1.1",
            )
            .run();
        on_terminal.exits(0).says("/dev/pts/").says("rank=1");
    }

    site.ssh("1 --config other.toml", "true").run().exits(1).says("only its owner and admins");
    site.with_ssh_config("ssh -F config other@gpulease-1 true").run().exits(255).says("job 1 runs as");
    site.with_ssh_config("ssh -F config gpulease-x true").run().exits(255).says("names no job");
    site.ssh("1 --config cluster/client.toml", "id -un").run().exits(0).says(&site.account.name);

    // What is left open does not outlast the job, nor count as its leftover.
    let session = site.ssh("1", "echo $$ > session; exec sleep 1000").start();
    let pid = site.cluster.pid_in("session");
    site.command("cancel 1").run().exits(0);
    assert_ne!(session.wait().code, 0);
    until("the session has ended", || !is_alive(pid));
    assert!(!site.cluster.await_status(1, "ended").to_string().contains("left running"));
    site.ssh("1", "true").run().exits(1).says("is not running");
}

#[test]
fn scp_rsync_and_forwarding_work_as_an_editor_uses_them() {
    if !has_openssh() {
        return;
    }
    let site = Site::new(Cluster::single("1xT4"));
    site.start_echo_server("");
    let data = noise(4 << 20);
    fs::create_dir(site.cluster.file("tree")).unwrap();
    fs::write(site.cluster.file("tree/data"), &data).unwrap();
    let copies = "scp -F config tree/data gpulease-1:by-sftp && scp -O -F config gpulease-1:by-sftp by-scp &&
                  rsync -r -e 'ssh -F config' tree/ gpulease-1:by-rsync/";
    assert_eq!(site.with_ssh_config(copies).run().exits(0).stderr, "");
    for name in ["by-sftp", "by-scp", "by-rsync/data"] {
        assert!(fs::read(site.cluster.file(name)).unwrap() == data, "{name}");
    }

    // VS Code gives a script to a shell without a terminal, and then forwards the port of the server that it started.
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    site.cluster.write("script", "echo $$ > session; exec sleep 1000\n");
    let line =
        format!("exec ssh -F config -T -L {port}:127.0.0.1:{} gpulease-1 < script", site.echo_port("1.0"));
    let editor = site.with_ssh_config(&line).start();
    let session = site.cluster.pid_in("session");
    open(port);

    site.cluster.run(&format!("token revoke {}", site.token_id)).exits(0);
    editor.wait().exits(255).says("the token was revoked");
    until("the session is hung up", || !is_alive(session));
}

/// `exec` notes its flags in a variable, and runs the command.
const RUNTIME: &str = r#"#!/bin/sh
case $1 in
run) exec sleep 1000;;
exec) while flags="$flags $1"; shift; [ "${flags##* gpulease-}" = "$flags" ]; do :; done; ENTERED=$flags exec "$@";;
esac
"#;

#[test]
fn a_session_enters_the_jobs_container() {
    if !has_openssh() {
        return;
    }
    // It outlasts the cluster, whose shim needs the runtime to remove the container.
    let bin = tempfile::tempdir().unwrap();
    fs::set_permissions(bin.path(), fs::Permissions::from_mode(0o755)).unwrap();
    write_program(&bin.path().join("docker"), RUNTIME);
    let site = Site::new(Cluster::bare());
    let mut agent = site.cluster.agent_command("n", "--simulate 1xT4 --container-runtime docker");
    agent.env("PATH", format!("{}:/usr/bin:/bin", bin.path().display()));
    let _agent = site.cluster.start_agent("n", agent);
    site.start("--image any", &["true"]);
    site.ssh("1", "echo $ENTERED").run().exits(0).says("exec --interactive gpulease-");
    if sshd_can_make_terminals() {
        let on_terminal = site.with_ssh_config("ssh -F config -tt gpulease-1 'echo $ENTERED'").run();
        on_terminal.exits(0).says("exec --interactive --tty gpulease-");
    }
}

#[test]
fn an_account_without_a_login_shell_is_told_so() {
    if !has_openssh() || nobody().is_none() {
        return;
    }
    let site = Site::new(Cluster::single("1xT4"));
    let id = site.cluster.submit("--user nobody", "sleep 1000");
    let ran = eventually("it runs", || {
        Some(site.ssh(&format!("{id} --config cluster/client.toml"), "true").run())
            .filter(|ran| ran.code != 1)
    });
    ran.exits(255).says("nobody has no login shell");
}

#[test]
fn the_guide_to_getting_into_a_job_goes_as_written() {
    if !has_openssh() {
        return;
    }
    let Site { cluster, account, .. } = &Site::new(Cluster::single("1xH100"));
    // OpenSSH finds its settings by the user database, and not by the HOME that the guide's reader is given.
    fs::create_dir(cluster.file("bin")).unwrap();
    for program in ["ssh", "scp"] {
        let script = format!(
            r#"#!/bin/sh
            [ -e ~/.ssh/config ] && set -- -F ~/.ssh/config "$@"
            exec /usr/bin/{program} "$@""#
        );
        write_program(&cluster.file("bin").join(program), &script);
    }
    fs::copy(cluster.file("user.toml"), cluster.file(&format!("{}.toml", account.name))).unwrap();
    crate::manual::follow_as(cluster, "into-a-job.md", || account.name.clone());
}
