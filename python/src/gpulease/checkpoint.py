"""Checkpoints a plain PyTorch loop, alone or under `torch.distributed`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

try:
    import torch
    import torch.distributed as dist
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("gpulease.checkpoint needs PyTorch; run `pip install torch`", name="torch") from error

from ._amounts import Duration, bad
from ._config import StrPath
from ._errors import Error, Stopped
from ._files import remove_drafts, replacing
from ._inside import DEFAULT_SIGNALS, Trigger, checkpointed, progress, saving

__all__ = ["Checkpointer", "Stateful"]


class Stateful(Protocol):
    """A model, an optimizer, a scheduler, or anything else with these two methods."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Checkpointer:
    """Restores `parts` from `path` on entry. Saves them `every` so often, and on a notice, and then raises `Stopped`.

        with Checkpointer("run/last.pt", {"model": model, "optimizer": optimizer}) as checkpoints:
            for step in checkpoints.steps(10_000):
                ...

    Under `torch.distributed` every rank makes the same calls, and rank 0 writes its parts for all.
    """

    def __init__(
        self,
        path: StrPath,
        parts: Mapping[str, Stateful],
        *,
        every: Duration | None = "10m",
        signals: Iterable[int | str] = DEFAULT_SIGNALS,
    ) -> None:
        if not isinstance(parts, Mapping) or not all(hasattr(part, "load_state_dict") for part in parts.values()):
            raise bad("parts", type(parts), 'must map names to what has a state_dict; write {"model": model}')
        self.path = Path(path).absolute()
        if self.path.is_dir():
            raise bad("path", str(path), f"is a directory; name a file, such as {self.path / 'last.pt'}")
        self.step = 0
        """How many steps are done."""
        self._parts, self._trigger = parts, Trigger(every, signals)
        self._group: Any = None
        self._rank, self._is_entered = 0, False

    def __enter__(self) -> Checkpointer:
        if dist.is_available() and dist.is_initialized():
            # On the CPU, so that agreeing after each step does not wait for the GPU.
            self._group, self._rank = dist.new_group(backend="gloo"), dist.get_rank()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if self._rank == 0:
            remove_drafts(self.path)
        self._restore()
        self._trigger.start()
        self._is_entered = True
        return self

    def __exit__(self, *_: object) -> None:
        self._is_entered = False
        self._trigger.stop()

    def steps(self, total: int) -> Iterator[int]:
        """The steps below `total` that are not done yet. It calls `advance` after each, and saves after the last."""
        self._check_entered()
        while self.step < total:
            yield self.step
            self.advance(save=self.step + 1 == total)

    def advance(self, *, save: bool = False) -> None:
        """Counts and reports a step, and saves if it is time. All ranks save, and stop, after the same step."""
        self._check_entered()
        self.step += 1
        progress(self.step, rank=self._rank)
        flags = torch.tensor([self._trigger.must_stop(), save or self._trigger.is_due()], dtype=torch.int, device="cpu")
        if self._group:
            dist.all_reduce(flags, group=self._group)
        must_stop, is_due = flags.tolist()
        if must_stop or is_due:
            self.save()
        if must_stop:
            raise Stopped

    def save(self) -> None:
        """Replaces the checkpoint in one step, and tells the cluster."""
        self._check_entered()
        cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        generators = self._from_all_ranks((torch.get_rng_state(), cuda))
        if self._rank == 0:
            with saving(rank=0), replacing(self.path, durable=True) as draft:
                parts = {name: part.state_dict() for name, part in self._parts.items()}
                torch.save({"step": self.step, "parts": parts, "generators": generators}, draft)
            checkpointed()
        # A rank that left sooner would make the launcher kill the one that writes.
        if self._group:
            dist.barrier(group=self._group)
        self._trigger.note_saved()

    def _check_entered(self) -> None:
        if not self._is_entered:
            raise Error("this Checkpointer has restored nothing; use it as `with Checkpointer(...) as checkpoints:`")

    def _from_all_ranks(self, value: Any) -> list[Any]:
        values = [value] * (dist.get_world_size() if self._group else 1)
        if self._group:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def _load(self) -> Any:
        try:
            saved = torch.load(self.path, map_location="cpu", weights_only=True)
        except Exception as error:
            is_sound = "safe_globals" in str(error)
            advice = "keep it, and allow the type" if is_sound else "delete it to start again, or name another"
            raise Error(f"{self.path} cannot be loaded; {advice}: {error}") from error
        if not isinstance(saved, dict) or not {"step", "parts", "generators"} <= saved.keys():
            raise Error(f"{self.path} was not written by a Checkpointer; name another file")
        if missing := self._parts.keys() - saved["parts"].keys():
            raise Error(f"{self.path} has no {', '.join(sorted(missing))}; delete it to start again, or name another")
        return saved

    def _restore(self) -> None:
        saved = self._load() if self.path.exists() else None
        steps = self._from_all_ranks(saved and saved["step"])
        if len(set(steps)) > 1:
            raise Error(f"the ranks find the steps {steps} in {self.path}; put it where every node sees it")
        if saved:
            self.step = saved["step"]
            for name, part in self._parts.items():
                part.load_state_dict(saved["parts"][name])
            if len(saved["generators"]) == len(steps):
                cpu, cuda = saved["generators"][self._rank]
                torch.set_rng_state(cpu)
                if cuda is not None and torch.cuda.is_available():
                    torch.cuda.set_rng_state(cuda)
