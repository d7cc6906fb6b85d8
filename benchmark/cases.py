"""The table of cases: what is measured, on which tensors, and against which target."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from gems_dropout import functional

P = 0.1
KEY = 7
FULL_SIZE = 2**27
Maker = Callable[[int, Callable[..., torch.Tensor]], list[torch.Tensor]]  # (element count, randn) -> arguments


class Case(NamedTuple):
    name: str
    make: Maker
    stock: Callable[..., torch.Tensor]
    targets: tuple[float | None, float | None] = (None, None)  # forward and backward, in copies
    explicit: Callable[..., torch.Tensor] | None = None  # Without one, ours is `stock` under the backend.
    shared_from: int | None = None  # the first dimension along which the mask repeats
    peer: str | None = None
    inplace: bool = False
    stores_mask: bool = False  # The targets then apply to the floor, a copy and a byte for each element.
    needs_grad: bool = True
    dtypes: tuple[str, ...] = ("bfloat16", "float32")
    swept: bool = False
    outputs: int | None = None  # the result's width, if that is not the input's
    part: str = "kernels"


def rows(count, randn, width=4096):
    width = min(width, count // 8)
    return [randn(count // width, width)]


def column_slice(count, randn):
    return [randn(count // 4096, 12288)[:, :4096]]


def maps(count, randn, side=64, channels_last=False):
    side = min(side, 2 ** (count.bit_length() // 4))
    channels = min(256, count // side**2 // 4)
    samples = count // (channels * side**2)
    if channels_last:
        return [randn(samples, side, side, channels).permute(0, 3, 1, 2)]
    return [randn(samples, channels, side, side)]


def operands(kinds, width):
    """An "r" stands for rows like the input's, and a "c" for a value per column."""

    def make(count, randn):
        shape = rows(count, randn, width)[0].shape
        return [randn(*(shape if kind == "r" else shape[-1:])) for kind in kinds]

    return make


def dropout(input):
    return F.dropout(input, P)


def native_dropout(input):
    return torch.native_dropout(input, P, True)[0]


def aten(name):
    return lambda input: getattr(torch, name)(input, P, True)


class _LegacyPair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input):
        output, mask = torch._fused_dropout(input, 1 - P)
        ctx.save_for_backward(mask)
        return output

    @staticmethod
    def backward(ctx, grad):
        return torch._masked_scale(grad, *ctx.saved_tensors, 1 / (1 - P))


def last_shard(input):
    """What the second of two ranks runs on a DTensor sharded on its last dimension."""
    width = input.shape[-1]
    key = torch.full((1,), KEY, device=input.device)
    return torch.ops.gems_dropout.dropout(input, key, P, "inverted", [2 * width, 1], width)


def drop_path(input):
    return input * input.new_empty(len(input), 1, 1, 1).bernoulli_(1 - P).div_(1 - P)


def feature(name, op, make, target, **options):
    return Case(name, make, aten(op), (target, target), shared_from=2, inplace=op.endswith("_"), **options)


def fused_cases(width):
    """Each `stock` here takes the dropout to use, so that a check can hand it our mask."""
    is_main = width == 4096

    def case(name, kinds, stock, targets, explicit, **options):
        options = {"dtypes": ("bfloat16",), "swept": is_main} | options
        targets = targets if is_main else (None, None)
        return Case(f"{name}, width {width}", operands(kinds, width), stock, targets, explicit, **options)

    def add_norm(input, residual, weight, bias, drop=dropout):
        return F.layer_norm(drop(input) + residual, weight.shape, weight, bias)

    our_norm = functools.partial(functional.dropout_add_norm, p=P)
    yield case(
        "bias, dropout, residual",
        "rcr",
        lambda input, bias, residual, drop=dropout: drop(input + bias) + residual,
        (1.55, 1.2),
        lambda input, bias, residual, **key: functional.fused_dropout(input, P, bias=bias, residual=residual, **key),
    )
    yield case(
        "bias, GELU, dropout",
        "rc",
        lambda input, bias, drop=dropout: drop(F.gelu(input + bias)),
        (1.35, 1.85),
        lambda input, bias, **key: functional.fused_dropout(input, P, bias=bias, activation="gelu", **key),
    )
    yield case("dropout, residual, LayerNorm", "rrcc", add_norm, (2.03, 2.4), our_norm, peer="flash-attention")
    if is_main:
        options = {"peer": "flash-attention", "needs_grad": False, "swept": False}
        yield case("LayerNorm with no gradient", "rrcc", add_norm, (1.55, None), our_norm, **options)


