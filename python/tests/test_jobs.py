import json
import os
import resource
import subprocess
import sys
from datetime import timedelta

import pytest
from support import WHOLE_NODE, preempt, until

import gpulease
from gpulease._job import submit_call

pytestmark = pytest.mark.usefixtures("cluster")


def test_a_job_has_the_submitters_directory_and_variables_but_not_its_launchers(tmp_path, monkeypatch):
    monkeypatch.setenv("INHERITED", "yes")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    line = 'echo "$PWD $INHERITED $ADDED [$SLURM_JOB_ID] $CUDA_VISIBLE_DEVICES"'
    job = gpulease.wait(gpulease.submit(["sh", "-c", line], gpus=2, env={"ADDED": "ü"}), check=True)
    assert gpulease.logs(job) == f"{tmp_path} yes ü [] 0,1\n"
    assert (job.outcome, job.exit_code, len(job.devices), job.is_job) == ("succeeded", 0, 2, True)
    assert job in gpulease.ls(all=True) and not gpulease.ls() and not gpulease.ls(all=True, user="nobody")


def test_options_mean_what_the_command_lines_flags_mean(cluster):
    options = {
        "gpu_memory": "1.5 gb", "cpus": "0.1", "memory": "1000001K", "model": "T4,H100", "min_gpu_memory": "8G",
        "min_capability": "7.0", "max_capability": "9.0", "priority": "3", "class_": "training", "queue": "default",
        "grace": "1m30s", "time": "1-12:30", "ttl": "45", "name": "ü", "node": "sim-1", "retries": "2",
        "on_lost": "fence", "array": "0-8:4,1%2", "stall": "auto", "stall_start": "1h",
    }  # fmt: skip
    blocker = gpulease.submit(["sleep", "600"])
    options["after"] = f"notok:{blocker.id}"
    flags = [f"--{option.strip('_').replace('_', '-')}={value}" for option, value in options.items()]
    theirs = gpulease.get(json.loads(cluster.cli("submit", "--json", *flags, "--", "true"))["id"])
    ours = gpulease.get(gpulease.submit(["true"], **options))
    assert (ours.raw["request"], ours.reason) == (theirs.raw["request"], theirs.reason)
    assert ours.raw["job"] == theirs.raw["job"] | {"array": ours.id}
    assert [job.array_index for job in gpulease.ls(array=ours)] == [0, 1, 4, 8]
    gpulease.cancel(ours, with_array=False)
    assert len(gpulease.ls(array=ours)) == 3
    gpulease.cancel(ours)
    assert not gpulease.ls(array=ours)


def test_waiting_for_an_array_gives_the_job_that_failed():
    first = gpulease.submit(["sh", "-c", "exit $((GPULEASE_ARRAY_INDEX == 1 ? 7 : 0))"], array="0-2%1")
    with pytest.raises(gpulease.JobFailed, match=f"job {first.id + 1} failed") as caught:
        gpulease.wait(first, check=True)
    assert (caught.value.job.exit_code, gpulease.ls()) == (7, [])


def test_a_hung_job_has_failed_however_it_exits_and_has_kept_no_work():
    command = ["sh", "-c", "trap 'exit 0' TERM; sleep 600 & wait"]
    with pytest.raises(gpulease.JobFailed, match="hung") as caught:
        gpulease.wait(gpulease.submit(command, stall=1, stall_start="1s", retries=0), check=True)
    job = caught.value.job
    assert (job.exit_code, job.recovery.hangs, job.recovery.last_hang.attempt) == (0, 1, 1)
    assert job.goodput == 0 and job.lost.detection >= timedelta(seconds=0.9)


def test_a_wait_times_out_and_the_job_goes_on_until_it_is_cancelled():
    job = gpulease.submit(["sleep", "600"])
    with pytest.raises(gpulease.Timeout, match="still running"):
        gpulease.wait(job, timeout="50ms")
    gpulease.cancel(job)
    assert gpulease.wait(job).outcome == "cancelled"


def test_logs_have_every_node_and_whole_letters_however_they_are_split():
    script = "import os, sys; sys.stdout.buffer.write(os.environ['NODE_RANK'].encode() + '€'.encode() * 200_000)"
    job = gpulease.wait(gpulease.submit([sys.executable, "-Sc", script], nodes=2), check=True)
    assert gpulease.logs(job) == "".join(rank + "€" * 200_000 for rank in "01")
    assert gpulease.logs(job, rank=1)[:2] == "1€"
    with pytest.raises(gpulease.NotFound, match="no rank 2"):
        gpulease.logs(job, rank=2)


