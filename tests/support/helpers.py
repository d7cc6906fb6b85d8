import contextlib
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import hypothesis.strategies as st
import torch

import gems_dropout
import quick_interpreter
import reference

ROOT = Path(__file__).parents[2]
ON_GPU = gems_dropout.device != "cpu"
IS_NATIVE = os.environ.get("GEMS_DROPOUT_NATIVE") != "0"
DEVICE = torch.device(gems_dropout.device, 0 if ON_GPU else None)
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

if ON_GPU:
    _gpu = torch.cuda.get_device_properties(DEVICE)
    THREADS = _gpu.multi_processor_count * _gpu.max_threads_per_multi_processor
else:
    THREADS = 768  # An emulated GPU so small that small tensors take several visits.
    quick_interpreter.install()


def values(*shape, dtype=torch.float32, seed=0):
    """Seeded, and not from the generator under test."""
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def leaf(*shape, **options):
    return values(*shape, **options).requires_grad_()


def assert_same(actual, expected):
    """Bit for bit, except that NaNs are all alike."""
    if isinstance(expected, list | tuple):
        for each in zip(actual, expected, strict=True):
            assert_same(*each)
    elif isinstance(expected, torch.Tensor):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        actual, expected = actual.detach(), expected.detach().to(actual.device)
        bits = BITS[actual.element_size()]
        differing = int(((actual.view(bits) != expected.view(bits)) & ~(actual.isnan() & expected.isnan())).sum())
        assert differing == 0, f"{differing} of {actual.numel()} elements differ"
    else:
        assert actual == expected


def assert_at_chance(first, second, p):
    chance = p * p + (1 - p) * (1 - p)
    # Wide enough for overlapping pairs too, whose agreements are correlated unless p is 0.5.
    variance = chance * (1 - chance) + 2 * (p**3 + (1 - p) ** 3 - chance**2)
    assert abs((first == second).double().mean().item() - chance) < 5 * math.sqrt(variance / first.numel())


def rng_state():
    return torch.cuda.get_rng_state() if ON_GPU else torch.get_rng_state()


def set_rng_state(state):
    (torch.cuda.set_rng_state if ON_GPU else torch.set_rng_state)(state)


@contextlib.contextmanager
def generator_at(seed, offset=0, threads=THREADS):
    """The GPU's generator or an emulated one, either of which has `get_offset`."""
    if ON_GPU:
        generator = torch.cuda.default_generators[0].manual_seed(seed)
        generator.set_offset(offset)
        yield generator
    else:
        with gems_dropout.testing.emulate_cuda(
            seed, offset, multiprocessors=threads // 256, threads_per_multiprocessor=256
        ) as generator:
            yield generator


def served(name=None):
    return sum(op.triton_calls for key, op in gems_dropout.stats().items() if name in (None, key))


def reasons(name=None):
    return {reason for key, op in gems_dropout.stats().items() if name in (None, key) for reason in op.stock_calls}


def stock(name):
    """`torch.<name>` on a GPU. Under the interpreter, the reference, seeded as a served CPU call is."""
    if ON_GPU:
        return getattr(torch, name)

    def emulated(input, p, train):
        seed = int(torch.empty((), dtype=torch.int64).random_(-(2**63), None)) % 2**64
        return reference.stock_dropout(name, input, p, reference.Gpu(seed, 0))[0]

    return emulated


def assert_like_stock(program, name="dropout", *, reason=None):
    """`program(op)` gives stock's results and generator state. Triton serves the op unless a `reason` is given."""
    torch.manual_seed(5)
    expected = program(getattr(torch, name) if reason else stock(name)), rng_state()
    gems_dropout.reset_stats()
    torch.manual_seed(5)
    with gems_dropout.use_gems(min_elements=0):
        actual = program(getattr(torch, name)), rng_state()
    assert_same(actual, expected)
    if reason:
        assert reason in reasons(name) and not served(name)
    else:
        assert served(name) and not reasons(name)


def with_gradient(function, input, grad=None):
    output = function(input)
    grad = values(*output.shape, dtype=output.dtype, seed=1) if grad is None else grad
    return output, *torch.autograd.grad(output, input, grad)


def parents_of(tensor):
    """The nodes that its own sends gradients to."""
    return [node for node, _ in tensor.grad_fn.next_functions if node]


def saved_by(function):
    """The tensors that autograd saves during the call."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda same: same):
        function()
    return saved


class Arrangement(NamedTuple):
    """A way to lay a shape out in memory."""

    order: tuple
    steps: tuple  # 0 expands a dimension, and 2 takes every second index
    padding: int
    offset: int

    def tensor(self, shape, dtype, seed=0):
        strides, reach = [0] * len(shape), 1
        for dim in self.order:
            strides[dim] = reach * self.steps[dim]
            reach = reach * max(shape[dim] * self.steps[dim], 1) + self.padding
        return values(reach + self.offset, dtype=dtype, seed=seed).as_strided(shape, strides, self.offset)


def arrangements(rank, *, overlapping=True):
    steps = st.tuples(*[st.sampled_from([1, 1, 1, 2, 0] if overlapping else [1, 1, 2])] * rank)
    orders, offsets = st.permutations(range(rank)), st.sampled_from([0, 0, 1, 2, 4])
    dense = st.builds(Arrangement, orders, st.just((1,) * rank), st.just(0), offsets)
    return dense | st.builds(Arrangement, orders, steps, st.sampled_from([0, 3, 8]), offsets)


def shapes(least_rank=0):
    sizes = st.sampled_from([8, 3, 16, 1, 2, 7, 4, 33])
    return st.lists(sizes, min_size=least_rank, max_size=4).map(tuple).filter(lambda shape: math.prod(shape) < 20000)


probabilities = st.sampled_from([0.1, 0.5, 0.015]) | st.floats(0.001, 0.999)

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "column_slice": lambda x: torch.cat([x, x, x], -1)[..., : x.shape[-1]],
    "channels_last_every_second": lambda x: LAYOUTS["channels_last"](x.repeat_interleave(2, -1))[..., ::2],
    "offset_1": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "expanded": lambda x: x[:1].expand(x.shape),
}


def run_python(*arguments, env=None, timeout=900, **options):
    """`env` changes the environment, where None removes a variable."""
    environment = {name: value for name, value in (os.environ | (env or {})).items() if value is not None}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout, **options)


def output_of(*arguments, **options):
    result = run_python(*arguments, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


def all_printed_by(*arguments, **options):
    """stdout, and then stderr."""
    result = run_python(*arguments, **options)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout + result.stderr


def _wait_for_capture():
    """PyTorch 2.11 writes a graph's seed and offset on the capture's stream, and on the current one for each replay.
    Nothing orders the two, so on a busy GPU a replay may draw from the seed of its capture."""
    torch.cuda.synchronize()


def captured(step):
    """A CUDA graph of `step`, warmed up on a side stream, and the results that each replay overwrites."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    _wait_for_capture()
    return graph, results


def graphed_callable(function, input):
    graphed = torch.cuda.make_graphed_callables(function, (input,))
    _wait_for_capture()
    return graphed


def replays(graph, results, seed):
    torch.manual_seed(seed)
    return [graph.replay() or [each.clone() for each in results] for _ in range(3)]
