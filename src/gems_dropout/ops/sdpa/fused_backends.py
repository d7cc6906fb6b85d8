"""aten's flash and efficient ops, which compiled code calls.

Each keeps stock's contract, so either direction may be ours and the other stock's.
"""

import torch

from gems_dropout.ops.attention.attending import Operands, Saved
from gems_dropout.ops.common.rowwise import empty_rows
from gems_dropout.ops.sdpa.calls import PATTERNS, SdpaCall
from gems_dropout.rng.mask import Mask, State, draw_of, reading_state, write_once
from gems_dropout.runtime import reasons
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.language import tl, triton
from gems_dropout.runtime.plan import Draft, Drawn, Launch, Plan, TensorSpec, Unsigned
from gems_dropout.tiling.strides import cdiv, row_major

LOGSUMEXP_ALIGNMENT, BIAS_ALIGNMENT = 32, 16  # in the efficient backend


@triton.jit
def dropout_seed_and_offset_kernel(seed_ptr: tl.tensor, offset_ptr: tl.tensor, state: State) -> None:
    seed, offset = draw_of(state)
    write_once(seed_ptr, seed)
    write_once(offset_ptr, offset)


def _earlier_mask(call: SdpaCall, state: State) -> Mask:
    pattern = PATTERNS[call.backend]
    return Mask(pattern, state._replace(threshold=Unsigned(pattern.threshold(call.p))), scale=1 / (1 - call.p))


def plan_flash(draft: Draft, call: SdpaCall) -> Plan:
    shape, mask = call.problem.shape, call.draw(draft)
    output, logsumexp = call.empty_output(draft), empty_rows(draft, torch.float32, shape[:-1])
    rng_state, unused = empty_rows(draft, torch.uint64, (2,)), empty_rows(draft, torch.uint64, ())
    noting = mask.state._replace(copy_ptr=rng_state._replace(dtype=torch.int64))
    call.attention(draft, mask._replace(state=noting)).forward(call.operands, output, Saved(logsumexp, output))
    no_debug_mask = empty_rows(draft, output.dtype, (0,))
    return draft.finish(output, logsumexp, None, None, *shape[-2:], rng_state, unused, no_debug_mask)


def plan_flash_backward(draft: Draft, call: SdpaCall, grad: TensorSpec, saved: Saved, rng_state: TensorSpec) -> Plan:
    if (rng_state.shape, rng_state.strides, rng_state.dtype.itemsize) != ((2,), (1,), 8):
        raise Declined(reasons.NO_ATTENTION_KERNEL)
    mask = _earlier_mask(call, reading_state(Unsigned(), rng_state._replace(dtype=torch.int64)))
    gradients = call.empty_gradients(draft, bias_strides=None)
    call.attention(draft, mask).backward(call.operands, grad, saved, gradients)
    return draft.finish(*gradients[:3])


def plan_efficient(draft: Draft, call: SdpaCall, *, computes_logsumexp: bool) -> Plan:
    (*batches, queries, _), mask, output = call.problem.shape, call.draw(draft), call.empty_output(draft)
    entries = cdiv(queries, LOGSUMEXP_ALIGNMENT) * LOGSUMEXP_ALIGNMENT * computes_logsumexp
    logsumexp = empty_rows(draft, torch.float32, (*batches, entries))
    call.attention(draft, mask).forward(call.operands, output, Saved(logsumexp if entries else None, output))
    if not draft.is_captured:
        return draft.finish(output, logsumexp, Drawn.SEED, Drawn.OFFSET)
    seed, offset = (empty_rows(draft, torch.int64, ()) for _ in range(2))
    draft.launches.append(Launch(dropout_seed_and_offset_kernel, (1, 1), (seed, offset, mask.state), warps=1))
    return draft.finish(output, logsumexp, seed, offset)


def plan_efficient_backward(
    draft: Draft,
    call: SdpaCall,
    grad: TensorSpec,
    saved: Saved,
    *,
    draw: tuple[TensorSpec, TensorSpec],
    is_draw_on_host: bool,
    bias_needs_grad: bool,
) -> Plan:
    if any((each.numel, each.dtype) != (1, torch.int64) for each in draw):
        raise Declined(reasons.NO_ATTENTION_KERNEL)
    if is_draw_on_host:
        state = State(seed=Drawn.SEED, offset=Drawn.OFFSET)
    else:
        state = State(offset=Unsigned(), seed_ptr=draw[0], offset_ptr=draw[1])
    bias, bias_strides = call.operands.bias, None
    if bias and bias_needs_grad:
        bias_strides = row_major((*bias.shape[:-1], cdiv(bias.shape[-1], BIAS_ALIGNMENT) * BIAS_ALIGNMENT))
    gradients: Operands = call.empty_gradients(draft, bias_strides=bias_strides)
    call.attention(draft, _earlier_mask(call, state)).backward(call.operands, grad, saved, gradients)
    return draft.finish(*gradients)._replace(draw_from=draw if is_draw_on_host else ())
