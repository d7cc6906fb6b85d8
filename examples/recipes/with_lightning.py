"""`python with_lightning.py DEVICES`"""

import sys

import lightning
import torch

import gems_dropout
import toy


class Task(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = toy.model()

    def setup(self, stage: str) -> None:
        gems_dropout.enable()

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return toy.loss(self.model(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())

    def on_train_end(self) -> None:
        toy.print_triton_calls()


if __name__ == "__main__":
    devices = int(sys.argv[1]) if sys.argv[1:] else 1
    trainer = lightning.Trainer(strategy="ddp", devices=devices, max_steps=toy.STEPS, barebones=True)
    trainer.fit(Task(), toy.batches())
