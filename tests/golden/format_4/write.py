"""Wrote the files in this folder. It must import the package as of commit 79b95e1, which defines format 4:

    git worktree add build/format_4 79b95e1
    PYTHONPATH=build/format_4/src:tests python tests/golden/format_4/write.py

Use the oldest supported PyTorch, whose files the later ones read, on a CPU and without Triton's interpreter.
"""

from pathlib import Path

import torch

import gems_dropout
from gems_dropout import functional
from golden.format_2.write import SHAPE, unfused_model
from golden.writing import write_with_results

FOLDER = Path(__file__).parent
SETTINGS = {"even_at_zero": False, "skip_dropped": False, "inductor": True}


class Exported(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.keys, self.bias = torch.nn.Linear(8, 8), torch.nn.Parameter(torch.zeros(5, 5))

    def forward(self, input, key):
        keyed = functional.dropout_attention(input, self.keys(input), input, 0.3, bias=self.bias, scale=0.25, key=key)
        return torch.cat([keyed, functional.dropout_attention(input, input, self.keys(input), 0.2, causal=True)], -1)


if __name__ == "__main__":
    torch.manual_seed(0)
    input, key, fused = torch.randn(SHAPE), torch.tensor([5]), gems_dropout.fuse(unfused_model(), **SETTINGS)
    write_with_results(FOLDER, input, key, modules={}, fused=fused, exported=Exported())
    (FOLDER / "modules.pt").unlink()  # This format has no new ones.