def test_a_preempted_job_hears_its_notice_and_is_followed_into_its_next_attempt():
    script = """if True:
        import gpulease, os, signal, time
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        print("attempt", os.environ["GPULEASE_ATTEMPT"], flush=True)
        while os.environ["GPULEASE_ATTEMPT"] == "1" and not gpulease.has_notice():
            time.sleep(0.01)
        gpulease.checkpointed()
    """
    job = gpulease.submit([sys.executable, "-c", script], **WHOLE_NODE, signal="USR1")
    output = gpulease.follow(job)
    first = next(output)
    preempt()
    assert first + "".join(output) == "attempt 1\nattempt 2\n"
    ended = gpulease.get(job)
    assert (ended.outcome, [attempt.exit_code for attempt in ended.past]) == ("succeeded", [0, 0])


def test_a_job_tells_the_cluster_of_its_checkpoint():
    job = gpulease.submit([sys.executable, "-c", "import gpulease, time; gpulease.checkpointed(); time.sleep(600)"])
    assert until(lambda: gpulease.get(job).checkpointed) >= job.submitted


def test_a_fork_makes_its_own_connections(python):
    both = python("""
        gpulease.ls(), gpulease.ls()
        if os.fork():
            assert os.wait()[1] == 0
        # A retry would hide that a connection broke.
        gpulease.Client()._transport._endpoints.pass_over = None
        gpulease.ls()
    """)
    assert (both.stderr.read(), both.wait()) == ("", 0)


def test_a_job_gets_the_config_that_its_client_was_given(cluster, monkeypatch):
    monkeypatch.delenv("GPULEASE_CONFIG")
    client = gpulease.Client(os.path.relpath(cluster.config))
    assert client.logs(client.wait(client.submit(["printenv", "GPULEASE_CONFIG"]))) == f"{cluster.config}\n"


def test_a_job_gets_the_limits_and_variables_that_the_command_line_would_give(monkeypatch):
    monkeypatch.setenv("SSH_AUTH_SOCK", "/only-here")
    monkeypatch.setenv("TMPDIR", "/only-here")
    monkeypatch.setenv("OMP_NUM_THREADS", "77")
    monkeypatch.setenv("GPULEASE_DEFAULTS", "OMP_NUM_THREADS=77")
    before = resource.getrlimit(resource.RLIMIT_STACK)
    resource.setrlimit(resource.RLIMIT_STACK, (12_345 << 10, before[1]))
    try:
        job = gpulease.submit(["sh", "-c", "env | grep only-here; echo $OMP_NUM_THREADS $(ulimit -s)"], cpus=1)
    finally:
        resource.setrlimit(resource.RLIMIT_STACK, before)
    ended = gpulease.wait(job, check=True)
    assert gpulease.logs(ended) == "1 12345\n"
    assert ended.submitted <= ended.started <= ended.ended and ended.used.max_memory_mib > 0


def test_mounts_and_the_registrys_login_are_sent(monkeypatch, tmp_path):
    logins = {"https://index.docker.io/v1/": "hub", "lab.example:5000": "lab", "lab.example:5000/team": "team"}
    (tmp_path / "auth.json").write_text(json.dumps({"auths": {key: {"auth": logins[key]} for key in logins}}))
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "auth.json"))

    def sent(image, **options):
        return submit_call(["true"], {"image": image, **options}, None)

    images = ["large:1", "lab.example:5000/team/a", "lab.example:5000/teammate/a"]
    assert [sent(image)["environment"]["registry_login"]["auth"] for image in images] == ["hub", "team", "lab"]
    for call in [sent("other.example/a"), sent("large.sif"), sent("large", user="bob")]:
        assert "registry_login" not in call["environment"]
    assert sent("a", mounts=["/a:ro", "/b:/c"])["program"]["mounts"] == [
        {"source": "/a", "target": "/a", "read_only": True},
        {"source": "/b", "target": "/c", "read_only": False},
    ]
    with pytest.raises(gpulease.Error, match="needs --image"):
        gpulease.submit(["true"], mounts=["/a:/b"])


def test_a_job_goes_on_after_its_time_limit():
    script = '[ "$GPULEASE_ATTEMPT" = 2 ] || sleep 600'
    job = gpulease.wait(gpulease.submit(["sh", "-c", script], time="3s", on_timeout="requeue:5"), check=True)
    assert [attempt.reason.startswith("reached its time limit") for attempt in job.past] == [True, False]


