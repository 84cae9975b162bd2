//! What a job can and cannot do to its node and to others. Most of it needs root.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use nix::unistd::{Uid, User};
use serde_json::json;

use crate::harness::{Cluster, Run, gpulease, is_alive, skip, until};

/// Set aside for local use, so no driver answers: an open that is allowed fails with ENXIO.
const STAND_IN_MAJOR: u64 = 60;

/// The cgroup versions on which this machine can enforce what has `gap` in its description.
fn enforcing(gap: &str) -> Vec<&'static str> {
    let can = |version: &&str| {
        let found = gpulease(&format!("doctor --json --devices none --cgroups {version}")).run().json();
        !found["gaps"].to_string().contains(gap)
    };
    let versions: Vec<_> = ["v1", "v2"].into_iter().filter(can).collect();
    if versions.is_empty() {
        skip("it needs cgroups that this account can make");
    }
    versions
}

pub fn nobody() -> Option<User> {
    let user = User::from_name("nobody").unwrap().filter(|_| Uid::effective().is_root());
    user.or_else(|| {
        skip("it needs root");
        None
    })
}

/// Eight GPUs whose minors are not in their order.
pub fn report(name: &str) -> String {
    let gpu = |(index, minor)| {
        format!(
            "<gpu id=\"00000000:{index:02}:00.0\"><product_name>Tesla T4</product_name><uuid>GPU-{name}-{index}</uuid>\
             <minor_number>{minor}</minor_number><fb_memory_usage><total>15360 MiB</total></fb_memory_usage></gpu>"
        )
    };
    format!(
        "<nvidia_smi_log>{}</nvidia_smi_log>",
        (0..8).zip([3, 2, 1, 0, 7, 6, 5, 4]).map(gpu).collect::<String>()
    )
}

#[test]
fn a_job_can_open_exactly_its_gpus_whatever_its_variables_say() {
    for version in enforcing("can open GPUs") {
        let cluster = Cluster::bare();
        for minor in 0..8 {
            if mknod(
                &cluster.file(&format!("nvidia{minor}")),
                SFlag::S_IFCHR,
                Mode::S_IRWXU,
                makedev(STAND_IN_MAJOR, minor),
            )
            .is_err()
                || fs::File::open(cluster.file("nvidia0"))
                    .is_err_and(|it| it.kind() == std::io::ErrorKind::PermissionDenied)
            {
                return skip("device files cannot be made in the temporary directory");
            }
        }
        cluster.write("report.xml", &report("t"));
        let mut agent = cluster.agent_command(
            "n",
            &format!("--allow-root --simulate report.xml --dev-dir . --cgroups {version}"),
        );
        agent.env("CUDA_VISIBLE_DEVICES", "5");
        let _agent = cluster.start_agent("n", agent);
        let script =
            "export CUDA_VISIBLE_DEVICES=0,1,2,3 LC_ALL=C; echo $GPULEASE_GPU_UUIDS; cat /dev/null &&
                      for file in nvidia?; do cat $file 2>&1 | grep -q 'not permitted' || echo $file; done";
        cluster.json("acquire --ttl 10m");
        assert_eq!(
            cluster.sh("run --gpus 2", script).run().stdout,
            "GPU-t-1,GPU-t-2\nnvidia1\nnvidia2\n",
            "{version}"
        );
        assert_eq!(cluster.sh("run --gpus 0", script).run().stdout, "\n", "{version}");
        let id = cluster.submit("--gpus 4", "sleep 1000");
        let inside = cluster.sh(&format!("exec {id}"), script).run().stdout;
        assert!(inside.ends_with("\nnvidia0\nnvidia1\nnvidia2\nnvidia7\n"), "{version}: {inside}");
    }
}

#[test]
fn a_job_is_killed_at_its_memory_limit_and_held_to_its_cpus() {
    for version in enforcing("is not enforced") {
        let cluster = Cluster::bare();
        let _agent = cluster.agent("n", &format!("--simulate 1xT4 --cgroups {version}"));
        cluster
            .sh("run --memory 64MiB", "head -c 500000000 /dev/zero | tail -c 400000000 > /dev/null")
            .run()
            .exits(137)
            .says("its limit is 64MiB");
        let quota = "cat $(find /sys/fs/cgroup/ -path \"*/$(basename ${GPULEASE_NOTICE_FILE%/*})/*\" -name cpu.max -o \
                     -path \"*/$(basename ${GPULEASE_NOTICE_FILE%/*})/*\" -name cpu.cfs_quota_us 2> /dev/null)";
        if Uid::effective().is_root() {
            assert!(cluster.sh("run --cpus 0.25", quota).run().stdout.starts_with("25000"));
        }
    }
}

