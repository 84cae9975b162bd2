import itertools
import os
import signal
from unittest import mock

import pytest
from support import numbers_from, until

import gpulease
from gpulease import _config, _transport


def test_a_holder_that_is_cut_off_is_killed_within_its_ttl_and_calls_say_what_they_know(cluster, python):
    holder = python("""
        with gpulease.lease(ttl="1s") as lease:
            print(lease.id)
            time.sleep(600)
    """)
    (lease,) = numbers_from(holder)
    client = gpulease.Client(timeout="200ms")
    gpulease.ls()
    with cluster.frozen():
        with pytest.raises(gpulease.Unreachable, match="within 0.2s") as change:
            client.cancel(lease)
        with pytest.raises(gpulease.Unreachable) as read:
            client.get(lease)
        assert holder.wait(timeout=1.5) == -signal.SIGKILL
    assert change.value.may_have_taken_effect and not read.value.may_have_taken_effect
    assert "could not be renewed in time" in holder.stderr.read()


@pytest.mark.parametrize("is_connected", [True, False])
def test_a_call_leaves_a_stalled_leader_for_its_successor_and_does_not_time_out_first(cluster, is_connected):
    transport, failures = _transport.Transport(_config.find(None)), []
    # The first answer names the leader, and the second leaves a connection to it.
    for _ in range(2):
        transport.call("WhoAmI", {}, timeout=30)
    stalled, pass_over = transport._endpoints.current, transport._endpoints.pass_over
    transport._endpoints.pass_over = lambda failed: failures.append(failed) or pass_over(failed)
    if not is_connected:
        _transport._close_all(*transport._idle.values())
    with cluster.stalled_leader(), mock.patch.object(_transport, "_PATIENCE", 5):
        assert transport.call("WhoAmI", {}, timeout=30)["user"] == "admin"
    assert stalled not in [*failures, transport._endpoints.current]


def test_a_lease_a_watch_a_log_and_an_executor_go_on_when_the_leader_is_killed(cluster, tmp_path):
    events, gate = gpulease.watch(), tmp_path / "gate"
    line = f"echo before; until [ -e {gate} ]; do sleep 0.05; done; echo after"
    with gpulease.lease(ttl="6s", on_lost="continue") as lease, gpulease.Executor(tmp_path) as executor:
        try:
            job, future = gpulease.submit(["sh", "-c", line]), executor.submit(os.system, line)
            output = gpulease.follow(job)
            seen, printed, deadline = [next(events)], next(output), lease.deadline
            cluster.kill_leader()
            later = gpulease.submit(["true"], after=job)
        finally:
            gate.touch()
        assert (printed + "".join(output), future.result()) == ("before\nafter\n", 0)
        gpulease.wait(later, check=True)
        until(lambda: lease.deadline > deadline + 0.5)
    all_of_them = list(gpulease.watch(after=seen[0].index - 1, follow=False))
    seen += itertools.islice(events, len(all_of_them) - 1)
    events.close()
    assert seen == all_of_them and (seen[-1].kind, seen[-1].lease) == ("released", lease.id)
    assert [event.index - seen[0].index for event in seen] == list(range(len(seen)))
