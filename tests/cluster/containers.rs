//! `--image`: the calls that each runtime gets, and a real container where there is an image to run.

use std::process::Command;

use serde_json::json;

use crate::harness::{Cluster, Process, Run, eventually, skip, until, write_program};

/// Notes its arguments, one call a line. An image named `missing` fails, the runtime leaves one named
/// `detached` behind, one named `large` is pulled until the file `pulled` is there, and any other runs on.
const STAND_IN: &str = r#"#!/bin/sh
echo "$* GIVEN=$USER_KEY$APPTAINERENV_USER_KEY$APPTAINER_DOCKER_PASSWORD" >> "$(dirname "$0")/calls"
case "$1 $*" in
run*missing*) echo "Unable to find image 'missing'" >&2; exit 125;;
exec*missing*) echo "FATAL: Unable to find image 'missing'" >&2; exit 255;;
run*detached*) for word; do case $word in --cidfile=*) echo 1 > "${word#*=}";; esac; done;;
run*large*)
    cat "${REGISTRY_AUTH_FILE:-$DOCKER_CONFIG/config.json}" > login; echo "${DOCKER_CONFIG:-}" > login-dir
    until [ -e pulled ]; do sleep 0.05; done
    for word; do case $word in --cidfile=*) printf %064d 1 > "${word#*=}";; esac; done
    exec sleep 1000;;
run* | exec*) exec sleep 1000;;
rm*) [ ! -e "$(dirname "$0")/stuck" ];;
esac
"#;

#[test]
fn each_runtime_is_given_just_the_leased_gpus_and_told_to_remove_the_container() {
    for (runtime, expected) in [
        ("docker", "--gpus=\"device=UUID-1,UUID-2\""),
        ("podman", "--device=nvidia.com/gpu=UUID-1 --device=nvidia.com/gpu=UUID-2"),
        ("apptainer", "--nv docker://lab/train:1"),
    ] {
        let cluster = Cluster::bare();
        let prefix = format!("GPU-{}", cluster.file("").file_name().unwrap().display());
        write_program(&cluster.file(runtime), STAND_IN);
        write_program(
            &cluster.file("nvidia-smi"),
            &format!("#!/bin/sh\necho '{}'\n", crate::isolation::report(&prefix[4..])),
        );
        let mut agent =
            cluster.agent_command("n", &format!("--allow-root --devices smi --container-runtime {runtime}"));
        agent.env("PATH", cluster.file("")).env("APPTAINER_DOCKER_PASSWORD", "the agent's");
        let _agent = cluster.start_agent("n", agent);
        cluster.json("acquire --ttl 10m");

        cluster
            .command(
                "submit --gpus 2 --grace 500ms --image lab/train:1 --env USER_KEY=hush -- python train.py",
            )
            .env("MINE", "x")
            .run()
            .exits(0);
        until("it is called", || cluster.read("calls").ends_with('\n'));
        let call = cluster.read("calls");
        assert!(
            call.contains(&expected.replace("UUID", &prefix))
                && call.ends_with("lab/train:1 python train.py GIVEN=hush\n"),
            "{call}"
        );
        assert!(call.matches("hush").count() == 1 && !call.contains("MINE"), "{call}");

        cluster.write("stuck", "");
        cluster.run("cancel 2").exits(0);
        if runtime != "apptainer" {
            until("its removal has failed twice", || {
                cluster.read("calls").matches("--force gpulease-").count() > 1
            });
            assert_eq!(cluster.json("show 2")["status"], "stopping");
        }
        std::fs::remove_file(cluster.file("stuck")).unwrap();
        cluster.await_status(2, "ended");

        if runtime != "apptainer" {
            cluster.write("calls", "");
            cluster.run("run --image detached -- true").exits(0);
            assert!(cluster.read("calls").contains("--force gpulease-"));
        }

        let job = cluster.run("submit --wait --json --retries 3 --image missing -- true").json();
        assert!(
            job["error_message"].to_string().contains("Unable to find image") && job["attempt"] == 1,
            "{job}"
        );
    }
}

/// An agent with eight GPUs, whose `runtime` and `nvidia-ctk` are stand-ins, and whose device files are in `dev/`.
fn agent_with(cluster: &Cluster, runtime: &str, flags: &str) -> Process {
    let name = cluster.file("").file_name().unwrap().display().to_string();
    write_program(
        &cluster.file("nvidia-smi"),
        &format!("#!/bin/sh\necho '{}'\n", crate::isolation::report(&name)),
    );
    [runtime, "nvidia-ctk"].into_iter().for_each(|program| write_program(&cluster.file(program), STAND_IN));
    std::fs::create_dir_all(cluster.file("dev/infiniband")).unwrap();
    for file in [
        "nvidia2",
        "nvidia3",
        "nvidiactl",
        "nvidia-uvm",
        "infiniband/uverbs0",
        "infiniband/rdma_cm",
        "infiniband/umad0",
    ] {
        cluster.write(&format!("dev/{file}"), "");
    }
    let mut agent = cluster.agent_command(
        "n",
        &format!("--allow-root --devices smi --dev-dir dev --container-runtime {runtime} {flags}"),
    );
    agent.env("PATH", cluster.file(""));
    cluster.start_agent("n", agent)
}