#[test]
fn a_job_that_asks_for_nothing_has_its_part_of_the_memory_and_a_weight_in_place_of_a_quota() {
    for version in enforcing("is not enforced") {
        let cluster = Cluster::bare();
        let _agent =
            cluster.agent("n", &format!("--simulate 4xT4 --cpus 40 --memory 400MiB --cgroups {version}"));
        cluster
            .sh("run", "head -c 500000000 /dev/zero | tail -c 400000000 > /dev/null")
            .run()
            .exits(137)
            .says("its limit is 90MiB; ask for more with --memory");
        let (weight, quota) = match version {
            "v1" => (["cpu.shares", "900"], ["cpu.cfs_quota_us", "-1"]),
            _ => (["cpu.weight", "90"], ["cpu.max", "max 100000"]),
        };
        for [file, value] in [weight, quota].into_iter().filter(|_| Uid::effective().is_root()) {
            let read = format!(
                "cat $(find /sys/fs/cgroup/ -path \"*/$(basename ${{GPULEASE_NOTICE_FILE%/*}})/{file}\" 2> /dev/null)"
            );
            assert_eq!(cluster.sh("run", &read).run().stdout.trim(), value, "{file}");
        }
    }
}

#[test]
fn a_fork_bomb_harms_neither_the_agent_nor_the_books() {
    for version in enforcing("processes are not limited") {
        let cluster = Cluster::bare();
        let _agent = cluster.agent("n", &format!("--simulate 2xT4 --max-processes 40 --cgroups {version}"));
        // It doubles eight times, so that it is harmless even if the limit fails.
        let bomb = "trap '' TERM; b() { [ $1 = 8 ] || { b $(($1 + 1)) & b $(($1 + 1)) & }; exec sleep 1000; }; (b 0) & exec sleep 1000";
        cluster.submit("--grace 500ms --cpus 0.5", bomb);
        until("a fork has failed", || cluster.run("logs 1").stdout.to_lowercase().contains("fork"));
        cluster.sh("run", "true").run().exits(0);
        cluster.run("cancel 1").exits(0);
        cluster.sh("run --gpus 2", "true").run().exits(0);
    }
}

#[test]
fn a_process_that_cannot_be_killed_keeps_its_gpu_charged_and_no_other() {
    // A frozen process does not die of SIGKILL, like one that is stuck in a driver.
    struct Frozen(tempfile::TempDir);
    impl Drop for Frozen {
        fn drop(&mut self) {
            fs::write(self.0.path().join("freezer.state"), "THAWED").unwrap();
            until("the cgroup is empty", || fs::remove_dir(self.0.path()).is_ok());
        }
    }
    let cluster = Cluster::single("2xT4");
    let made = fs::metadata("/sys/fs/cgroup/freezer/tasks")
        .and_then(|_| tempfile::tempdir_in("/sys/fs/cgroup/freezer"));
    let Ok(dir) = made else { return skip("it needs the v1 freezer") };
    cluster.submit("--grace 500ms", "echo $$ > pid; exec sleep 1000");
    let (pid, frozen) = (cluster.pid_in("pid"), Frozen(dir));
    fs::write(frozen.0.path().join("cgroup.procs"), pid.to_string()).unwrap();
    fs::write(frozen.0.path().join("freezer.state"), "FROZEN").unwrap();
    cluster.run("cancel 1").exits(0);
    cluster.await_lease(1, |job| {
        job["reason"].to_string().contains("waiting for its processes on sim-1 to die")
    });
    assert_eq!(cluster.sh("run", "echo $CUDA_VISIBLE_DEVICES").run().stdout, "1\n");
    cluster.run("acquire --gpus 2 --no-wait").exits(3);
    drop(frozen);
    cluster.await_status(1, "ended");
    assert!(!is_alive(pid));
}

#[test]
fn a_flood_of_output_keeps_only_its_beginning_and_its_end() {
    let cluster = Cluster::bare();
    let _agent = cluster.agent("n", "--simulate 1xT4 --log-size 1MiB --kept-logs-size 2MiB");
    let flood =
        || cluster.sh("submit --wait", "echo the start; yes | head -c 8000000; echo the end").run().exits(0);
    flood();
    let log = cluster.run("logs 1").exits(0).says("no longer kept").stdout;
    assert!(log.ends_with("y\nthe end\n") && (400_000..1_200_000).contains(&log.len()), "{}", log.len());
    assert!(log.starts_with("the start\ny\n"));
    assert_eq!(cluster.run("logs --tail 2 1").exits(0).stdout, "y\nthe end\n");
    until("the coordinators have its end", || cluster.file("n/logs/1/sent").exists());
    (0..5).for_each(|_| drop(flood()));
    let kept = cluster.run("logs 1").exits(0).says("no longer has its log").stdout;
    assert!(kept.ends_with("y\nthe end\n") && (30_000..140_000).contains(&kept.len()), "{}", kept.len());
}

