"""Runs on each of four gloo ranks: `ranks.py RANK DIRECTORY`. It writes each check's error, or None."""

import datetime
import itertools
import json
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils.checkpoint import checkpoint

import gems_dropout
import reference
from gems_dropout import functional
from helpers import (
    DEVICE,
    ON_GPU,
    assert_at_chance,
    assert_like_stock,
    assert_same,
    leaf,
    reasons,
    rng_state,
    set_rng_state,
    values,
    with_gradient,
)

WORLD = 4
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function


def shard(tensor, mesh, placements):
    return distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None).requires_grad_(tensor.requires_grad)


def assert_slices_match(function, expected, shape, mesh, placements):
    # In place, autograd adds a zero to the gradient, which would lose the sign of a dropped negative.
    input, grad = leaf(*shape), values(*shape, seed=1).abs()
    sharded = shard(input, mesh, placements), shard(grad, mesh, placements)
    with CommDebugMode() as communication:
        actual = with_gradient(function, *sharded)
    assert communication.get_total_counts() == 0
    for ours, whole in zip(actual, with_gradient(expected, input, grad), strict=True):
        assert ours.placements == tuple(placements) and ours.shape == whole.shape
        assert_same(ours.to_local(), shard(whole, mesh, placements).to_local())


@check
def shards_get_their_slice_of_the_whole_mask(line, grid):
    ours, theirs = lambda x: functional.dropout(x, 0.3, key=5), lambda x: reference.portable_dropout(x, 0.3, 5)
    for shape, placement in itertools.product([(8, 1024), (5, 3)], [Shard(0), Shard(1), Replicate()]):
        assert_slices_match(ours, theirs, shape, line, [placement])  # (5, 3) has uneven and empty shards.
    for placements in [Shard(0), Shard(2)], [Shard(1), Shard(1)], [Replicate(), Shard(2)]:
        assert_slices_match(ours, theirs, (3, 7, 10), grid, placements)


@check
def shared_dimensions_and_writing_in_place(line, grid):
    for dim in range(3):
        assert_slices_match(
            lambda x: functional.feature_alpha_dropout(x.clone(), 0.3, True, True, key=5),
            lambda x: reference.portable_dropout(x, 0.3, 5, (2,), alpha=True),
            (6, 9, 8),
            line,
            [Shard(dim)],
        )


def gathered(tensor):
    copies = [torch.empty_like(tensor, device="cpu") for _ in range(WORLD)]
    dist.all_gather(copies, tensor.detach().cpu())
    return copies


@check
def ranks_seeded_apart_get_the_first_ranks_masks(line, grid):
    whole = torch.ones(8, 256, device=DEVICE)
    torch.manual_seed(100)
    expected = [functional.dropout(whole) for _ in range(2)]
    assert_at_chance(*expected, 0.5)
    for mesh in (line, grid):
        torch.manual_seed(100 + dist.get_rank())
        for mask in expected:
            assert_same(functional.dropout(shard(whole, mesh, [Replicate()] * mesh.ndim)).to_local(), mask)
            if dist.get_rank():
                torch.rand(9, device=DEVICE)  # A rank's own draws must not matter.


@check
def a_run_resumes_from_each_ranks_generator_state(line, grid):
    def masks(count, **source):
        return [functional.dropout(ones, **source).to_local() for _ in range(count)]

    ones, private = shard(torch.ones(8, 256, device=DEVICE), line, [Shard(0)]), torch.Generator(DEVICE)
    for source in ({}, {"generator": private}):
        torch.manual_seed(dist.get_rank())
        private.manual_seed(dist.get_rank())
        masks(2, **source)
        states, unbroken = (rng_state(), private.get_state()), masks(3, **source)
        torch.manual_seed(77)  # as a new process would
        source = {name: torch.Generator(DEVICE).set_state(states[1]) for name in source}
        set_rng_state(states[0])
        assert_same(masks(3, **source), unbroken)


@check
def checkpointing_recomputes_the_agreed_mask(line, grid):
    for reentrant in (False, True):
        input = shard(torch.ones(8, 64, device=DEVICE, requires_grad=True), line, [Shard(0)])
        output = checkpoint(lambda x: functional.dropout(x).square(), input, use_reentrant=reentrant)
        output.to_local().sum().backward()
        assert_same(input.grad.to_local(), 2 * output.to_local())


