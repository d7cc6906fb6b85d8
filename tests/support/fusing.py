"""Runs a model with and without `fuse`, and against fp64 under the same masks."""

import contextlib
import copy
import functools
import importlib.metadata
import importlib.util
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from packaging.requirements import Requirement
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

import gems_dropout
from helpers import DEVICE, ON_GPU, assert_same, generator_at, values


class Step(NamedTuple):
    outputs: list
    gradients: dict
    offset: int


def step(model, *inputs, call=None, autocast=None, backend=contextlib.nullcontext, dtype=None):
    """Forward and backward from a fixed generator. `dtype` is that to which floating inputs are cast."""
    inputs = [each.detach().to(dtype or each.dtype) if each.is_floating_point() else each for each in inputs]
    leaves = {f"input {at}": each.requires_grad_() for at, each in enumerate(inputs) if each.is_floating_point()}
    leaves |= {name: each for name, each in model.named_parameters() if each.requires_grad}
    torch.manual_seed(3)
    with generator_at(3) as generator, backend():
        with torch.autocast(DEVICE.type, autocast, enabled=autocast is not None):
            result = call(model, *inputs) if call else model(*inputs)
        outputs = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and each.requires_grad]
        grads = [values(*each.shape, dtype=torch.bfloat16, seed=9).half().to(each) for each in outputs]
        gradients = torch.autograd.grad(outputs, list(leaves.values()), grads, allow_unused=True)
        found = {name: each for name, each in zip(leaves, gradients, strict=True) if each is not None}
        return Step([each.detach() for each in outputs], found, generator.get_offset())


def without_cudnn():
    """As current PyTorch chooses."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def stock():
    """A CPU's own dropout follows another stream, so there the backend stands in for a GPU's."""
    return without_cudnn() if ON_GPU else gems_dropout.use_gems(attention=True)


class _Masks(torch.overrides.TorchFunctionMode):
    """Notes the mask of each `F.dropout`, or given masks, applies those."""

    def __init__(self, masks=None):
        super().__init__()
        self.is_replaying, self.masks = masks is not None, list(masks or ())

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if function is not F.dropout or not keywords["training"] or not keywords["p"]:
            return function(*arguments, **keywords)
        (input,) = arguments
        if self.is_replaying:
            return input * self.masks.pop(0) / (1 - keywords["p"])
        ones = input.new_ones(input.untyped_storage().nbytes() // input.element_size())
        dropped = function(ones.as_strided(input.shape, input.stride(), input.storage_offset()), **keywords)
        self.masks.append(dropped != 0)
        return dropped * input


def exact_step(model, *inputs, autocast=None, **options):
    noted = _Masks()

    @contextlib.contextmanager
    def noting():
        with stock(), noted:
            yield

    step(model, *inputs, autocast=autocast, backend=noting, **options)
    replaying = functools.partial(_Masks, noted.masks)
    return step(copy.deepcopy(model).double(), *inputs, backend=replaying, dtype=torch.float64, **options)


def _error(results, truths):
    return sum((each - truth).square().sum().item() for each, truth in zip(results, truths, strict=True)) ** 0.5


def assert_close_to(ours, theirs, exact=None):
    assert ours.offset == theirs.offset and ours.gradients.keys() == theirs.gradients.keys()
    for mine, other in zip(ours.outputs, theirs.outputs, strict=True):
        assert (mine.dtype, mine.shape, mine.squeeze().stride()) == (other.dtype, other.shape, other.squeeze().stride())
    if exact is None or ours.outputs[0].dtype == torch.float64:
        tolerance = 1e-9 if ours.outputs[0].dtype == torch.float64 else 2e-4
        for mine, other in zip(ours[:2], theirs[:2], strict=True):
            torch.testing.assert_close(mine, other, rtol=tolerance, atol=tolerance)
        return
    assert _error(ours.outputs, exact.outputs) <= 2 * _error(theirs.outputs, exact.outputs)
    for name, truth in exact.gradients.items():
        mine, other = (_error([each.gradients[name]], [truth]) for each in (ours, theirs))
        assert mine <= 2 * other, f"{name}: {mine:.3g} against stock's {other:.3g}"


def assert_faithful(model, *inputs, against_fp64=False, even_at_zero=False, **options):
    """The fused copy, after one step in which it has agreed with the model."""
    fused = gems_dropout.fuse(copy.deepcopy(model), even_at_zero=even_at_zero)
    exact = exact_step(model, *inputs, **options) if against_fp64 else None
    assert_close_to(*[step(each, *inputs, backend=stock, **options) for each in (fused, model)], exact)
    return fused


def sites(model):
    return {site.name: site for site in gems_dropout.fusion_report(model)}


def patterns_run(model):
    """Those of the fused modules, each of which must have run fused every time."""
    fused = [site for site in gems_dropout.fusion_report(model) if site.pattern]
    assert all(site.fused_calls and not site.unfused_calls for site in fused), gems_dropout.fusion_report(model)
    return {name for site in fused for name in site.pattern.split("; ")}


def seeded(make, *arguments, **keywords):
    """A training model whose biases and norms are not at their neutral starting values."""
    torch.manual_seed(1)
    model = make(*arguments, **keywords)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1 or not parameter.any():
                parameter.add_(torch.randn_like(parameter) / 10)
    return model.to(DEVICE).train()


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Dropout(0.2))


def module_from(text, file):
    """A Python module with that source."""
    file.write_text(text)
    spec = importlib.util.spec_from_file_location(file.stem, file)
    module = importlib.util.module_from_spec(spec)
    exec(compile(text, file, "exec"), vars(module))
    return module


@functools.cache
def vision_library(name):
    """timm or torchvision. scripts/environment.sh installs them apart, since torchvision pins its own PyTorch."""
    if importlib.util.find_spec("torchvision") is None:
        sys.path.append(str(Path(sys.prefix, "vision")))
        (pinned,) = [
            each for each in map(Requirement, importlib.metadata.requires("torchvision")) if each.name == "torch"
        ]
        # Its compiled ops do not load beside another PyTorch, and importing it asks for these two.
        for op in () if torch.__version__ in pinned.specifier else ("nms", "qnms"):
            torch.library.define(f"torchvision::{op}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
    return importlib.import_module(name)


class Calls(torch.nn.Module):
    """`function(*arguments)`. Its own dropout is there for `fuse` to expect one."""

    def __init__(self, function):
        super().__init__()
        self.function, self.dropout = function, torch.nn.Dropout()

    def forward(self, *arguments):
        return self.function(*arguments)


def fused_function(function, **settings):
    return gems_dropout.fuse(Calls(function), **settings)


def assert_identical(first, second):
    assert_same([*first.outputs, *first.gradients.values()], [*second.outputs, *second.gradients.values()])
    assert first.offset == second.offset


@contextlib.contextmanager
def counting_captures():
    """The list gets the class of each module that Dynamo is asked to capture."""
    from gems_dropout.fusion.capture import tracing

    captured, trace = [], tracing.trace
    with mock.patch.object(
        tracing,
        "trace",
        lambda call, *rest, **named: captured.append(type(call.arguments[0])) or trace(call, *rest, **named),
    ):
        yield captured
