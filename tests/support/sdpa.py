"""Attention by its definition under a given mask, and the ways to reach each of SDPA's backends."""

import contextlib
import functools
import math
from unittest import mock

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import gems_dropout
import reference
from accuracy import results_of
from gems_dropout.runtime.private import torch_private
from helpers import DEVICE, ON_GPU, THREADS, values

aten = torch.ops.aten
NAME = "scaled_dot_product_attention"
KERNELS = {f"dropout_attention{each}_kernel" for each in ("", "_queries", "_keys")}
BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "efficient": SDPBackend.EFFICIENT_ATTENTION, "math": SDPBackend.MATH}


def operands(batch=(2, 2), queries=20, keys=40, depth=16, dtype=torch.float32, *, width=None, shared=None, bias=None):
    """`shared` is the batch shape of the keys and values, and `bias` a shape."""
    shared = batch if shared is None else shared
    shapes = {"q": (*batch, queries, depth), "k": (*shared, keys, depth), "v": (*shared, keys, width or depth)}
    shapes |= {} if bias is None else {"bias": bias}
    return {name: values(*shape, dtype=dtype, seed=at) for at, (name, shape) in enumerate(shapes.items())}


def weights_shape(tensors):
    q, k = tensors["q"], tensors["k"]
    return (*torch.broadcast_shapes(q.shape[:-2], (*k.shape[:-3], 1)[: k.dim() - 2]), q.shape[-2], k.shape[-2])


def _for_each_head(tensor, q):
    is_grouped = min(tensor.dim(), q.dim()) > 2 and 1 < tensor.shape[-3] < q.shape[-3]
    return tensor[..., torch.arange(q.shape[-3]) // (q.shape[-3] // tensor.shape[-3]), :, :] if is_grouped else tensor


def defined_weights(q, k, bias=None, *, keep=True, p=0.0, causal=False, scale=None, diagonal=0):
    logits = q @ _for_each_head(k, q).mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if bias is not None:
        logits = logits + (torch.where(bias, 0, -math.inf) if bias.dtype == torch.bool else bias)
    if causal:
        logits = logits + logits.new_full(logits.shape[-2:], -math.inf).triu(diagonal + 1)
    exponentials = (logits - logits.detach().amax(-1, keepdim=True).nan_to_num(math.nan, neginf=0)).exp()
    total = exponentials.sum(-1, keepdim=True)
    return exponentials / torch.where(total == 0, 1, total) * torch.as_tensor(keep, device=q.device) / (1 - p or 1)


def defined(q, k, v, bias=None, **settings):
    return defined_weights(q, k, bias, **settings) @ _for_each_head(v, q)


def relative_errors(function, exact_function, tensors):
    found, exact = results_of(function, tensors), results_of(exact_function, tensors, torch.float64)
    assert all(
        (found[name].shape, found[name].dtype) == (each.shape, tensors["q"].dtype) for name, each in exact.items()
    )
    return {name: ((found[name] - each).norm() / each.norm().clamp(1e-3)).item() for name, each in exact.items()}


def assert_defined(function, exact_function, tensors):
    """Within the rounding of the dtype, which one wrong bit of a mask would exceed."""
    most = {torch.float64: 1e-12, torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}[tensors["q"].dtype]
    errors = relative_errors(function, exact_function, tensors)
    assert all(each < most for each in errors.values()), errors


def stocks_keep(backend, shape, p, seed, offset=0):
    """And the generator's advance."""
    gpu = reference.Gpu(seed, offset, THREADS)
    if backend == "math":
        return reference.fused_keep(torch.empty(shape), 1 - p, gpu)
    return (reference.flash_keep if backend == "flash" else reference.efficient_keep)(shape, p, gpu)


@functools.cache
def _settle_the_order():
    """The first choice of a backend on a GPU overwrites the order of priority."""
    torch_private.sdpa_backend(**dict.fromkeys(("query", "key", "value"), torch.zeros(1, 1, 8, 8, device=DEVICE)))


@contextlib.contextmanager
def picking(backend, *, is_traced=False):
    """Makes SDPA choose it. A CPU has only the math backend, so there we are told that it chose another."""
    if ON_GPU:
        _settle_the_order()
    also = [BACKENDS["flash"]] if backend == "math" else [BACKENDS["math"]] * (is_traced and not ON_GPU)
    told = mock.patch.object(torch_private, "sdpa_backend", lambda **_: BACKENDS[backend].name)
    with sdpa_kernel([BACKENDS[backend], *also], set_priority=True), contextlib.nullcontext() if ON_GPU else told:
        yield


def by_sdpa(backend, q, k, v, bias=None, *, p, causal=False, scale=None):
    with picking(backend):
        is_grouped = q.dim() > 2 and k.shape[-3] != q.shape[-3]
        return F.scaled_dot_product_attention(q, k, v, bias, p, causal, scale=scale, enable_gqa=is_grouped)


def by_atens_op(backend, q, k, v, bias=None, *, p, causal=False, scale=None):
    """As compiled code calls it."""
    if backend == "flash":
        return aten._scaled_dot_product_flash_attention(q, k, v, p, causal, scale=scale)[0]
    if backend == "math":
        return aten._scaled_dot_product_attention_math(q, k, v, bias, p, causal, scale=scale, enable_gqa=True)[0]
    if bias is not None:
        bias = F.pad(bias, (0, -bias.shape[-1] % 8))[..., : bias.shape[-1]].expand(*q.shape[:3], k.shape[2])
    return aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, p, causal, scale=scale)[0]


def revealed(attend, shape, dtype=torch.bfloat16):
    """The mask of `attend(q, k, v)`, which has to draw the same one each time."""
    q, k = (torch.zeros(*shape[:2], rows, 128, dtype=dtype, device=DEVICE) for rows in shape[2:])
    one_hot = torch.eye(shape[3], shape[3] + -shape[3] % 128, dtype=dtype, device=DEVICE)
    parts = [attend(q, k, each.expand_as(k).contiguous()) for each in one_hot.split(128, -1)]
    return torch.cat(parts, -1)[..., : shape[3]] != 0


def serving(**settings):
    return gems_dropout.use_gems(**{"attention": True, "min_elements": 0} | settings)
