"""The models whose training steps are measured, with random weights."""

import torch
import torch.nn.functional as F
from torch import nn

import gems_dropout
from benchmark.cases import P


class Architecture(nn.Module):
    """A `transformers` architecture in its default configuration, without a head."""

    def __init__(self, name: str, attention: str = "eager") -> None:
        import transformers

        super().__init__()
        config = transformers.AutoConfig.for_model(name, use_cache=False)
        self.model = transformers.AutoModel.from_config(config, attn_implementation=attention)

    def example(self, batch: int, length: int) -> torch.Tensor:
        return torch.randint(1000, 30000, (batch, length), device="cuda")

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        decoder = {"decoder_input_ids": tokens} if self.model.config.is_encoder_decoder else {}
        return self.model(input_ids=tokens, **decoder).last_hidden_state


class Stack(nn.Sequential):
    width = 768

    def example(self, batch: int, length: int) -> torch.Tensor:
        return torch.randn(batch, length, self.width, dtype=torch.bfloat16, device="cuda", requires_grad=True)


class LoraLinear(nn.Module):
    def __init__(self, width: int, rank: int = 16) -> None:
        super().__init__()
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.adapter = nn.Sequential(nn.Dropout(P), nn.Linear(width, rank, False), nn.Linear(rank, width, False))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.frozen(x) + self.adapter(x)


class LoraLayer(nn.Module):
    """Three adapters on one input, as on attention's query, key and value."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(LoraLinear(width) for _ in range(3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + sum(projection(x) for projection in self.projections) / 8


def lora_stack() -> Stack:
    stack = Stack(*[LoraLayer(2048) for _ in range(12)])
    stack.width = 2048
    return stack


class EncoderLayer(nn.Module):
    """BERT-base's sizes, with SDPA and with dropout after the GELU too."""

    def __init__(self, fused: bool, width: int = 768, heads: int = 12) -> None:
        super().__init__()
        self.fused, self.heads = fused, heads
        self.project_in, self.project_out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.widen, self.narrow = nn.Linear(width, 4 * width, bias=not fused), nn.Linear(4 * width, width)
        self.activate = gems_dropout.nn.FusedDropoutBias(P, 4 * width, "gelu") if fused else nn.GELU()
        self.norms = nn.ModuleList(
            gems_dropout.nn.DropoutAddNorm(width, P) if fused else nn.LayerNorm(width) for _ in "12"
        )

    def add_norm(self, which: int, x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        return self.norms[which](x, residual) if self.fused else self.norms[which](F.dropout(x, P) + residual)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.project_in(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = self.add_norm(0, self.project_out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)), x)
        hidden = self.activate(self.widen(x))
        return self.add_norm(1, self.narrow(hidden if self.fused else F.dropout(hidden, P)), x)


def encoder_stack(*, fused: bool = False, compiled: bool = False) -> Stack:
    stack = Stack(*[EncoderLayer(fused) for _ in range(12)])
    for layer in stack if compiled else ():
        layer.compile(dynamic=False)
    return stack
