"""Plans attention from the queries and keys on, on any mask. SDPA's overrides and the explicit op both come here."""

import math
from typing import NamedTuple

import torch

from gems_dropout.ops.attention.aligning import PACKED, aligned_copy, compact, has_aligned_rows, is_aligned
from gems_dropout.ops.attention.backward_kernels import Incoming, Softmax
from gems_dropout.ops.attention.forward_kernel import Written
from gems_dropout.ops.attention.launching import Launcher, Wanted
from gems_dropout.ops.attention.logits import Logits
from gems_dropout.ops.attention.problem import MAX_WIDTH, Problem, group_of
from gems_dropout.ops.attention.tiles import PreciseOutput
from gems_dropout.ops.common.checks import broadcasts
from gems_dropout.ops.common.rowwise import Spec
from gems_dropout.rng.mask import Mask
from gems_dropout.runtime import reasons
from gems_dropout.runtime.compiling import constant
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.plan import ALIGNMENT, AtenCall, Draft, TensorSpec
from gems_dropout.tiling.batches import Matrices, broadcast_to, matrices

KERNEL_TYPES = (torch.float16, torch.bfloat16, torch.float32)
MANY_SHARERS = 8


class Operands(NamedTuple):
    """Or their gradients. Rows may be padded, and a bias is added, or True where a key counts, or that packed."""

    queries: TensorSpec
    keys: TensorSpec
    values: TensorSpec
    bias: Spec


