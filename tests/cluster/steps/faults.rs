//! Steps while leaders, agents and callers die.

use gpulease::api::step_errand::Action;
use gpulease::api::{StepRequest, StepStart};
use nix::sys::signal::Signal;

use super::Lab;
use crate::harness::{Cluster, Run, is_alive, until};

#[test]
fn a_step_loses_and_repeats_no_output_when_the_leader_and_its_agents_die() {
    let lab = Lab::new(Cluster::new("--coordinators 3 --no-agent"));
    let start_agents = || ["a", "b"].map(|name| lab.cluster.agent(name, "--simulate 1xH100"));
    let agents = start_agents();
    let task = "n=0; until [ -e stop ]; do seq $((n + 1)) $((n + 100)); n=$((n + 100)); sleep 0.01; done; echo $n > last-$GPULEASE_TASK_RANK";
    lab.cluster.write("task.sh", task);
    let id = lab
        .submit("--nodes 2 --first-node-only --ttl 5m", "$G step --tasks 4 --label -- sh ../task.sh > out");
    let await_more = || {
        let before = lab.read("out").len();
        until("more output has come", || lab.read("out").len() > before + 10_000);
    };
    await_more();
    lab.cluster.signal(lab.cluster.leader(), Signal::SIGKILL);
    await_more();
    drop(agents);
    let _agents = start_agents();
    await_more();
    lab.cluster.write("work/stop", "");
    let job = lab.cluster.await_status(id, "ended");
    assert_eq!((job["outcome"].as_str(), job["attempt"].as_u64()), (Some("succeeded"), Some(1)));
    let out = lab.read("out");
    for rank in 0..4 {
        let numbers =
            out.lines().filter_map(|line| line.strip_prefix(&format!("{rank}: "))?.parse::<u32>().ok());
        let last: u32 = lab.read(&format!("last-{rank}")).trim().parse().unwrap();
        assert!(numbers.eq(1..=last), "task {rank}");
    }
}

#[tokio::test]
async fn a_step_whose_caller_has_died_is_ended() {
    let lab = Lab::new(Cluster::single("2x1xH100"));
    let id = lab.submit("--nodes 2 --first-node-only --ttl 1h", "exec sleep 600");
    lab.cluster.await_status(id, "running");
    let caller =
        lab.sh(&format!("step --job {id}"), "echo $$ > pid-$GPULEASE_TASK_RANK; exec sleep 600").start();
    let tasks = ["work/pid-0", "work/pid-1"].map(|name| lab.cluster.pid_in(name));
    caller.signal(Signal::SIGKILL);
    until("the tasks have gone", || !tasks.into_iter().any(is_alive));
    lab.sh(&format!("step --job {id}"), "true").run().exits(0);

    // A caller of the API has no guard, and only falls silent.
    let client = lab.cluster.client();
    let handle = client.step_handle(&client.lease(id).await.unwrap());
    let (mut request, mut start) = (StepRequest::default(), StepStart::default());
    (request.timeout_ms, start.timeout_ms) = (2_000, 2_000);
    let step = handle.send(0, Action::Create(request)).await.unwrap().unwrap().steps.remove(0);
    (start.number, start.node) = (step.number, Some(step.nodes[1].clone()));
    start.command = ["sh", "-c", "echo $$ > silent; exec sleep 600"].map(Into::into).into();
    assert_eq!(handle.send(1, Action::Start(start.into())).await.unwrap().unwrap().problem, None);
    let task = lab.cluster.pid_in("work/silent");
    until("the task has gone", || !is_alive(task));
    lab.sh(&format!("step --job {id}"), "true").run().exits(0);
}

#[test]
fn a_jobs_credentials_outlast_its_agents_token() {
    let lab = Lab::new(Cluster::bare());
    let agent = lab.cluster.agent("a", "--simulate 1xH100");
    let script =
        "while :; do $G ls --config $GPULEASE_JOB_CONFIG > /dev/null; echo $? >> codes; sleep 0.1; done";
    lab.submit("", script);
    until("the job has called", || lab.read("codes").ends_with("0\n"));
    drop(agent);
    let tokens = lab.cluster.json("token list");
    let old = tokens.as_array().unwrap().iter().find(|token| token["role"] == "agent").unwrap();
    lab.cluster.run(&format!("token revoke {}", old["id"].as_str().unwrap())).exits(0);
    until("the job is refused", || lab.read("codes").ends_with("1\n"));
    std::fs::remove_file(lab.cluster.file("a.toml")).unwrap();
    let _agent = lab.cluster.agent("a", "--simulate 1xH100");
    until("the job is let in again", || lab.read("codes").ends_with("0\n"));
}
