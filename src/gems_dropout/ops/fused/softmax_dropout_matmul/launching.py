"""Chooses tiles and adds the launches, for the calls of the explicit op and of `fuse` alike."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from gems_dropout.ops.common.products import LEAST_BLOCK
from gems_dropout.ops.common.rowwise import Spec, empty_rows
from gems_dropout.ops.fused.softmax_dropout_matmul.backward_kernels import (
    Incoming,
    Outgoing,
    Softmax,
    softmax_dropout_matmul_backward_kernel,
    softmax_dropout_matmul_means_kernel,
)
from gems_dropout.ops.fused.softmax_dropout_matmul.forward_kernel import Written, softmax_dropout_matmul_kernel
from gems_dropout.ops.fused.softmax_dropout_matmul.logits import Logits
from gems_dropout.ops.fused.softmax_dropout_matmul.tiles import Dropout, PreciseOutput, Precision, Tiles
from gems_dropout.rng.bit_words import KEPT, WORD, bit_words
from gems_dropout.rng.mask import Mask, State
from gems_dropout.runtime.compiling import TRITON_TYPES, constant
from gems_dropout.runtime.plan import AtenCall, Chip, Draft, Ints, Launch, TensorSpec
from gems_dropout.tiling.batches import broadcast_to, matrices
from gems_dropout.tiling.indexing import divisor, index_type
from gems_dropout.tiling.strides import cdiv, extent, next_power_of_2, row_major

MAX_WIDTH = 256  # of the values


class Tiling(NamedTuple):
    queries: int
    keys: int
    stages: int
    warps: int = 4


# By the most bytes in a row of the values' tile, which counts as at least 64 wide.
FORWARD = {128: Tiling(64, 64, stages=3), 256: Tiling(64, 64, stages=2), 1024: Tiling(64, 32, stages=2)}
BACKWARD = {
    128: Tiling(64, 64, stages=3),
    256: Tiling(32, 64, stages=2),
    512: Tiling(32, 32, stages=2),
    1024: Tiling(16, 32, stages=2),
}
LARGE_SHARED_BYTES = 160 * 1024
ON_A_SMALL_CHIP = {128: Tiling(64, 64, stages=1), 512: Tiling(32, 32, stages=1), 1024: Tiling(16, 32, stages=1)}
INTERPRETED = Tiling(128, 128, stages=1)


class Problem(NamedTuple):
    shape: Ints  # of the weights, as the product takes them
    width: int
    dtype: torch.dtype  # of the product
    tf32: bool

    @property
    def block_width(self) -> int:
        return max(next_power_of_2(self.width), WORD.value)

    def tiling(self, tilings: dict[int, Tiling], chip: Chip) -> Tiling:
        """No larger than a matrix needs."""
        tilings = tilings if chip.shared_memory_bytes >= LARGE_SHARED_BYTES else ON_A_SMALL_CHIP
        tiling = next(each for most, each in tilings.items() if max(self.block_width, 64) * self.dtype.itemsize <= most)
        tiling, (queries, keys) = INTERPRETED if chip.interpreted else tiling, map(next_power_of_2, self.shape[-2:])
        queries, keys = min(tiling.queries, max(queries, LEAST_BLOCK)), min(tiling.keys, max(keys, WORD.value))
        return tiling._replace(queries=queries, keys=keys)

    def forward_tiling(self, chip: Chip, *, is_aligned: bool) -> Tiling:
        """Triton deals an unaligned row out to its threads one by one, and then spends most of its time summing it.

        It does better if the tile has the shape of the output's, whose rows are aligned.
        """
        tiling, width = self.tiling(FORWARD, chip), self.block_width
        if is_aligned or chip.interpreted or width * self.dtype.itemsize > 256:
            return tiling
        return tiling._replace(queries=min(tiling.queries, tiling.queries * 64 // width), keys=width)

    def precision(self, chip: Chip) -> Precision:
        tf32 = self.tf32 and chip.has_tf32
        by_terms = self.dtype == torch.float32 and chip.has_tensor_cores and not tf32
        return Precision(*map(constant, (TRITON_TYPES[self.dtype], tf32, by_terms)))

    def per_matrix(self, values: TensorSpec) -> TensorSpec:
        return broadcast_to(values, (*self.shape[:-2], *values.shape[-2:]))


def _tensors_in(arguments: tuple) -> Iterator[TensorSpec]:
    for each in arguments:
        if isinstance(each, tuple):
            yield from (each,) if isinstance(each, TensorSpec) else _tensors_in(each)


class Launcher(NamedTuple):
    draft: Draft
    mask: Mask
    problem: Problem

    def _dropout(self, *, draws: bool) -> Dropout:
        draws, scale = draws and self.mask.state.threshold is not None, self.mask.scale / KEPT.value
        state, words = (self.mask.state, bit_words(self.mask, self.problem.shape)) if draws else (State(), None)
        return Dropout(state, words, scale, constant(draws))

    def _specialised(self, logits: Logits, tiling: Tiling) -> Logits:
        fraction, exponent = math.frexp(logits.scale or 0)
        is_ragged = bool(self.problem.shape[-1] % tiling.keys)
        return logits._replace(
            is_scale_exact=constant(fraction == 0.5 and exponent <= 0), is_ragged=constant(is_ragged)
        )

    def _launch(self, kernel: object, arguments: tuple, tiling: Tiling, *, along_keys: bool) -> None:
        chip, problem, pattern = self.draft.chip, self.problem, self.mask.pattern
        *batches, queries, keys = problem.shape
        counts = cdiv(queries, tiling.queries), cdiv(keys, tiling.keys)
        blocks, passes = counts if along_keys else counts[::-1]
        reach = [max(each.numel, extent(each.shape, each.strides)) for each in _tensors_in(arguments)]
        tiles = Tiles(
            queries=queries,
            block_queries=constant(tiling.queries),
            block_keys=constant(tiling.keys),
            block_width=constant(problem.block_width),
            blocks=divisor(blocks),
            passes=constant(passes) if chip.interpreted else passes,
            stages=constant(tiling.stages),
            index_type=index_type(pattern.start + extent(problem.shape, pattern.strides), *reach),
        )
        grid, arguments = (math.prod(batches) * blocks, 1), (*arguments, tiles, problem.precision(chip))
        self.draft.launches.append(Launch(kernel, grid, arguments, tiling.warps))

    def forward(
        self, output: TensorSpec, written: Written, precise: PreciseOutput, logits: Logits, values: TensorSpec
    ) -> None:
        rows = matrices(self.problem.per_matrix(values))
        is_aligned = written.signed is not None or logits.scores.unit.value >= 4  # The former's rows are padded.
        tiling = self.problem.forward_tiling(self.draft.chip, is_aligned=is_aligned)
        arguments = (
            matrices(output),
            written,
            precise,
            self._specialised(logits, tiling),
            rows,
            self._dropout(draws=True),
        )
        self._launch(softmax_dropout_matmul_kernel, arguments, tiling, along_keys=True)

    def backward(
        self, wanted: "Wanted", incoming: Incoming, precise: PreciseOutput, source: Softmax, values: Spec
    ) -> None:
        draft, problem, dropout = self.draft, self.problem, self._dropout(draws=source.signed is None)
        tiling, means = problem.tiling(BACKWARD, draft.chip), None
        source = source._replace(logits=self._specialised(source.logits, tiling))
        if values and (wanted.scores or any(each for each, _ in wanted.biases)):
            means = empty_rows(draft, torch.float32, problem.shape[:-1])
            again = (source, dropout) if incoming.weights else (None, None)
            self._launch(
                softmax_dropout_matmul_means_kernel, (means, incoming, precise, *again), tiling, along_keys=True
            )
        sums = _Sums(draft)
        biases = [
            sums.terms_of(each, frame, wanted.scores_as_terms(each, source.logits)) for each, frame in wanted.biases
        ]
        grad_values = wanted.values and sums.terms_of(wanted.values, problem.per_matrix(wanted.values).shape)
        scores, bias, second_bias, value_rows = [
            each and matrices(each) for each in (wanted.scores, *biases, grad_values)
        ]
        outgoing = Outgoing(scores, bias, second_bias, value_rows, needs_logits=constant(bool(means)))
        rows = means and values and matrices(problem.per_matrix(values))
        arguments = (outgoing, incoming, means, source, rows, dropout)
        self._launch(softmax_dropout_matmul_backward_kernel, arguments, tiling, along_keys=False)
        draft.launches += sums.calls


class Wanted(NamedTuple):
    """The backward's results."""

    scores: Spec
    values: Spec
    biases: Sequence[tuple[Spec, Ints]]  # two, each with the shape of the scores when it was added to them

    def scores_as_terms(self, bias: Spec, logits: Logits) -> Spec:
        """The scores' gradient, if a bias's is just its sum. That of fp16 may have underflowed."""
        is_alike = logits.scale is None and not (logits.filling.mask and logits.filling.is_first.value)
        scores = self.scores
        return scores if is_alike and scores and bias and scores.dtype in (bias.dtype, torch.bfloat16) else None


class _Sums:
    """The kernel writes a broadcast operand's gradient for each matrix, and aten adds those up in a fixed order."""

    def __init__(self, draft: Draft) -> None:
        self._draft, self.calls = draft, list[AtenCall]()

    def terms_of(self, gradient: Spec, frame: Ints, at_hand: Spec = None) -> Spec:
        """Where the kernel is to write them, unless they are `at_hand` anyway."""
        if not gradient or gradient.numel == math.prod(frame):
            return gradient and gradient._replace(shape=frame, strides=row_major(frame))
        terms = (at_hand or empty_rows(self._draft, gradient.dtype, frame))._replace(
            shape=frame, strides=row_major(frame)
        )
        strides = broadcast_to(gradient, frame).strides
        summed = [dim for dim, stride in enumerate(strides) if not stride]
        shape = tuple([size for dim, size in enumerate(frame) if dim not in summed])
        total = gradient._replace(shape=shape, strides=row_major(shape))
        self.calls.append(AtenCall("sum", "IntList_out", {"self": terms, "dim": summed, "out": total}))
        return None if at_hand else terms
