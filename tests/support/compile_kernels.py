"""Compiles every kernel, on every walk, for a GPU that may be absent: `compile_kernels.py sm_90 [OPTION]`.

It makes an H100's plans for untouched CPU memory, compiles their launches, and prints a JSON line for each. It must
run without TRITON_INTERPRET, and with GEMS_DROPOUT_NATIVE=0.
"""

import contextlib
import functools
import itertools
import json
import math
import re
import sys
import types
import warnings

import torch
import triton
from triton.backends.compiler import GPUTarget

from gems_dropout import functional, fuse, ops
from gems_dropout.compiled.bits import write_bits, write_draw
from gems_dropout.compiled.fused_ops import fused_call
from gems_dropout.explicit.portable_dropout import PortableDropout
from gems_dropout.fusion.patterns.drop_path import joined
from gems_dropout.ops.attention.attending import Operands, problem_of
from gems_dropout.ops.attention.backward_kernels import dropout_attention_queries_kernel
from gems_dropout.ops.common import launching
from gems_dropout.ops.common.elementwise import empty_like
from gems_dropout.ops.common.redrawing import Keeps, Serving
from gems_dropout.ops.fused.dropout_attention.laid_out import LaidOutCall
from gems_dropout.ops.fused.dropout_linear.kernels import dropout_linear_kernel
from gems_dropout.ops.fused.fused_dropout.activations import ACTIVATIONS
from gems_dropout.ops.fused.lora_linear import LoraCall
from gems_dropout.ops.sdpa.calls import Backend, SdpaCall
from gems_dropout.ops.sdpa.fused_backends import plan_efficient
from gems_dropout.ops.sdpa.whole import plan_whole
from gems_dropout.recompute.fingerprints import Auditor
from gems_dropout.rng.keys import ToBeDrawn
from gems_dropout.rng.stock_stream import Revision, draw_fused
from gems_dropout.runtime import generator
from gems_dropout.runtime.compiling import driver_parameters
from gems_dropout.runtime.plan import H100, Draft, spec_of
from gems_dropout.runtime.private import triton_private
from gems_dropout.runtime.replayers import python_replayer
from gems_dropout.runtime.replayers.loaded_plan import LoadedPlan
from gems_dropout.runtime.replayers.planned_function import forget_plans
from gems_dropout.runtime.targets import Interpreter, target
from gems_dropout.stock import selfcheck
from gems_dropout.stock.probes import kinds_of
from gems_dropout.stock.table import OPS
from gems_dropout.tiling.vectors import Route

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_86": GPUTarget("cuda", 86, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def maps(size=16, dtype=torch.bfloat16):
    return empty(64, 256, size, size, dtype=dtype)


def channels_last():
    return empty(64, 16, 16, 256).permute(0, 3, 1, 2)


def with_backward(function, *tensors):
    output = function(*[tensor.requires_grad_() for tensor in tensors])
    torch.autograd.grad(output, tensors, torch.empty_like(output))


def fused(activation, width=4096, dtype=torch.bfloat16):
    def function(input, bias, residual):
        return functional.fused_dropout(input, 0.1, bias=bias, activation=activation, residual=residual)

    with_backward(function, empty(2048, width, dtype=dtype), empty(width, dtype=dtype), empty(2048, width, dtype=dtype))


def norm(kind, width=4096, dtype=torch.bfloat16):
    def function(input, residual, weight, bias):
        return functional.dropout_add_norm(input, residual, weight, bias, 0.1, norm=kind)

    with_backward(function, *[empty(*shape, dtype=dtype) for shape in [(2048, width)] * 2 + [(width,)] * 2])


def linear(rank=16, dtype=torch.bfloat16, weight_dtype=torch.float32):
    tensors = empty(2048, 4096, dtype=dtype), empty(rank, 4096, dtype=weight_dtype), empty(rank, dtype=weight_dtype)
    with_backward(lambda *tensors: functional.dropout_linear(*tensors, 0.1), *tensors)


def linear_in_tf32():
    torch.set_float32_matmul_precision("high")
    linear(dtype=torch.float32)
    torch.set_float32_matmul_precision("highest")