#[test]
fn a_full_disk_costs_a_job_its_output_and_not_its_result() {
    let cluster = Cluster::bare();
    // The mount is in a namespace of the agent's own, and goes with it.
    let inner = cluster.agent_command("n", "--allow-root --simulate 1xT4");
    let mut agent = Command::new("unshare");
    agent.args(["--mount", "sh", "-c", "mkdir n && mount -t tmpfs -o size=2m none n && exec \"$@\"", "sh"]);
    agent.arg(inner.get_program()).args(inner.get_args()).current_dir(cluster.file(""));
    if !Command::new("unshare").args(["--mount", "true"]).output().is_ok_and(|it| it.status.success()) {
        return skip("it needs a mount namespace");
    }
    let _agent = agent.stdin(std::process::Stdio::piped()).start();
    cluster.await_node("n", "up");
    let job = cluster.sh("submit --wait --json", "yes | head -c 9000000; exit 3").run().exits(3).json();
    assert!(job["error_message"].to_string().contains("the disk was full"), "{job}");
    cluster.run("logs 1").exits(0).says("y\ny\n");
    // The logs that filled it make way.
    cluster.sh("run", "echo again").run().exits(0).says("again");
}

#[test]
fn a_job_runs_as_its_submitter_who_alone_can_reach_it() {
    let Some(nobody) = nobody() else { return };
    let cluster = Cluster::bare();
    let mut agent = cluster.agent_command("n", "--simulate 2xT4");
    agent.env("AGENTS_SECRET", "hush");
    let _agent = cluster.start_agent("n", agent);
    for user in ["nobody", "ghost", "root"] {
        cluster.json(&format!("token create --user {user} --write-config {user}.toml"));
    }
    cluster.write("job.sh", "id -u; echo $USER $AGENTS_SECRET; ls /proc/$$/fd | wc -l > /dev/stdout; echo >> $GPULEASE_CHECKPOINT_FILE");
    cluster.command("submit --wait --chdir / --config nobody.toml job.sh").env("USER", "root").run().exits(0);
    let log = cluster.run("logs 1 --config nobody.toml").stdout;
    assert!(log.starts_with(&format!("{}\nnobody\n", nobody.uid)), "{log}");
    let peek = format!("cat {} /proc/$PPID/cwd/record /proc/$PPID/environ", cluster.file("n.toml").display());
    assert_eq!(
        cluster
            .sh("run --chdir / --config nobody.toml", &peek)
            .run()
            .stderr
            .matches("Permission denied")
            .count(),
        3
    );
    assert_eq!(cluster.run("run --chdir / --user nobody -- ls /proc/self/fd").stdout, "0\n1\n2\n3\n");

    let mut own_home = cluster.sh("run --chdir / --user nobody --env HOME=/given", "echo $HOME");
    assert_eq!(own_home.env("USER", "root").env("HOME", "/root").run().stdout, "/given\n");

    let id = cluster.submit("--chdir / --config nobody.toml --env PASSWORD=hush", "sleep 1000 # hush");
    for command in ["logs ID", "cancel ID", "exec ID -- true"] {
        cluster
            .run(&format!("--config ghost.toml {}", command.replace("ID", &id.to_string())))
            .exits(1)
            .says("belongs to nobody");
    }
    cluster
        .command("submit --wait --chdir / --config nobody.toml --")
        .arg("train --key=hush")
        .run()
        .says("hush");
    assert!(!cluster.run("ls --all --json --config ghost.toml").exits(0).stdout.contains("hush"));
    cluster.run("run --config ghost.toml -- true").exits(1).says("there is no user ghost");
    cluster.run("run --config ghost.toml --user nobody -- true").exits(1).says("only an admin");
    cluster.run("run -- true").exits(1).says("--allow-root");

    let _permissive = cluster.agent("p", "--simulate 1xT4");
    cluster.run("run --node p --config root.toml -- true").exits(1).says("only an admin's job may");
}

#[test]
fn an_agent_that_is_not_root_runs_only_its_own_accounts_jobs_and_says_what_it_cannot_enforce() {
    let Some(nobody) = nobody() else { return };
    let cluster = Cluster::bare();
    let inner = cluster.agent_command("n", "--simulate 1xT4");
    fs::set_permissions(cluster.file(""), fs::Permissions::from_mode(0o777)).unwrap();
    std::os::unix::fs::chown(cluster.file("n.toml"), Some(nobody.uid.as_raw()), None).unwrap();
    Command::new("cp").arg(inner.get_program()).arg(cluster.file("gpulease")).run().exits(0);
    let mut agent = Command::new(cluster.file("gpulease"));
    agent
        .args(inner.get_args())
        .current_dir(cluster.file(""))
        .uid(nobody.uid.as_raw())
        .gid(nobody.gid.as_raw());
    let _agent = cluster.start_agent("n", agent);

    assert_eq!(cluster.run("run --user nobody -- id -u").exits(0).stdout, format!("{}\n", nobody.uid));
    cluster.run("run -- true").exits(1).says("an agent that is root, or runs as root");
    cluster.run("nodes").says("a job can open GPUs that it has not leased").says("runs only nobody's jobs");
    assert_eq!(
        cluster.json("doctor --devices none")["cluster"]["troubles"]["n"][1],
        json!("--memory is not enforced")
    );
}