@pytest.mark.parametrize("is_repository", [False, True])
def test_a_snapshot_has_the_files_that_the_command_lines_has(cluster, tmp_path, monkeypatch, is_repository):
    files = {
        ".gitignore": "*.log\n", "app/.gitignore": "data/\n*.pt\n!kept.pt\n", "app/.env": "", "app/a.log": "",
        "app/data/x": "", "app/lib/big.pt": "", "app/lib/kept.pt": "", "app/main.sh": "echo old",
        "app/sub/ü b": "", "app/gpulease-runs/1/result": "",
    }  # fmt: skip
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path / "app")
    os.symlink("/nowhere", "link")
    (tmp_path / "app/weights").write_bytes(os.urandom(1_200_000))
    for repository in [tmp_path, tmp_path / "app/sub"] if is_repository else []:
        subprocess.run(["git", "init", "--quiet", repository], check=True)
    command = ["sh", "-c", "sh main.sh; cmp weights $0 && find . ! -type d | LC_ALL=C sort", tmp_path / "app/weights"]
    blocker = gpulease.submit(["sleep", "600"])
    ours = gpulease.submit(command, snapshot=True, chdir=tmp_path, after=f"any:{blocker.id}")
    theirs = int(cluster.cli("submit", "--snapshot", "--chdir", str(tmp_path), "--", *map(str, command)))
    (tmp_path / "app/main.sh").write_text("echo new")
    gpulease.cancel(blocker)
    listed = [".env", ".gitignore", *["a.log"] * (not is_repository), "lib/kept.pt", "link", "main.sh", "sub/ü b"]
    for job in (ours, theirs):
        lines = gpulease.logs(gpulease.wait(job, check=True)).splitlines()
        # The note that names the copy goes to stderr, so it has no fixed place among these lines.
        lines = [line for line in lines if not line.startswith("gpulease: the job runs in ")]
        assert lines == ["old", *(f"./{name}" for name in [*listed, "weights"])]

    os.truncate("weights", 200 << 20)
    with pytest.raises(gpulease.Invalid, match="the limit is 128MiB; the largest is .*weights"):
        gpulease.submit(["true"], snapshot=True)


def test_a_held_array_is_updated_and_its_failed_jobs_run_again():
    line = 'seq 3; test "$GPULEASE_ARRAY_INDEX$GPULEASE_ATTEMPT" != 11'
    array = gpulease.submit(["sh", "-c", line], array=range(3), hold=True, begin=timedelta(days=1), priority=-3)
    assert (array.status, array.raw["request"]["nice"]) == ("paused", 3)
    updated = gpulease.update(array, name="sweep", time="1h", throttle=1, gpus=0.5, begin=timedelta(days=-1))
    assert (updated.name, updated.raw["job"]["array_throttle"], updated.raw["request"]["gpus"]) == ("sweep", 1, 0.5)
    gpulease.resume(array)
    assert gpulease.wait(array).array_index == 1
    [failed] = gpulease.ls(name="sw*", outcome="failed")
    assert (failed.array_index, failed.time_limit, gpulease.logs(failed, tail=2)) == (1, timedelta(hours=1), "2\n3\n")
    until(lambda: gpulease.history(array=array, outcome=["failed", "timed_out"]))
    assert gpulease.requeue(array, failed=True, time="+1h") == 1
    assert gpulease.get(failed).time_limit == timedelta(hours=2)
    gpulease.wait(array, check=True)
    assert [job.attempt for job in gpulease.ls(all=True, array=array)] == [1, 2, 1]
    with pytest.raises(gpulease.Invalid, match="did you mean throttle"):
        gpulease.update(array, throtle=2)


def test_a_job_can_be_warned_take_a_whole_node_and_wait_for_alternatives(tmp_path):
    script = "trap 'echo warned >&2; exit 0' USR1; sleep 600 & wait"
    error = tmp_path / "error"
    warned = gpulease.submit(["sh", "-c", script], time="60s", warn="USR1@1m", error=error, exclusive=True)
    held = gpulease.submit(["true"], hold=True, no_requeue=True, constraint="gpu")
    gpulease.wait(gpulease.submit(["true"], after=f"ok:{held.id}?ok:{warned.id}"), check=True)
    assert error.read_text() == "warned\n"
    gpulease.cancel(held)