/// The call that has started a container.
fn call_to_start(cluster: &Cluster) -> String {
    eventually("the runtime is called", || {
        let calls = cluster.read("calls");
        calls.lines().find(|call| call.starts_with("run ") || call.starts_with("exec ")).map(String::from)
    })
}

/// Its shim would try for ever once the stand-in has been deleted.
fn remove_container(cluster: &Cluster, job: u64) {
    cluster.run(&format!("cancel --now {job}")).exits(0);
}

fn values<'a>(call: &'a str, flag: &str) -> Vec<&'a str> {
    call.split(' ').filter_map(|word| word.strip_prefix(flag)).collect()
}

#[test]
fn docker_is_told_of_each_device_and_gets_the_jobs_limits() {
    let cluster = Cluster::bare();
    let _agent = agent_with(&cluster, "docker", "");
    cluster.submit("--image lab/train --cpus 1 --memory 100MiB", "true");
    let call = call_to_start(&cluster);
    let devices = ["nvidia3", "nvidiactl", "nvidia-uvm", "infiniband/rdma_cm", "infiniband/uverbs0"];
    assert_eq!(values(&call, "--device=dev/"), devices, "{call}");
    for flag in [
        "--memory=100m",
        "--shm-size=100m",
        "--ulimit=memlock=",
        "--ulimit=stack=",
        "--security-opt=label=disable",
        "--env=TMPDIR=",
    ] {
        assert!(call.contains(flag), "{flag}: {call}");
    }
    assert!(!cluster.read("calls").contains("cdi generate"));
    remove_container(&cluster, 1);
}

#[test]
fn a_users_podman_stays_in_the_jobs_cgroup_with_a_name_a_home_and_a_fresh_description_of_the_gpus() {
    let Some(nobody) = crate::isolation::nobody() else { return };
    let cluster = Cluster::bare();
    let _agent = agent_with(&cluster, "podman", "");
    cluster.write("calls", "");
    for (name, mode) in [("", 0o755), ("calls", 0o666)] {
        std::fs::set_permissions(cluster.file(name), std::os::unix::fs::PermissionsExt::from_mode(mode))
            .unwrap();
    }
    cluster.submit("--image lab/train --user nobody --chdir / --cpus 1", "true");
    let call = call_to_start(&cluster);
    assert!(cluster.read("calls").starts_with("cdi generate"));
    for flag in ["run --cgroup-manager=cgroupfs", "--group-add=keep-groups", "--env=USER=nobody"] {
        assert!(call.contains(flag), "{flag}: {call}");
    }
    // Red Hat's systemd gives users no CPU controller.
    assert!(!call.contains("--cpu-") && !call.contains("--memory"), "{call}");
    let (home, volumes) = (values(&call, "--env=HOME=")[0], values(&call, "--volume="));
    let passwd = volumes.iter().find_map(|volume| volume.strip_suffix(":/etc/passwd:ro")).unwrap();
    let entry = format!("nobody:x:{}:{}::{home}:", nobody.uid, nobody.gid);
    assert!(
        std::fs::read_to_string(passwd).unwrap().contains(&entry)
            && volumes.contains(&&*format!("{home}:{home}"))
    );
    remove_container(&cluster, 1);
}

#[test]
fn a_container_starts_in_the_copy_of_its_snapshot() {
    let cluster = Cluster::bare();
    let _agent = agent_with(&cluster, "docker", "");
    cluster.write(".gitignore", "*\n!train.py\n");
    cluster.write("train.py", "pass");
    cluster.submit("--image lab/train --snapshot --chdir .", "true");
    let (call, job) = (call_to_start(&cluster), cluster.json("show 1"));
    let copy = job["job"]["directory"].as_str().unwrap();
    assert_eq!(values(&call, "--workdir="), [copy]);
    assert!(values(&call, "--volume=").contains(&&*format!("{copy}:{copy}")), "{call}");
    assert_eq!(std::fs::read_to_string(format!("{copy}/train.py")).unwrap(), "pass");
    remove_container(&cluster, 1);
}