@check
def a_partial_sum_is_reduced_first(line, grid):
    partial = DTensor.from_local(torch.full((4, 8), dist.get_rank() + 1.0, device=DEVICE), line, [Partial()])
    expected = reference.portable_dropout(torch.full((4, 8), 10.0), 0.3, 5, alpha=True)
    assert_same(functional.alpha_dropout(partial, 0.3, True, key=5).to_local(), expected)
    with pytest.raises(ValueError, match="partial"):
        functional.dropout(partial, inplace=True)


@check
def fused_ops_sum_their_parameters_gradients(line, grid):
    def both(input, residual, weight, bias):
        hidden = functional.fused_dropout(input, 0.3, bias=bias, activation="gelu", residual=residual, key=1)
        return functional.dropout_add_norm(hidden, residual, weight, bias, 0.3, key=2)

    rows, columns, grad = [leaf(5, 6, 16, seed=n) for n in (0, 1)], [leaf(16, seed=n) for n in (2, 3)], values(5, 6, 16)
    whole = both(*rows, *columns)
    expected = [whole, *torch.autograd.grad(whole, rows + columns, grad)]
    for mesh, placements in (line, [Shard(0)]), (line, [Shard(1)]), (grid, [Shard(0), Shard(1)]):
        leaves = [shard(each, mesh, placements) for each in rows]
        leaves += [shard(each, mesh, [Replicate()] * mesh.ndim) for each in columns]
        output = both(*leaves)
        actual = [output, *torch.autograd.grad(output, leaves, shard(grad, mesh, placements))]
        for ours, theirs in zip(actual[:3], expected, strict=False):
            torch.testing.assert_close(ours.to_local(), shard(theirs, mesh, placements).to_local())
        for ours, theirs in zip(actual[3:], expected[3:], strict=True):
            assert ours.placements == (Partial(),) * mesh.ndim
            torch.testing.assert_close(sum(gathered(ours.to_local())), theirs.cpu(), rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match="last dimension"):
        functional.dropout_add_norm(shard(rows[0], line, [Shard(2)]), None, columns[0])


@check
def dropout_linear_takes_sharded_rows_and_columns(line, grid):
    input, weight, bias = leaf(5, 6, 16), leaf(3, 16, seed=1), leaf(3, seed=2)
    whole = functional.dropout_linear(input, weight, bias, 0.3, key=1)
    (expected,) = torch.autograd.grad(whole.sum(), weight)
    for dim in range(3):
        replica = shard(weight, line, [Replicate()])
        output = functional.dropout_linear(shard(input, line, [Shard(dim)]), replica, bias, 0.3, key=1)
        assert output.shape == whole.shape
        if dim < 2:
            torch.testing.assert_close(output.to_local(), shard(whole, line, [Shard(dim)]).to_local())
            (grad,) = torch.autograd.grad(output.to_local().sum(), replica)
            torch.testing.assert_close(sum(gathered(grad.to_local())), expected.cpu(), rtol=1e-4, atol=1e-4)
        else:
            assert output.placements == (Partial(),)
            torch.testing.assert_close(sum(gathered(output.to_local())), whole.cpu(), rtol=1e-4, atol=1e-4)


@check
def whole_attention_keeps_its_mask_when_sharded_by_batch_or_head(line, grid):
    def attend(q, k, v, bias):
        return functional.dropout_attention(q, k, v, 0.3, bias=bias, causal=True, key=1)

    tensors = [leaf(4, 8, 5, 16), leaf(4, 4, 7, 16, seed=1), leaf(4, 4, 7, 16, seed=2), leaf(4, 8, 5, 7, seed=3)]
    expected = [whole := attend(*tensors), *torch.autograd.grad(whole, tensors, whole)]
    for mesh, placements in [(line, [Shard(0)]), (line, [Shard(1)]), (grid, [Shard(0), Shard(1)])]:
        leaves = [shard(each, mesh, placements) for each in tensors]
        output = attend(*leaves)
        for ours, theirs in zip([output, *torch.autograd.grad(output, leaves, output)], expected, strict=True):
            torch.testing.assert_close(ours.to_local(), shard(theirs, mesh, placements).to_local())
    replicated = [shard(each, line, [Replicate()]) for each in tensors]
    with pytest.raises(ValueError, match="by batch or by head"):
        attend(shard(tensors[0], line, [Shard(2)]), *replicated[1:])
    with pytest.raises(ValueError, match="2 heads of keys and values"):
        attend(shard(tensors[0], line, [Shard(1)]), replicated[1][:, :2], replicated[2][:, :2], None)


