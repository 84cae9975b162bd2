"""The parts of checkpointing that need no PyTorch."""

import os
import signal

import pytest

from gpulease import Invalid, progress, saving
from gpulease._files import draft_of, remove_drafts, replacing
from gpulease._inside import Trigger


def test_a_save_that_fails_or_is_killed_leaves_the_old_file_and_no_litter(tmp_path):
    path = tmp_path / "last[1].pt"
    path.write_text("old")
    with pytest.raises(OSError), replacing(path, durable=True) as draft:
        draft.write_text("half")
        raise OSError
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", [path.name])
    draft_of(path).touch()
    remove_drafts(path)
    assert os.listdir(tmp_path) == [path.name]


def test_a_signal_is_a_notice_but_still_ends_a_fork(python):
    trainer = python("""
        import signal
        from gpulease._inside import Trigger
        trigger = Trigger(None, ["TERM"])
        trigger.start()
        if not os.fork():
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        assert os.wait()[1] == signal.SIGTERM and not trigger.must_stop()
        signal.raise_signal(signal.SIGTERM)
        print(trigger.must_stop())
        trigger.stop()
        signal.raise_signal(signal.SIGTERM)
    """)
    assert (trainer.stdout.read(), trainer.wait()) == ("True\n", -signal.SIGTERM)


def test_the_notice_file_is_a_notice_and_a_save_is_due_after_its_interval(tmp_path, monkeypatch):
    monkeypatch.setenv("GPULEASE_NOTICE_FILE", str(tmp_path / "notice"))
    trigger = Trigger("1h", [])
    assert not trigger.must_stop() and not trigger.is_due() and Trigger(0, []).is_due()
    (tmp_path / "notice").touch()
    assert trigger.must_stop()


def test_steps_and_saves_are_lines_and_never_wait(tmp_path, monkeypatch):
    monkeypatch.delenv("GPULEASE_PROGRESS_FILE", raising=False)
    progress(1)
    os.mkfifo(tmp_path / "progress")
    monkeypatch.setenv("GPULEASE_PROGRESS_FILE", str(tmp_path / "progress"))
    monkeypatch.setenv("RANK", "3")
    progress(2)  # Nobody has the pipe open.
    with open(os.open(tmp_path / "progress", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        progress(5, work=0.25)
        with pytest.raises(OSError), saving(rank=0):
            raise OSError
        assert pipe.read() == "5 work=0.250000 rank=3\nsaving rank=0\nsaved rank=0\n"
        for step in range(10_000):  # More than it holds.
            progress(step)
    for wrong in ({"step": -1}, {"step": "5"}, {"step": 1.5}, {"work": float("nan")}):
        with pytest.raises(Invalid, match=next(iter(wrong))):
            progress(**wrong)