#[test]
fn mounts_are_the_agents_and_the_jobs_own_and_a_bad_one_is_named() {
    for (runtime, flag) in [("docker", "--volume="), ("apptainer", "--bind=")] {
        let cluster = Cluster::bare();
        let _agent = agent_with(&cluster, runtime, "--mount /usr:/software:ro --mount /usr:/data");
        cluster.submit("--image lab/train --mount dev:/data:ro --mount /var", "true");
        let call = call_to_start(&cluster);
        let mut mounts = values(&call, flag);
        mounts.retain(|mount| {
            [":/data", ":/software", ":/var"]
                .iter()
                .any(|target| mount.trim_end_matches(":ro").ends_with(target))
        });
        assert_eq!(
            mounts,
            [&format!("{}:/data:ro", cluster.file("dev").display()), "/usr:/software:ro", "/var:/var"]
        );

        cluster
            .run("run --image lab/train --mount /absent:/data -- true")
            .exits(1)
            .says("source /absent cannot be used");
        cluster.run("submit --mount /usr:/data -- true").exits(2).says("needs --image");
        cluster.run("submit --image x --mount /usr:data -- true").exits(2).says("is not an absolute path");
        cluster.run("submit --image x --mount /a:/b:/c -- true").exits(2).says("SOURCE:TARGET:ro");
        remove_container(&cluster, 1);
    }
}

#[test]
fn a_pull_is_shown_and_has_just_its_registrys_login_for_as_long_as_it_lasts() {
    let cluster = Cluster::bare();
    let _agent = agent_with(&cluster, "docker", "");
    let logins = json!({"auths": {"https://index.docker.io/v1/": {"auth": "hub"}, "lab.example:5000": {"auth": "lab"},
        "lab.example:5000/team": {"auth": "team"}, "lab.example": {"auth": "another port"}}});
    cluster.write("auth.json", &logins.to_string());
    let pull = |image: &str, key: &str, auth: &str| {
        cluster.write("login-dir", "");
        let mut submit = cluster.command(&format!("submit --grace 10m --image {image} -- true"));
        let id = submit.env("REGISTRY_AUTH_FILE", "auth.json").run().exits(0).stdout.trim().parse().unwrap();
        let job = cluster.await_lease(id, |job| job["job"]["pulling_image"] == true);
        assert_eq!((&job["status"], &job["reason"]), (&json!("running"), &json!("pulling its image")));
        until("the runtime has read the login", || cluster.read("login-dir").ends_with('\n'));
        assert_eq!(cluster.read("login"), json!({"auths": {key: {"auth": auth}}}).to_string());
        id
    };
    // There is nothing to save yet, so the grace is not waited for.
    for (image, key, auth) in [
        ("large", "https://index.docker.io/v1/", "hub"),
        ("lab.example:5000/team/large:1", "lab.example:5000", "team"),
    ] {
        let id = pull(image, key, auth);
        cluster.run(&format!("cancel {id}")).exits(0);
        let job = cluster.await_status(id, "ended");
        assert!(job["job"]["past"][0]["reason"].to_string().contains("while its image was pulled"), "{job}");
    }
    let id = pull("lab.example:5000/teammate/large", "lab.example:5000", "lab");
    cluster.write("pulled", "");
    cluster.await_lease(id, |job| job["job"]["pulling_image"] == false && job["reason"].is_null());
    until("the login is gone", || {
        std::fs::read_dir(cluster.read("login-dir").trim()).unwrap().next().is_none()
    });
    remove_container(&cluster, id);
}

#[test]
fn a_real_container_gets_its_signal_behind_a_shell_and_is_gone_with_the_lease() {
    let given = std::env::var("GPULEASE_TEST_IMAGE").unwrap_or_default();
    let Some((runtime, image)) = given.split_once(':') else {
        return skip("set GPULEASE_TEST_IMAGE to RUNTIME:IMAGE, such as podman:busybox");
    };
    let cluster = Cluster::bare();
    let _agent = cluster.agent("n", &format!("--simulate 1xT4 --container-runtime {runtime}"));
    let ran = cluster
        .sh(
            &format!("run --image {image} --env GIVEN=x"),
            "echo $GIVEN $GPULEASE_ID > made; cat made; exit 3",
        )
        .run()
        .exits(3);
    assert_eq!((ran.stdout.as_str(), cluster.read("made").as_str()), ("x 1\n", "x 1\n"));

    cluster.write("train.sh", "trap 'sleep 1; cat $GPULEASE_NOTICE_FILE > saved; exit' TERM; touch ready; while :; do sleep 1; done");
    cluster.submit(&format!("--image {image} --grace 60s"), "sh train.sh; true");
    until("it runs", || cluster.file("ready").exists());
    cluster.sh("exec 2", "echo $GPULEASE_ID").run().exits(0).says("2");
    cluster.run("cancel 2").exits(0);
    cluster.await_status(2, "ended");
    assert!(cluster.read("saved").trim().parse::<u64>().is_ok());

    cluster.submit(
        &format!("--image {image} --grace 1s"),
        "trap '' TERM; touch deaf; while :; do echo >> beats; sleep 0.1; done",
    );
    until("it runs", || cluster.file("deaf").exists());
    cluster.run("cancel 3").exits(0);
    cluster.sh("run", "rm -f beats; sleep 1; test ! -e beats").run().exits(0);
    if runtime != "apptainer" {
        assert!(!Command::new(runtime).args(["ps", "--all"]).run().exits(0).stdout.contains("gpulease-"));
    }
}
