"""Adds the launches, for given scores and for a product alike."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from gems_dropout.ops.attention.backward_kernels import (
    Incoming,
    Outgoing,
    Sharing,
    Softmax,
    dropout_attention_bias_kernel,
    dropout_attention_keys_kernel,
    dropout_attention_queries_kernel,
)
from gems_dropout.ops.attention.forward_kernel import Written, dropout_attention_kernel
from gems_dropout.ops.attention.gradient_sums import GradientSums
from gems_dropout.ops.attention.logits import Logits
from gems_dropout.ops.attention.problem import Problem
from gems_dropout.ops.attention.tiles import Dropout, PreciseOutput, Tiles
from gems_dropout.ops.attention.tilings import Kernel, Tiling, tiling_for
from gems_dropout.ops.common.rowwise import Spec, empty_rows
from gems_dropout.rng.bit_words import KEPT, WORD
from gems_dropout.rng.mask import Mask, State
from gems_dropout.runtime.compiling import constant
from gems_dropout.runtime.plan import Draft, Ints, Launch, TensorSpec
from gems_dropout.tiling.batches import Matrices, matrices
from gems_dropout.tiling.indexing import divisor, index_type, steps
from gems_dropout.tiling.strides import cdiv, extent, row_major, runs_of

# Backward draws once and hands the bits from kernel to kernel, while they take no more. Beyond, each kernel draws.
MAX_STORED_BYTES = 2**27
BIAS_PROGRAMS = 2  # for each multiprocessor, at the least


class Wanted(NamedTuple):
    """The backward's results."""

    values: Spec
    biases: Sequence[tuple[Spec, Ints]]  # two, each with the shape of the scores when it was added to them
    scores: Spec = None
    queries: Spec = None
    keys: Spec = None
    shared_bias: Spec = None  # one that broadcasts over a product, whose gradient is then never expanded

    def scores_as_terms(self, bias: Spec, logits: Logits) -> Spec:
        """The scores' gradient, if a bias's is just its sum. That of fp16 may have underflowed."""
        is_alike = logits.scale is None and not (logits.filling.mask and logits.filling.is_first.value)
        scores = self.scores
        return scores if is_alike and scores and bias and scores.dtype in (bias.dtype, torch.bfloat16) else None


def _tensors_in(arguments: tuple) -> Iterator[TensorSpec]:
    for each in arguments:
        if isinstance(each, tuple):
            yield from (each,) if isinstance(each, TensorSpec) else _tensors_in(each)


