//! Shims that take one short job after another.

use crate::harness::{Cluster, eventually, is_alive, until};

#[test]
fn a_shim_gives_its_next_job_nothing_of_the_last_and_exits_once_it_is_not_needed() {
    let cluster = Cluster::single("1xT4");
    let log = |id: u64| cluster.run(&format!("logs {id}")).exits(0).stdout;
    let memory_mib = |id| cluster.await_status(id, "ended")["used"]["max_memory_mib"].as_u64().unwrap();
    // On a busy machine the first job may take too long, or the second come too late.
    let (shim, first, second) = eventually("two jobs have had the same shim", || {
        let first =
            cluster.submit("", "echo $PPID; exec dd if=/dev/zero of=/dev/null bs=48M count=1 status=none");
        let second = cluster.submit("", "echo $PPID; ls /proc/self/fd; exit 3");
        cluster.run(&format!("wait {second}")).exits(3);
        let shim: i32 = log(first).trim().parse().unwrap();
        log(second).starts_with(&format!("{shim}\n")).then_some((shim, first, second))
    });
    // The last descriptor is that of `ls` itself.
    assert_eq!(log(second), format!("{shim}\n0\n1\n2\n3\n"));
    // A process counts as at least as large as the shim that it was forked from.
    let (large, small) = (memory_mib(first), memory_mib(second));
    assert!(large >= 48 && small < 48, "{large} MiB, and then {small} MiB");
    until("the shim has gone", || !is_alive(shim));
}
