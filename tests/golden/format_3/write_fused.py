"""Wrote the fused models in this folder but `fused.pt`. It must import the package as of commit a370088:

    git worktree add build/format_3 a370088
    PYTHONPATH=build/format_3/src:tests python tests/golden/format_3/write_fused.py

Use the oldest supported PyTorch and peft 0.21, on a CPU and without Triton's interpreter. A pickle by value holds
bytecode, so only the Python that wrote it reads it.
"""

import sys
from pathlib import Path

import cloudpickle
import torch

import gems_dropout
from golden.format_2.write import SHAPE, unfused_model

FOLDER = Path(__file__).parent
BY_VALUE = FOLDER / f"own_class.{sys.implementation.cache_tag}.pkl"


def lora(p):
    import peft

    config = peft.LoraConfig(r=4, lora_dropout=p, target_modules=["0", "2"], init_lora_weights=False)
    return peft.get_peft_model(
        torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3)), config
    )


class Block(torch.nn.Module):
    """In the writer it belongs to `__main__`, which cloudpickle stores by value."""

    def __init__(self):
        super().__init__()
        self.linear, self.dropout, self.norm = torch.nn.Linear(8, 8), torch.nn.Dropout(0.3), torch.nn.LayerNorm(8)

    def forward(self, input):
        return self.norm(input + self.dropout(self.linear(input)))


# Each unfused model, and what `fuse` was given.
MODELS = {
    "exclude": (unfused_model, {"exclude": ["1"]}),
    "skip_dropped": (unfused_model, {"skip_dropped": True}),
    "even_at_zero": (lambda: lora(0.0), {"even_at_zero": True}),
    "lora": (lambda: lora(0.2), {}),
}


def write():
    torch.manual_seed(0)
    input = torch.randn(SHAPE)
    models = {name: gems_dropout.fuse(make(), **settings) for name, (make, settings) in MODELS.items()}
    own = gems_dropout.fuse(Block())
    for model in [*models.values(), own]:
        model(input).sum().backward()  # Users store a model that has run.
        model.zero_grad()
    for name, model in models.items():
        torch.save(model, FOLDER / f"fused_{name}.pt")
    BY_VALUE.write_bytes(cloudpickle.dumps(own))
    outputs = {name: model.eval()(input).detach() for name, model in (models | {"own class": own}).items()}
    torch.save({"input": input, "outputs": outputs}, FOLDER / "fused_results.pt")


if __name__ == "__main__":
    assert gems_dropout.__version__ == "0.2.0" and not hasattr(gems_dropout.functional, "dropout_attention")
    write()