@check
def attention_takes_sharded_batches_heads_and_queries(line, grid):
    def attend(scores, rows, bias):
        return functional.softmax_dropout_matmul(scores, rows, 0.3, bias=bias, key=1)

    tensors, grad = [leaf(4, 4, 8, 7), leaf(4, 1, 7, 3, seed=1), leaf(4, 8, 7, seed=2)], values(4, 4, 8, 3)
    whole = attend(*tensors)
    expected = [whole, *torch.autograd.grad(whole, tensors, grad)]
    # The placements of the scores, the values and the bias.
    for placements in [
        (Shard(0), Shard(0), Replicate()),
        (Shard(1), Replicate(), Shard(0)),
        (Shard(2), Replicate(), Shard(1)),
    ]:
        leaves = [shard(each, line, [placement]) for each, placement in zip(tensors, placements, strict=True)]
        output = attend(*leaves)
        actual = [output, *torch.autograd.grad(output, leaves, shard(grad, line, placements[:1]))]
        for ours, theirs, placement in zip(actual, expected, (placements[0], *placements), strict=True):
            if placement.is_shard():
                torch.testing.assert_close(
                    ours.to_local(), shard(theirs, line, [placement]).to_local(), rtol=1e-4, atol=1e-4
                )
            else:
                assert ours.placements == (Partial(),)
                torch.testing.assert_close(sum(gathered(ours.to_local())), theirs.cpu(), rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match="last dimension"):
        attend(shard(tensors[0], line, [Shard(3)]), shard(tensors[1], line, [Replicate()]), None)
    with pytest.raises(ValueError, match="values must be one too"):
        attend(shard(tensors[0], line, [Shard(0)]), tensors[1], None)


@check
def compiled_shards_equal_eager(line, grid):
    compiled = torch.compile(lambda x: functional.dropout(x, 0.3, key=5), fullgraph=True, backend="aot_eager")
    expected = shard(reference.portable_dropout(values(8, 16), 0.3, 5), line, [Shard(1)])
    assert_same(compiled(shard(values(8, 16), line, [Shard(1)])).to_local(), expected.to_local())


@check
def the_backend_hands_dtensors_to_stock(line, grid):
    def program(op):
        input = shard(leaf(8, 64), line, [Shard(0)])
        return [each.to_local() for each in with_gradient(lambda x: op(x, 0.3, True), input, input.detach())]

    torch.manual_seed(5)
    expected = program(torch.dropout)
    torch.manual_seed(5)
    gems_dropout.reset_stats()
    with gems_dropout.use_gems(min_elements=0):
        actual = program(torch.dropout)
    assert "special tensor or dispatch mode" in reasons("dropout")
    if ON_GPU:  # The shard's own `native_dropout` is served, and under the interpreter its stream is not the CPU's.
        assert_same(actual, expected)
    assert_same(*actual)


@check
def ddp_gives_stocks_gradients(line, grid):
    class Model(torch.nn.Linear):
        def forward(self, input, op):
            return op(super().forward(input), 0.3, True)

    def program(op):
        model = torch.nn.parallel.DistributedDataParallel(Model(8, 8, device=DEVICE))
        model(values(6, 8, seed=dist.get_rank()), op).square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_like_stock(program)


if __name__ == "__main__":
    rank, directory = int(sys.argv[1]), Path(sys.argv[2])
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
        torch.cuda.init()
    store, timeout = f"file://{directory}/store", datetime.timedelta(seconds=90)
    dist.init_process_group("gloo", store, timeout, WORLD, rank)
    meshes, errors = [init_device_mesh(DEVICE.type, shape) for shape in ((WORLD,), (2, 2))], {}
    for name, function in CHECKS.items():
        try:
            errors[name] = function(*meshes)
        except Exception:
            errors[name] = traceback.format_exc()
        (directory / f"{rank}.json").write_text(json.dumps(errors))
    dist.destroy_process_group()
