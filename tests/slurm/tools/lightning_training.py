"""Trains on two nodes. The first attempt goes on until it is requeued, and the second for three more epochs."""

import os
import time
from pathlib import Path
from typing import Any

import lightning
import torch


class Line(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def on_train_start(self) -> None:
        self.first_epoch = self.current_epoch

    def training_step(self, batch: Any) -> Any:
        time.sleep(0.1)
        if self.current_epoch >= self.first_epoch + 3:
            Path("training").touch()
            self.trainer.should_stop = "SLURM_RESTART_COUNT" in os.environ
        return ((self.layer(batch) - 2 * batch) ** 2).mean()

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.1)


model = Line()
trainer = lightning.Trainer(
    accelerator="cpu", devices=1, num_nodes=2, strategy="ddp", max_epochs=-1, logger=False, enable_progress_bar=False
)
trainer.fit(model, torch.utils.data.DataLoader(torch.rand(8, 1), batch_size=2))
print(f"rank {trainer.global_rank} of {trainer.world_size} resumed: {model.first_epoch >= 3}")
