//! Slurm's commands where real Slurm cannot be the reference: other users, jobs that did not come from `sbatch`,
//! the history, and `slurm install` and `slurm import`. `tests/slurm` compares the rest with Slurm.

use crate::harness::{Cluster, Ran, Run, until};

fn run_as(cluster: &Cluster, user: &str, words: &str) -> Ran {
    cluster.command(words).env("GPULEASE_CONFIG", cluster.file(&format!("{user}.toml"))).run()
}

#[test]
fn the_links_act_as_slurms_commands_and_replace_no_other_program() {
    let cluster = Cluster::bare();
    cluster.run("slurm install bin").exits(0);
    cluster.run("slurm install bin").exits(0);
    let version = std::process::Command::new(cluster.file("bin/squeue")).arg("-V").run().exits(0);
    assert_eq!(version.stdout, "slurm 22.05.8\n");

    cluster.write("sinfo", "the real one");
    cluster.run("slurm install .").exits(1).says("sinfo exists and is no link to gpulease");
    assert_eq!(cluster.read("sinfo"), "the real one");
    assert!(!cluster.file("sacct").exists());
    cluster.run("slurm squeue --json").exits(1).says("--json is not supported by gpulease");
    cluster.run("slurm scancel --name=").exits(1).says("--name is empty");
}

#[test]
fn a_user_sees_why_jobs_wait_and_can_change_only_their_own() {
    let cluster = Cluster::new("--coordinators 1 --simulate 2xH100");
    let user = cluster.ordinary_user();
    cluster.set_policy("[queues.small]\nlimit = 1");
    let slurm = |words: &str| run_as(&cluster, &user, &format!("slurm {words}"));
    cluster.run("token create --user someone-else --write-config other.toml").exits(0);
    for flags in
        ["--name a --queue small", "--name b --queue small", "--name c --after ok:1", "--name d --hold"]
    {
        run_as(&cluster, &user, &format!("submit {flags} -- sleep 600")).exits(0);
    }
    let listed = slurm("squeue -h -S i -o %j:%t:%r:%E").exits(0).stdout;
    assert_eq!(
        listed,
        "a:R:None:(null)\nb:PD:QOSGrpGRES:(null)\nc:PD:Dependency:afterok:1(unfulfilled)\nd:PD:JobHeldUser:(null)\n"
    );

    run_as(&cluster, "other", "slurm scancel 1").exits(210).says("Access/permission denied");
    run_as(&cluster, "other", "slurm scontrol release 4").exits(1).says("Access/permission denied");
    run_as(&cluster, "other", "slurm scancel -p small").exits(0);
    assert_eq!(run_as(&cluster, "other", "slurm squeue -h -j 1 -o %t:%o:%Z").stdout, "R:(null):(null)\n");
    slurm("scontrol update NodeName=nowhere State=drain Reason=x").exits(1);

    // A hold leaves a job that runs alone.
    slurm("scontrol hold 1,2").exits(0);
    assert_eq!(slurm("squeue -h -S i -j 1,2 -o %t:%r").stdout, "R:None\nPD:JobHeldUser\n");
    slurm("scancel --me").exits(0);
    until("the queue is empty", || slurm("squeue -h").stdout.is_empty());
}

#[test]
fn sacct_shows_the_newest_end_of_a_requeued_job_and_tells_a_signal_from_an_exit() {
    let cluster = Cluster::new("--coordinators 1 --simulate 2xH100");
    let sacct =
        |words: &str| cluster.run(&format!("slurm sacct -nP -o State,ExitCode {words}")).exits(0).stdout;
    let id = cluster.submit("", "test -e again || { touch again; exit 137; }; kill -KILL $$");
    until("its end is in the history", || {
        cluster.json("history").as_array().is_some_and(|rows| rows.len() == 1)
    });
    assert_eq!(sacct(""), "FAILED|137:0\n");

    cluster.run(&format!("slurm scontrol requeue {id}")).exits(0);
    until("it has ended again", || sacct(&format!("-j {id}")) == "FAILED|0:9\n");
    assert_eq!(sacct("--duplicates"), "FAILED|137:0\nFAILED|0:9\n");
    assert_eq!(sacct("-S now-2days -E now-1days"), "");
}