class Block(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = torch.nn.Linear(width, 2 * width), torch.nn.Linear(2 * width, width)
        self.dropout, self.norm, self.head = torch.nn.Dropout(0.1), torch.nn.LayerNorm(width), torch.nn.Linear(width, 8)

    def forward(self, x):
        x = self.norm(x + self.dropout(self.down(self.dropout(self.up(x).relu()))))
        return self.head(self.dropout(x + self.dropout(x)))


def pass_self_checks():
    selfcheck.verdicts.update(dict.fromkeys(kinds_of(OPS["dropout"], torch.device("cpu")), Revision.BLOCK_PER_VISIT))


def fused_block(width, dtype):
    """The row kernels on stock's stream."""
    pass_self_checks()
    with_backward(fuse(Block(width).to(dtype)), empty(64, width, dtype=dtype))


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.dropout = function, torch.nn.Dropout()

    def forward(self, *arguments):
        return self.function(*arguments)


def stochastic_depth(*, has_norm=False, skips=False):
    def with_norm(input, scale, residual):
        noise = (0.9 + torch.rand((8, 1, 1), dtype=residual.dtype)).floor()
        total = (input * scale).div(0.9) * noise + residual
        return total + torch.nn.functional.layer_norm(total, (768,), scale, scale)

    def function(input, scale, residual):
        if has_norm:
            return fuse(Calls(with_norm))(input, scale, residual)
        places = dict.fromkeys(("slots", "samples"), torch.zeros(8, dtype=torch.int32) if skips else None)
        settings = {"recipe": "floor", "is_residual_first": False, "inplace": False}
        return joined(0.1, input=input, scale=scale, residual=residual, **settings, **places)

    with_backward(
        function, empty(8, 197, 768), empty(768, dtype=torch.float32), empty(8, 197, 768, dtype=torch.float32)
    )


def lora(rank, adapter_dtype):
    """Over a bf16 base's result."""
    pass_self_checks()

    def function(input, down, up):
        linear = torch.nn.functional.linear
        update = linear(linear(torch.nn.functional.dropout(input.to(adapter_dtype), 0.1), down), up)
        return (input + update * 2.0).to(input.dtype)

    with_backward(
        fuse(Calls(function)),
        empty(4096, 4096),
        empty(rank, 4096, dtype=adapter_dtype),
        empty(4096, rank, dtype=adapter_dtype),
    )


def attention(keys=512, width=64, dtype=torch.bfloat16):
    def function(scores, values, bias):
        return functional.softmax_dropout_matmul(scores, values, 0.1, scale=0.3, bias=bias)

    with_backward(function, *[empty(*shape, dtype=dtype) for shape in [(3, 512, keys), (3, keys, width), (512, keys)]])


class WrittenOut(torch.nn.Module):
    def forward(self, scores, values, bias):
        scores = (scores * 0.3 + bias).masked_fill(bias.bool(), -1e4)
        weights = torch.nn.functional.dropout(scores.softmax(-1), 0.1)
        return weights @ values, weights


def fused_attention(queries=512, keys=512, width=64, dtype=torch.bfloat16):
    """With a gradient through the weights too."""
    pass_self_checks()
    tensors = [empty(*shape, dtype=dtype).requires_grad_() for shape in [(3, queries, keys), (3, keys, width), (keys,)]]
    results = fuse(WrittenOut())(*tensors)
    torch.autograd.grad(results, tensors, [*map(torch.empty_like, results)])


def written_out_attention(filler, dtype=torch.bfloat16, depth=64):
    """From the queries and keys on: with a fill alone, or after two biases."""
    pass_self_checks()

    def function(q, k, v, bias):
        scores = q @ k.mT * 0.125
        scores = scores if filler == -math.inf else scores + bias + bias[0].detach().float()
        weights = scores.masked_fill(bias[0].bool(), filler).softmax(-1).to(dtype)
        return torch.nn.functional.dropout(weights, 0.1) @ v + bias.sum()

    shapes = [(2, 3, 512, depth)] * 3 + [(3, 512, 512)]
    with_backward(fuse(Calls(function)), *[empty(*shape, dtype=dtype) for shape in shapes])


def masked_attention():
    attend = functools.partial(functional.dropout_attention, p=0.1, bias=empty(512, dtype=torch.bool))
    with_backward(attend, *[empty(2, 3, 512, 64) for _ in range(3)])


def whole_attention(length=512, depth=64, dtype=torch.bfloat16):
    def function(q, k, v, bias):
        return functional.dropout_attention(q, k, v, 0.1, bias=bias)

    shapes = [(2, 3, length, depth)] * 3 + [(3, length, length)]
    with_backward(function, *[empty(*shape, dtype=dtype) for shape in shapes])


def sdpa(planner, backend, *, is_captured=False):
    tensors = [empty(2, 3, 512, 64).requires_grad_(planner is plan_whole) for _ in range(3)]
    operands = Operands(*itertools.starmap(spec_of, enumerate(tensors)), None)
    call = SdpaCall(backend, operands, problem_of(operands, diagonal=None), 0.1, 0.125)
    device = torch.device("cpu")
    loaded = LoadedPlan(planner(Draft(target.chip(device), device, 3, is_captured=is_captured), call), device)
    if (output := python_replayer.run(loaded, tensors)[0]).requires_grad:
        output.backward(torch.empty_like(output))


def planned(planner, *, is_captured):
    """For plans that only a backend or a GPU's generator would ask for."""
    input = maps().requires_grad_()
    prepared = LoadedPlan(
        planner(Draft(H100, input.device, 1, is_captured=is_captured), spec_of(0, input)), input.device
    )
    (output,) = python_replayer.run(prepared, [input])
    if output.requires_grad:
        output.backward(torch.empty_like(output))


def served(name, keeps, *, is_captured=False):
    serving = Serving(Revision.BLOCK_PER_VISIT, keeps)
    planned(lambda draft, input: OPS[name].plan(draft, serving, input, 0.1, True), is_captured=is_captured)


def packed_bits(like):
    draft = Draft(H100, like.device, 1)
    mask = draw_fused(draft, spec_of(0, like), 0.9, Revision.BLOCK_PER_VISIT)
    write_bits(draft, mask.again(write_draw(draft, mask)), tuple(like.shape), tuple(range(like.dim())))
    LoadedPlan(draft.finish(), like.device)


def in_compiled_code():
    """There the seed and offset come from a tensor."""
    pass_self_checks()

    def call(name, fields, stream, like=None):
        shape = (*fields.input.shape[:-1], -1)
        mask = {"stream": stream, "probability": 0.9, "dtype": torch.bfloat16, "like": like}
        return fused_call(name=name, fields=vars(fields), **mask, shape=shape)

    def attend(stream, *factors):
        return call("compiled_sdpa", LaidOutCall(*factors, None, False, None), stream)

    def adapt(input, down, up):
        fields = LoraCall(input, down, up, empty(512, 512), None, None, 2.0, torch.bfloat16, tf32=False)
        return call("compiled_lora", fields, "dropout", input)

    for stream in ("flash", "efficient"):
        with_backward(functools.partial(attend, stream), *[empty(2, 3, 512, 64) for _ in range(3)])
    with_backward(adapt, empty(2048, 512), empty(16, 512), empty(512, 16))


def with_drawn_key(*, is_captured):
    def plan(draft, input):
        dropout, output = PortableDropout(0.1, "inverted", input.strides, 0), empty_like(draft, input)
        dropout.launch(draft, output, input, ToBeDrawn(in_kernel=True), is_needed_again=True)
        return draft.finish(output)

    planned(plan, is_captured=is_captured)


def fingerprints():
    for each in (maps(), maps(dtype=torch.float64)[..., :3]):
        Auditor().fingerprint(each)


# On these, every access to the tensors must be 16 bytes wide.
FAST = {
    "dropout": lambda: served("dropout", Keeps.DRAW),
    "in a graph": lambda: served("dropout", Keeps.DRAW, is_captured=True),
    "in a checkpoint": lambda: served("alpha_dropout", Keeps.STOCKS_TENSOR),
    "drawn key": lambda: with_drawn_key(is_captured=False),
    "drawn key in a graph": lambda: with_drawn_key(is_captured=True),
    "native": lambda: ops.dropout(maps(), 0.1),
    "native fp32": lambda: ops.dropout(maps(dtype=torch.float32), 0.1),
    "native backward": lambda: ops.native_dropout_backward(maps(), maps(dtype=torch.bool), 1.1),
    "column slice": lambda: ops.dropout(empty(1024, 12288)[:, :4096], 0.1),
    "in place": lambda: ops.dropout_(maps(), 0.1),
    "alpha": lambda: ops.alpha_dropout(maps(dtype=torch.float16), 0.1),
    "feature": lambda: ops.feature_dropout(maps(), 0.1),
    "feature channels-last": lambda: ops.feature_dropout(channels_last(), 0.1),
    "feature 7 x 7": lambda: ops.feature_dropout(maps(7), 0.1),
    "portable": lambda: functional.dropout(maps(), 0.1),
    "portable channels-last": lambda: functional.dropout(channels_last(), 0.1, key=1),
    "drop_path": lambda: functional.drop_path(maps(), 0.1),
    "bias and residual": lambda: fused(None),
    "gelu": lambda: fused("gelu"),
    "layer norm": lambda: norm("layer"),
    "linear": linear,
    "lora": lambda: lora(256, torch.bfloat16),
    "fp32 lora": lambda: lora(128, torch.float32),
    "fused block": lambda: fused_block(256, torch.bfloat16),
    "stochastic depth": stochastic_depth,
    "skipped samples": lambda: stochastic_depth(skips=True),
    "stochastic depth and norm": lambda: stochastic_depth(has_norm=True),
    "attention": attention,
    "fused attention": fused_attention,
    "whole attention": whole_attention,
    "flash": lambda: sdpa(plan_whole, Backend.FLASH_ATTENTION),
}
OTHERS = {
    "masked attention": masked_attention,
    "causal fill": lambda: written_out_attention(-math.inf),
    "two biases and a fill": lambda: written_out_attention(-1e4),
    "fp64": lambda: ops.alpha_dropout(maps(dtype=torch.float64), 0.1),
    "odd length": lambda: ops.dropout(empty(100001), 0.1),
    "misaligned": lambda: ops.dropout_(empty(100001)[1:], 0.1),
    "64-bit indices": lambda: ops.dropout(empty(2**16, 2**15 + 8)[:, : 2**15], 0.1),
    "portable odd length": lambda: functional.dropout(empty(100001), 0.1),
    "portable transposed": lambda: functional.dropout(empty(65, 33).T, 0.1),
    "keep_mask": lambda: functional.keep_mask((64, 64), 0.1, 1),
    "exact gelu": lambda: fused("gelu", 1001, torch.float64),
    "frozen weight": lambda: with_backward(
        lambda bias: functional.dropout_add_norm(empty(8, 64), None, empty(64), bias), empty(64)
    ),
    "fused in eval": lambda: functional.fused_dropout(empty(8, 64), 0.1, False, residual=empty(8, 64)),
    "norm in eval": lambda: functional.dropout_add_norm(empty(8, 64), empty(8, 64), empty(64), training=False),
    "rank 128": lambda: linear(128, torch.float16),
    "fp32 linear": lambda: [linear(rank, torch.float32) for rank in (3, 40)],
    "tf32 linear": linear_in_tf32,
    "fp64 linear": lambda: linear(40, torch.float64, torch.float64),
    "odd fused block": lambda: fused_block(33, torch.float32),
    "bits": lambda: [packed_bits(each) for each in (maps(), maps(dtype=torch.float32), maps()[..., :8], empty(101))],
    "fingerprints": fingerprints,
    "odd attention": lambda: fused_attention(101, 509, 40, torch.float16),
    "fp32 attention": lambda: attention(dtype=torch.float32),
    "efficient in a graph": lambda: sdpa(
        functools.partial(plan_efficient, computes_logsumexp=True), Backend.EFFICIENT_ATTENTION, is_captured=True
    ),
    "math": lambda: sdpa(plan_whole, Backend.MATH),
    "in compiled code": in_compiled_code,
    "idle quarter": lambda: norm("rms", 2560),
    "fp16 norm": lambda: norm("layer", 768, torch.float16),
    "rms norm": lambda: norm("rms", 101, torch.float64),
    **{name: lambda name=name: fused(name, dtype=torch.float32) for name in ACTIVATIONS if name != "gelu"},
}
# The widest tiles of each size, for a chip with 64 KB of shared memory.
ON_A_SMALL_CHIP = {
    "fused": lambda: fused_attention(dtype=torch.float16),
    "fused, wide": lambda: fused_attention(width=256, dtype=torch.float16),
    "fused, fp32": lambda: fused_attention(width=128, dtype=torch.float32),
    "wide fp32": lambda: attention(width=256, dtype=torch.float32),
    "odd rows": lambda: attention(509, 128, torch.float16),
}
# Those of each size where the scores are a product, which sm_86 and gfx942 must hold too.
PRODUCTS = {
    f"{depth} {dtype}": functools.partial(whole_attention, 333, depth, dtype)
    for depth, dtype in [(64, torch.float16), (128, torch.bfloat16), (256, torch.float16), (64, torch.float32)]
}
SHARED_BYTES = {"sm_80": 163 * 1024, "sm_86": 99 * 1024, "sm_90": H100.shared_memory_bytes, "gfx942": 2**16}
# These are slow, and add no kernel, dtype or kind of product to the rest.
SLOW = {"in compiled code", "rms norm", "frozen weight", "idle quarter", "fp16 norm", *ACTIVATIONS} - {"gelu"}


def parameters_agree(launch, ptx):
    """Whether the words that a replayer hands to the driver are those that the kernel declares."""
    _, values, patches = driver_parameters(launch)
    filled = {at for at, _ in patches}

    def kind(at, value):
        is_narrow = type(value) is int and value < 2**31 and at not in filled
        return "f64" if isinstance(value, float) else "u32" if is_narrow else "u64"

    declared = re.findall(r"\.param \.(\w+)", ptx.partition(".entry")[2].partition(")")[0])
    return declared == [*itertools.starmap(kind, enumerate(values)), "u64", "u64"]


def describe(case, launch, compiled):
    functions = [launch.kernel, *[each.keep.value for each in launch.arguments if isinstance(each, Route)]]
    functions += [each.keep.value for each in launch.arguments if hasattr(each, "group")]
    names = [f"{each.fn.__module__}.{each.fn.__name__}" for each in functions]
    stores = re.findall(r"st\.global\S*", compiled.asm.get("ptx", ""))
    loads = re.findall(r"ld\.global\S*|cp\.async\.cg\S*", compiled.asm.get("ptx", ""))
    wide = [any(".v4.b32" in each or "cp.async" in each for each in accesses) for accesses in (loads, stores)]
    if launch.kernel in (dropout_linear_kernel, dropout_attention_queries_kernel):
        wide.pop()  # It stores only its narrow output.
    agree = "ptx" not in compiled.asm or parameters_agree(launch, compiled.asm["ptx"])
    return {
        "case": case,
        "functions": names,
        "bytes": len(compiled.kernel),
        "wide": all(wide),
        "agree": agree,
        "shared": compiled.metadata.shared,
    }


def compile_all(gpu, cases, report, chip=H100):
    chip = chip._replace(is_nvidias=gpu.startswith("sm"), is_hopper=gpu == "sm_90")
    target.serves, target.chip, target.is_capturing = lambda tensor: True, lambda device: chip, lambda device: False
    LoadedPlan.start = lambda loaded, at, values: None
    target.allocate = Interpreter().allocate
    target.default_generator = lambda device: torch.default_generator
    generator.PYTHON_TAKES_TWO_STEPS = False
    launching._revisions[torch.device("cpu")] = Revision.BLOCK_PER_VISIT
    python_replayer._call_aten = lambda call, slots: None
    warnings.filterwarnings("error", "gems_dropout: a kernel")
    triton.runtime.driver.set_active(types.SimpleNamespace(get_current_target=lambda: TARGETS[gpu]))
    torch.cuda.device, triton_private.load, load = contextlib.nullcontext, lambda *compiled: None, target.load
    for case, run in cases.items():
        target.load = lambda launch, *rest, case=case: report(case, launch, load(launch, *rest).compiled)
        forget_plans()
        run()


if __name__ == "__main__":
    chosen = {name: run for name, run in (FAST | OTHERS).items() if "--quick" not in sys.argv or name not in SLOW}
    chip = H100
    if "--small" in sys.argv:
        chosen, chip = ON_A_SMALL_CHIP, H100._replace(shared_memory_bytes=2**16)
    if "--products" in sys.argv:
        chosen, chip = PRODUCTS, H100._replace(shared_memory_bytes=SHARED_BYTES[sys.argv[1]])
    compile_all(sys.argv[1], chosen, lambda *compiled: print(json.dumps(describe(*compiled)), flush=True), chip)