class Launcher(NamedTuple):
    draft: Draft
    mask: Mask
    problem: Problem

    def _dropout(self, *, draws: bool, stored: Matrices | None = None) -> Dropout:
        mask, draws = self.mask, draws and self.mask.state.threshold is not None
        state, stream = (mask.state, mask.pattern.bit_words(self.problem.shape)) if draws else (State(), None)
        return Dropout(state, stream, stored, mask.scale / (1 if self.problem.depth else KEPT.value), constant(draws))

    def _specialised(self, logits: Logits, tiling: Tiling) -> Logits:
        if self.problem.depth:
            return logits
        fraction, exponent = math.frexp(logits.scale or 0)
        is_ragged = self.problem.has_changing_lengths or bool(self.problem.shape[-1] % tiling.keys)
        return logits._replace(
            is_scale_exact=constant(fraction == 0.5 and exponent <= 0), is_ragged=constant(is_ragged)
        )

    def _launch(
        self, kernel: object, arguments: tuple, tiling: Tiling, *, count: int, blocks: int, passes: int
    ) -> None:
        """For `count` matrices."""
        problem, chip = self.problem, self.draft.chip
        reach = [max(each.numel, extent(each.shape, each.strides)) for each in _tensors_in(arguments)]
        tiles = Tiles(
            queries=problem.shape[-2],
            keys=problem.shape[-1],
            diagonal=problem.shape[-1] if problem.diagonal is None else problem.diagonal,
            block_queries=constant(tiling.queries),
            block_keys=constant(tiling.keys),
            block_width=constant(problem.block_width),
            block_depth=constant(problem.block_depth),
            keys_first=constant(kernel is dropout_attention_keys_kernel and problem.depth > 0),
            takes_ptx=constant(chip.is_nvidias and not chip.interpreted),
            blocks=divisor(blocks),
            passes=passes,
            stages=constant(tiling.stages),
            index_type=index_type(self.mask.pattern.reach(problem.shape), *reach),
        )
        arguments = (*arguments, tiles, problem.precision(chip))
        launch = Launch(kernel, (count * blocks, 1), arguments, tiling.warps, registers=tiling.registers)
        self.draft.launches.append(launch)

    def _launch_along(self, kernel: object, arguments: tuple, tiling: Tiling, *, keys: bool) -> None:
        *batches, query_count, key_count = self.problem.shape
        counts = cdiv(query_count, tiling.queries), cdiv(key_count, tiling.keys)
        blocks, passes = counts if keys else counts[::-1]
        self._launch(kernel, arguments, tiling, count=math.prod(batches), blocks=blocks, passes=passes)

    def forward(
        self, output: TensorSpec, written: Written, precise: PreciseOutput, logits: Logits, values: TensorSpec
    ) -> None:
        kernel = Kernel.SAVING_FORWARD if written.signed else Kernel.FORWARD
        tiling = tiling_for(kernel, self.problem, self.draft.chip, logits, returns_weights=bool(written.dropped))
        if self.problem.depth:  # Each thread would load a single row for itself. A tile is shared out.
            bias, second = (
                each and each._replace(shares_rows=constant(False)) for each in (logits.bias, logits.second_bias)
            )
            logits = logits._replace(bias=bias, second_bias=second)
        rows, dropout = self.problem.factor(values), self._dropout(draws=True)
        arguments = (self.problem.matrices(output), written, precise, self._specialised(logits, tiling), rows, dropout)
        self._launch_along(dropout_attention_kernel, arguments, tiling, keys=True)

    def _stored_words(self) -> Matrices | None:
        *batches, queries, keys = self.problem.shape
        shape = (math.prod(batches), cdiv(keys, WORD.value), cdiv(queries, 8) * 8)
        is_of_use = self.problem.depth and self.mask.state.threshold is not None
        if not is_of_use or 4 * math.prod(shape) > MAX_STORED_BYTES:
            return None
        return matrices(empty_rows(self.draft, torch.int32, shape))

    def backward(
        self,
        wanted: Wanted,
        incoming: Incoming,
        precise: PreciseOutput,
        source: Softmax,
        values: Spec,
        *,
        by_keys: Logits | None = None,
    ) -> None:
        """`by_keys` gives the same logits in a form that suits the keys' kernel."""
        draft, problem, stored, sums = self.draft, self.problem, self._stored_words(), GradientSums(self.draft)
        tiling, means, rows = tiling_for(Kernel.KEYS, problem, draft.chip, by_keys or source.logits), None, None
        source = source._replace(logits=self._specialised(source.logits, tiling))
        dropout = self._dropout(draws=source.signed is None, stored=stored)
        if values and (wanted.queries or wanted.scores or any(each for each, _ in wanted.biases)):
            fields = (2 if source.logits.in_base_2.value else 4,) if problem.depth else ()
            means, rows = empty_rows(draft, torch.float32, (*problem.shape[:-1], *fields)), problem.factor(values)
            again = (source, rows, dropout) if incoming.weights or problem.depth else (None,) * 3
            self._launch_along(
                dropout_attention_queries_kernel,
                (wanted.queries and problem.matrices(wanted.queries), means, incoming, precise, *again),
                tiling_for(Kernel.QUERIES, problem, draft.chip, source.logits),
                keys=True,
            )
        dropout = self._dropout(draws=False, stored=stored) if stored else dropout
        terms = [
            wanted.scores,
            *[sums.terms_of(each, frame, wanted.scores_as_terms(each, source.logits)) for each, frame in wanted.biases],
            *[
                each and sums.terms_of(problem.split(each), problem.per_matrix(each).shape)
                for each in (wanted.keys, wanted.values)
            ],
        ]
        outgoing = Outgoing(*[each and matrices(each) for each in terms], needs_logits=constant(bool(means)))  # type: ignore[misc]
        arguments = (outgoing, incoming, means, source._replace(logits=by_keys or source.logits), rows, dropout)
        self._launch_along(dropout_attention_keys_kernel, arguments, tiling, keys=False)
        if wanted.shared_bias:
            tiling = tiling_for(Kernel.BIAS, problem, draft.chip, source.logits)
            self._sum_bias(wanted.shared_bias, sums, (incoming, means, source, rows, dropout), tiling)
        draft.launches += sums.calls

    def _sum_bias(self, gradient: TensorSpec, sums: GradientSums, arguments: tuple, tiling: Tiling) -> None:
        """Where the bias has too few tiles to fill the chip, several programs share each, and aten adds their terms."""
        *batches, queries, keys = self.problem.shape
        own_shape = (1,) * (len(self.problem.shape) - len(gradient.shape)) + gradient.shape
        sizes = (*batches, cdiv(queries, tiling.queries))
        own, shared = ([dim for dim, size in enumerate(own_shape[:-1]) if (size > 1) == is_own] for is_own in (1, 0))
        targets, sharers = (math.prod(sizes[dim] for dim in dims) for dims in (own, shared))
        blocks = cdiv(keys, tiling.keys)
        passes = cdiv(sharers, cdiv(BIAS_PROGRAMS * self.draft.chip.multiprocessors, targets * blocks))
        runs = cdiv(sharers, passes)
        firsts, others = (steps(runs_of(sizes, row_major(sizes), tuple(dims))) for dims in (own, shared))
        sharing = Sharing(divisor(targets), firsts, others, sharers, divisor(sizes[-1]), constant(own_shape[-2] == 1))
        terms = sums.terms_of(gradient, (runs, *own_shape))
        assert terms
        self._launch(
            dropout_attention_bias_kernel,
            (matrices(terms), sharing, *arguments),
            tiling,
            count=runs * targets,
            blocks=blocks,
            passes=passes,
        )