#[test]
fn a_drain_by_scontrol_shows_in_sinfo() {
    let cluster = Cluster::new("--coordinators 1 --simulate 2xH100");
    let node = cluster.run("slurm sinfo -h -o %N").exits(0).stdout.trim().to_string();
    cluster.run(&format!("slurm scontrol update NodeName={node} State=DRAIN Reason=fan")).exits(0);
    assert_eq!(cluster.run("slurm sinfo -h -R -o %P|%T|%E|%G").stdout, "default*|drained|fan|gpu:h100:2\n");
    cluster.run(&format!("slurm scontrol update NodeName={node} State=RESUME")).exits(0);
    assert_eq!(cluster.run("slurm sinfo -h -o %t").stdout, "idle\n");
}

#[test]
fn an_imported_policy_applies_and_names_what_it_leaves_out() {
    let cluster = Cluster::new("--coordinators 1 --simulate 2xH100");
    cluster.write("slurm.conf", "KillWait=45\nEpilog=/etc/clean\nInclude /etc/nowhere/parts.conf\n");
    cluster.write(
        "parts.conf",
        "NodeName=g[1-2] Features=big\nNodeSet=large Feature=big\nPartitionName=DEFAULT MaxTime=2-00:00:00\n\
         PartitionName=main Nodes=large,c1 Default=YES \\\n  DefaultTime=90 MaxNodes=2 # a comment\n\
         PartitionName=urgent Nodes=ALL PriorityTier=7 AllowAccounts=vision MaxTime=30\n",
    );
    cluster.write(
        "lab.cfg",
        "Cluster - 'lab':QOS='normal'\nParent - 'root'\nAccount - 'vision':Fairshare=3:GrpTRES=cpu=9,gres/gpu:h100=2\n\
         Account - 'empty'\nParent - 'vision'\nUser - 'ada':DefaultAccount='vision':QOS='+high'\nUser - 'bob'\n",
    );
    cluster.write("qos", "Name|Priority|MaxWall|MaxTRESPU\nnormal|0||gres/gpu=8\nhigh|50|04:00:00|\n");
    let text = cluster.run("slurm import slurm.conf lab.cfg qos").exits(0).stdout;
    for left_out in [
        "slurm.conf:2: Epilog=/etc/clean",
        "parts.conf:4: partition main: MaxNodes=2",
        "GrpTRES=cpu=9",
        "account empty",
    ] {
        assert!(text.contains(left_out), "{text}");
    }
    cluster.write("imported.toml", &text);
    cluster.write(
        "expected.toml",
        r#"default_grace = "45s"
        max_gpus = 8
        max_preemptions = 0
        classes.training = { priority = 0 }
        classes.high = { priority = 100, time_limit = "4h", members = ["ada"] }
        [queues]
        main = { nodes = ["g[1-2],c1"], max_time = "2d", default_time = "90m" }
        default = { nodes = ["g[1-2],c1"], max_time = "2d", default_time = "90m" }
        root = { nodes = ["g[1-2],c1"], max_time = "2d", default_time = "90m" }
        urgent = { max_time = "30m", priority = 100, members = ["ada", "bob"] }
        vision = { parent = "root", weight = 3, limit = { h100 = 2 }, members = ["ada", "bob"] }"#,
    );
    assert_eq!(cluster.json("policy check imported.toml"), cluster.json("policy check expected.toml"));
    cluster.run("policy apply imported.toml").exits(0);

    cluster.write("loop.conf", "Include loop.conf\n");
    cluster.run("slurm import loop.conf").exits(2).says("does one include itself?");
    cluster.write("bad.conf", "\nPartitionName=a Nodes=ALL MaxTime=soon\n");
    cluster.run("slurm import bad.conf").exits(2).says("bad.conf:2: MaxTime=soon cannot be read");
}
