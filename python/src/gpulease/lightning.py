"""Checkpoints a Lightning trainer."""

import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

# A trainer takes callbacks only from its own of Lightning's two packages.
if "lightning" not in sys.modules and ("pytorch_lightning" in sys.modules or not importlib.util.find_spec("lightning")):
    try:
        from pytorch_lightning import Callback
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("gpulease.lightning needs Lightning; run `pip install lightning`") from error
else:
    from lightning.pytorch import Callback

from ._amounts import Duration, bad
from ._config import StrPath
from ._errors import Error, Stopped
from ._files import draft_of, publish, remove_drafts
from ._inside import DEFAULT_SIGNALS, Trigger, checkpointed, progress, saving

__all__ = ["CheckpointOnNotice"]


class CheckpointOnNotice(Callback):  # type: ignore[misc]
    """Saves to `path` `every` so often, and on a notice, and then raises `Stopped`. It reports each step as progress.

    checkpoints = CheckpointOnNotice("run/last.ckpt")
    Trainer(callbacks=[checkpoints]).fit(model, ckpt_path=checkpoints.latest)
    """

    def __init__(
        self, path: StrPath, *, every: Duration | None = "10m", signals: Iterable[int | str] = DEFAULT_SIGNALS
    ) -> None:
        self.path = Path(path).absolute()
        if self.path.is_dir():
            raise bad("path", str(path), f"is a directory; name a file, such as {self.path / 'last.ckpt'}")
        self._trigger, self._step = Trigger(every, signals), 0

    @property
    def latest(self) -> Path | None:
        """The checkpoint to resume from, if there is one."""
        return self.path if self.path.exists() else None

    def on_train_start(self, trainer: Any, *_: object) -> None:
        has_resumed = trainer.ckpt_path and Path(trainer.ckpt_path).resolve() == self.path.resolve()
        if self.latest and not has_resumed and not self._step:
            raise Error(f"{self.path} would be overwritten; pass ckpt_path=callback.latest to fit(), or delete it")
        if trainer.is_global_zero:
            remove_drafts(self.path)
        self._step = trainer.global_step
        # This late, so as to replace Lightning's own handler of TERM, which exits without saving.
        self._trigger.start()

    def on_train_batch_end(self, trainer: Any, *_: object) -> None:
        # Gradients that are being accumulated are in no checkpoint.
        if trainer.global_step == self._step:
            return
        self._step = trainer.global_step
        progress(self._step, rank=trainer.global_rank)
        agree = trainer.strategy.reduce_boolean_decision
        must_stop = self._trigger.must_stop()
        if agree(must_stop or self._trigger.is_due(), all=False):
            self._save(trainer)
            if agree(must_stop, all=False):
                raise Stopped

    def on_validation_batch_end(self, trainer: Any, *_: object, **__: object) -> None:
        # Once there are steps, output no longer counts as progress. The sanity check is still part of the start.
        if not trainer.sanity_checking:
            progress(rank=trainer.global_rank)

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_train_end(self, *_: object) -> None:
        self._trigger.stop()

    def on_exception(self, *_: object) -> None:
        self._trigger.stop()

    def _save(self, trainer: Any) -> None:
        draft = Path(trainer.strategy.broadcast(str(draft_of(self.path))))
        with saving(rank=trainer.global_rank):
            trainer.save_checkpoint(draft)
            if trainer.is_global_zero:
                publish(draft, self.path)
                checkpointed()
        self._trigger.note_saved()