def linear_case(rank):
    """The weight is scaled so that the output has the input's size."""

    def make(count, randn):
        (input,) = rows(count, randn)
        return [input, randn(rank, input.shape[-1]) / math.sqrt(input.shape[-1])]

    return Case(
        f"dropout, Linear of rank {rank}",
        make,
        lambda input, weight, drop=dropout: F.linear(drop(input), weight),
        (1.05, 1.6) if rank == 16 else (None, None),
        functools.partial(functional.dropout_linear, p=P),
        swept=rank == 16,
        outputs=rank,
        part="ranks",
    )


def attention_case(queries, keys, width, targets=(None, None)):
    """With 16 heads. Stock takes 16-bit scores as it would under autocast."""

    def make(count, randn):
        batch = count // (16 * queries * keys)
        return [randn(batch, 16, queries, keys), randn(batch, 16, keys, width)]

    def stock(scores, values, drop=dropout):
        with torch.autocast("cuda", torch.bfloat16, enabled=scores.dtype == torch.bfloat16):
            return drop(scores.softmax(-1)) @ values

    explicit = functools.partial(functional.softmax_dropout_matmul, p=P)
    return Case(
        f"attention, {queries} x {keys}, width {width}", make, stock, targets, explicit, outputs=width, part="attention"
    )


EVEN_ATTENTION, ODD_ATTENTION = attention_case(512, 512, 64, (1.4, 2.8)), attention_case(512, 509, 64)


channels_last = functools.partial(maps, channels_last=True)
explicit_dropout = functools.partial(functional.dropout, p=P)
with_mask = {"targets": (1.03, 1.03), "stores_mask": True}

CASES = {
    case.name: case
    for case in (
        Case("dropout", rows, dropout, (1.03, 1.03), peer="FlagGems", swept=True),
        Case("native_dropout", rows, native_dropout, peer="FlagGems", swept=True, **with_mask),
        Case("_fused_dropout", rows, _LegacyPair.apply, **with_mask),
        Case("column slice", column_slice, dropout, (1.15, 1.15), peer="FlagGems"),
        Case("in place", rows, aten("dropout_"), (1.05, 1.05), inplace=True, swept=True),
        Case("alpha", rows, aten("alpha_dropout"), (1.1, 1.1), swept=True),
        Case("alpha in place", rows, aten("alpha_dropout_"), (1.1, 1.1), inplace=True),
        feature("feature", "feature_dropout", maps, 1.05, swept=True),
        feature("feature, channels-last", "feature_dropout", channels_last, 1.05),
        feature("feature in place", "feature_dropout_", maps, 1.05),
        feature("feature, 7 x 7", "feature_dropout", functools.partial(maps, side=7), 1.2),
        feature("feature, 7 x 7 channels-last", "feature_dropout", functools.partial(channels_last, side=7), 1.2),
        feature("feature alpha", "feature_alpha_dropout", maps, 1.1, swept=True),
        feature("feature alpha in place", "feature_alpha_dropout_", maps, 1.1),
        Case("explicit", rows, dropout, (1.05, 1.05), explicit_dropout, swept=True),
        Case("explicit, channels-last", channels_last, dropout, (1.2, 1.2), explicit_dropout),
        Case("explicit, last-dimension shard", rows, dropout, (1.1, 1.1), lambda x, key=None: last_shard(x)),
        Case("drop_path", maps, drop_path, (1.1, 1.1), functools.partial(functional.drop_path, p=P), shared_from=1),
        *(case for width in (4096, 768) for case in fused_cases(width)),
        *map(linear_case, (4, 16, 32, 64, 128, 256, 512)),
        EVEN_ATTENTION,
        ODD_ATTENTION,
        attention_case(2048, 2048, 128),
        attention_case(49, 49, 32),
    )
}


def our_mask(case: Case, input: torch.Tensor) -> torch.Tensor:
    """What an explicit case keeps under `KEY`."""
    shape = input.shape[: case.shared_from]
    if "shard" in case.name:
        return functional.keep_mask((shape[0], 2 * shape[1]), P, KEY, device=input.device)[:, shape[1] :]
    return functional.keep_mask(shape, P, KEY, device=input.device).view(*shape, *[1] * (input.dim() - len(shape)))


def independent_draws(case: Case, input: torch.Tensor) -> int:
    return math.prod(input.shape[: case.shared_from])
