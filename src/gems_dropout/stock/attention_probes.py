"""The call by which the self-check compares one of SDPA's streams with stock's."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from gems_dropout.ops.attention.attending import Operands, problem_of
from gems_dropout.ops.sdpa.calls import Backend, SdpaCall
from gems_dropout.ops.sdpa.whole import plan_whole
from gems_dropout.runtime.plan import Draft, Plan, TensorSpec
from gems_dropout.runtime.targets import AnyGenerator, target
from gems_dropout.stock.probes import OFFSET, SEED

SHAPE, HEAD_DIMENSION, P = (2, 4, 37, 190), 64, 0.3  # Rows begin inside a block, and end inside a third tile.


class AttentionKind(NamedTuple):
    backend: Backend
    device: torch.device
    dtype: torch.dtype
    is_grouped: bool = False

    @property
    def name(self) -> str:
        """Neither the dtype nor grouping should change the mask."""
        return f"{self.backend.value} attention"


def kinds_on(device: torch.device) -> list[AttentionKind]:
    """One for each stream."""
    return [AttentionKind(backend, device, torch.float16) for backend in Backend]


def operands_of(kind: AttentionKind) -> tuple[torch.Tensor, ...]:
    """All weights are equal, and each output has a bit for every key that it depends on."""
    batch, heads, queries, keys = SHAPE
    options = {"dtype": kind.dtype, "device": kind.device}
    bits = torch.cat([2**at * torch.eye(HEAD_DIMENSION, **options) for at in range(3)])[:keys]  # type: ignore[call-overload]
    values = bits.repeat(batch, heads // (1 + kind.is_grouped), 1, 1)
    return values.new_zeros(batch, heads, queries, HEAD_DIMENSION), torch.zeros_like(values), values


def plan_probe(draft: Draft, backend: str, *factors: TensorSpec) -> Plan:
    operands = Operands(*factors, None)  # type: ignore[call-arg, arg-type]
    return plan_whole(draft, SdpaCall(Backend(backend), operands, problem_of(operands, diagonal=None), P, 1.0))


def fingerprint(kind: AttentionKind, attend: Callable[..., torch.Tensor]) -> str:
    """A digest of the mask of `attend(generator, queries, keys, values)`, and of how far it moves the generator."""
    generator = target.new_generator(kind.device, SEED, OFFSET)
    bits = (attend(generator, *operands_of(kind)).float() * (SHAPE[-1] * (1 - P))).round().to(torch.uint8)
    return hashlib.sha256(bits.contiguous().cpu().numpy().tobytes() + str(generator.get_offset()).encode()).hexdigest()[
        :16
    ]


@contextlib.contextmanager
def _standing_in(generator: torch.Generator) -> Iterator[None]:
    """The fused backends take no generator. Swapping the default's state rewinds nothing that others have drawn."""
    default = target.default_generator(generator.device)
    assert isinstance(default, torch.Generator)
    own = default.graphsafe_get_state()
    default.graphsafe_set_state(generator)
    try:
        yield
    finally:
        default.graphsafe_set_state(own)


def call_stock(backend: Backend, generator: AnyGenerator, *factors: torch.Tensor) -> torch.Tensor:
    assert isinstance(generator, torch.Generator)
    with _standing_in(generator):
        if backend is Backend.FLASH_ATTENTION:
            return torch.ops.aten._scaled_dot_product_flash_attention(*factors, P)[0]
        if backend is Backend.EFFICIENT_ATTENTION:
            return torch.ops.aten._scaled_dot_product_efficient_attention(*factors, None, False, P)[0]
        return torch.ops.aten._scaled_dot_product_attention_math(*factors, None, P, enable_gqa=True)[0]