def problem_of(operands: Operands, *, diagonal: int | None, tf32: bool = False) -> Problem:
    """Declines what no kernel takes."""
    queries, keys, values, bias = operands
    group = all(len(each.shape) > 1 for each in operands[:3]) and group_of(queries.shape, keys.shape, values.shape)  # type: ignore[union-attr]
    if not group or keys.shape[-1] != queries.shape[-1] or keys.shape[-2] != values.shape[-2]:
        raise Declined(reasons.NO_ATTENTION_KERNEL)
    shape, head_dimensions = (*queries.shape[:-1], keys.shape[-2]), (queries.shape[-1], values.shape[-1])
    is_bias_regular = not bias or (bias.dtype in (*KERNEL_TYPES, torch.bool) and broadcasts(bias.shape, shape))
    has_one_type = queries.dtype == keys.dtype == values.dtype and queries.dtype in KERNEL_TYPES
    # Wider products of fp32 spill, and take 20 times as long as the plain formula.
    if not (is_bias_regular and has_one_type and max(head_dimensions) <= MAX_WIDTH * 2 // queries.dtype.itemsize):
        raise Declined(reasons.NO_ATTENTION_KERNEL)
    if 0 in (*shape, *head_dimensions):
        raise Declined(reasons.NOTHING_TO_DRAW)
    return Problem(shape, values.shape[-1], queries.dtype, tf32, queries.shape[-1], diagonal, group)


class Saved(NamedTuple):
    """What backward needs of the forward's results."""

    logsumexp: Spec  # with an entry for each query, and any padding
    output: Spec  # or with `units`, the steps of a `PreciseOutput`
    units: Spec = None


def as_matrix(bias: TensorSpec) -> TensorSpec:
    added = max(2 - len(bias.shape), 0)
    return bias._replace(shape=(1,) * added + bias.shape, strides=(0,) * added + bias.strides)


def can_load(bias: TensorSpec) -> bool:
    """Whether the kernels read it where it lies. Padding between its rows is never used, so it may hold anything."""
    bias = compact(as_matrix(bias))
    is_constant_in_rows = bias.shape[-1] == 1 and bias.dtype != torch.bool
    return is_constant_in_rows or is_aligned(bias) or (has_aligned_rows(bias) and bias.shape[-2] > 1)


def loadable_bias(draft: Draft, bias: TensorSpec, keys: int) -> TensorSpec:
    """An aligned copy. If an added bias has just one column, only the copy's first counts."""
    bias = as_matrix(bias)
    return aligned_copy(draft, broadcast_to(bias, (*bias.shape[:-1], keys)) if bias.dtype == torch.bool else bias)


class WrittenOut(NamedTuple):
    """What attention may have that is written out, and SDPA has not. A row of -inf then gives NaN."""

    second_bias: Spec  # It gets no gradient.
    seen: Spec  # Where this is False, `filler` replaces the logit.
    filler: float
    rounds_sums: bool  # to the operands' dtype, in which they may overflow


class Attention(NamedTuple):
    draft: Draft
    mask: Mask
    problem: Problem
    scale: float
    written_out: WrittenOut | None = None

    def _aligned(self, tensor: TensorSpec) -> TensorSpec:
        return tensor if is_aligned(tensor) else aligned_copy(self.draft, tensor)

    def _bias(self, bias: TensorSpec) -> Matrices:
        bias = compact(as_matrix(bias))
        columns = self.problem.shape[-1]
        if not can_load(bias):
            bias = loadable_bias(self.draft, bias, columns)._replace(shape=bias.shape)
        if bias.shape[-1] > 1:
            columns += -columns % (ALIGNMENT // bias.dtype.itemsize)
            bias = bias._replace(shape=(*bias.shape[:-1], columns))
        return self._for_each_query(bias, columns)

    def _seen(self, mask: TensorSpec) -> Matrices:
        if mask.dtype != PACKED:
            mask = loadable_bias(self.draft, compact(as_matrix(mask)), self.problem.shape[-1])
        return self._for_each_query(mask, mask.shape[-1])._replace(shares_rows=constant(False))

    def _for_each_query(self, bias: TensorSpec, columns: int) -> Matrices:
        per_matrix = self.problem.per_matrix(bias)
        return matrices(
            broadcast_to(per_matrix, (*per_matrix.shape[:-2], self.problem.shape[-2], columns)), repeats_last_row=True
        )

    def _logits(self, operands: Operands) -> Logits:
        is_added = operands.bias is not None and operands.bias.dtype.is_floating_point
        logits = Logits(
            query_rows=self.problem.factor(self._aligned(operands.queries)),
            key_rows=self.problem.factor(self._aligned(operands.keys)),
            scale=self.scale,
            bias=self._bias(operands.bias) if operands.bias and is_added else None,
            seen=self._seen(operands.bias) if operands.bias and not is_added else None,
            narrow_steps=constant(0),
            zeroes_empty_rows=constant(self.written_out is None),
            in_base_2=constant(not is_added and self.problem.dtype.itemsize == 2),
        )
        if not (steps := self.written_out):
            return logits
        is_finite = steps.seen is not None and steps.filler != -math.inf
        return logits._replace(
            second_bias=steps.second_bias and self._bias(steps.second_bias),
            seen=steps.seen and self._seen(steps.seen),
            unseen=steps.seen and steps.filler,
            narrow_steps=constant(3 * steps.rounds_sums),
            keeps_all_tiles=constant(is_finite),
            in_base_2=constant(logits.in_base_2.value and not is_finite),
        )

    def _by_keys(self, logits: Logits, bias: Spec) -> Logits | None:
        """Triton loads a transposed tile far more slowly, so a bias that many matrices share is worth a copy."""
        if not (logits.bias and bias):
            return None
        bias = compact(as_matrix(bias))
        if 1 in bias.shape[-2:] or bias.numel * MANY_SHARERS > math.prod(self.problem.shape):
            return None
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (bias.shape, bias.strides))
        copy = self.problem.per_matrix(aligned_copy(self.draft, bias._replace(shape=shape, strides=strides)))
        return logits._replace(bias=matrices(copy, repeats_last_row=True), is_bias_transposed=constant(True))

    def _as_column(self, per_query: TensorSpec) -> Matrices:
        return self.problem.matrices(per_query._replace(shape=(*per_query.shape, 1), strides=(*per_query.strides, 0)))

    def _precise(self, saved: Saved) -> PreciseOutput:
        is_integer = saved.output is not None and saved.output.dtype == torch.int16
        return PreciseOutput(saved.output and self.problem.matrices(saved.output), saved.units, constant(is_integer))

    def forward(self, operands: Operands, output: TensorSpec, saved: Saved, weights: Spec = None) -> None:
        written = Written(
            dropped=weights and self.problem.matrices(weights),
            logsumexp=saved.logsumexp and self._as_column(saved.logsumexp),
        )
        precise = self._precise(saved if saved.units else Saved(None, None))
        logits, values = self._logits(operands), self._aligned(operands.values)
        Launcher(self.draft, self.mask, self.problem).forward(output, written, precise, logits, values)

    def backward(self, operands: Operands, grad: TensorSpec, saved: Saved, gradients: Operands) -> None:
        draft, problem, logits, bias = self.draft, self.problem, self._logits(operands), gradients.bias
        assert saved.logsumexp and saved.output
        rows, (*batches, entries) = problem.shape[:-1], saved.logsumexp.shape
        is_per_query = tuple(batches) == rows[:-1] and entries >= rows[-1] and saved.logsumexp.dtype == torch.float32
        if not (is_per_query and grad.shape == saved.output.shape == (*rows, problem.width)):
            raise Declined(reasons.NO_ATTENTION_KERNEL)
        source = Softmax(logits, logsumexp=self._as_column(saved.logsumexp))
        if bias and bias.shape[-1:] in ((), (1,)):  # A softmax does not see what is added to a whole row.
            draft.launches.append(AtenCall("zero_", "", {"self": bias}))
            bias = None
        is_whole = bias is not None and bias.numel == math.prod(problem.shape)
        wanted = Wanted(
            values=gradients.values,
            biases=[(bias if is_whole else None, problem.shape), (None, ())],
            queries=gradients.queries,
            keys=gradients.keys,
            shared_bias=None if is_whole else bias,
        )
        # One kernel then takes it whether or not its heads have been transposed, and so can be compiled ahead.
        incoming = Incoming(problem.factor(self._aligned(grad), least_runs=2), None, has_weights=constant(False))
        launcher = Launcher(draft, self.mask, problem)
        launcher.backward(
            wanted,
            incoming,
            self._precise(saved),
            source,
            self._aligned(operands.values),
            by_keys=self._by_keys(logits, operands.bias),
        )
