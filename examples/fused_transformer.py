"""Trains the example transformer with fused and with unfused dropout, and compares the loss curves.

Both runs draw their keys in the same order from the same seed, so they drop the same elements.
"""

import torch
import torch.nn.functional as F

from gems_dropout import functional, nn
from train_transformer import Block, build, parse_options, print_side_by_side, train


class FusedBlock(Block):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        p, first, second = self.dropout.p, self.attention_norm, self.output_norm
        x = functional.dropout_add_norm(self.attention(x), x, first.weight, first.bias, p, self.training)
        hidden = F.linear(x, self.widen.weight)
        hidden = functional.fused_dropout(hidden, p, self.training, bias=self.widen.bias, activation="gelu")
        return functional.dropout_add_norm(self.narrow(hidden), x, second.weight, second.bias, p, self.training)


if __name__ == "__main__":
    options = parse_options(__doc__)
    blocks = {"unfused": Block, "fused": FusedBlock}
    runs = {name: train(nn.convert(build(options, block)), options, name) for name, block in blocks.items()}
    print_side_by_side(runs)
    gap = max(abs(fused - unfused) for fused, unfused in zip(runs["fused"].losses, runs["unfused"].losses, strict=True))
    print(f"Largest gap between the curves: {gap:.2e}")
