"""From each call to what the family of attention kernels takes."""

from gems_dropout.ops.attention.attending import Attention, Operands, Saved, WrittenOut, problem_of
from gems_dropout.ops.common.rowwise import Spec
from gems_dropout.ops.fused.dropout_attention.formulas import DropoutAttentionBackward, DropoutAttentionCall, scale_of
from gems_dropout.ops.fused.dropout_attention.written_out import WrittenOutBackward, WrittenOutCall
from gems_dropout.rng.mask import Mask
from gems_dropout.runtime.plan import Draft, TensorSpec

_Call = DropoutAttentionCall[TensorSpec] | DropoutAttentionBackward[TensorSpec]


def _attention(draft: Draft, mask: Mask, call: _Call) -> tuple[Attention, Operands]:
    operands = Operands(call.input, call.keys, call.values, call.bias)
    problem = problem_of(operands, diagonal=0 if call.causal else None, tf32=call.tf32)
    steps = None
    if isinstance(call, WrittenOutCall | WrittenOutBackward):
        steps = WrittenOut(call.second_bias, call.seen, call.filler, call.rounds_sums)
    return Attention(draft, mask, problem, scale_of(call.scale, problem.depth), steps), operands


def forward(
    draft: Draft, mask: Mask, call: DropoutAttentionCall[TensorSpec], output: TensorSpec, logsumexp: Spec
) -> None:
    attention, operands = _attention(draft, mask, call)
    attention.forward(operands, output, Saved(logsumexp, output))


def backward(draft: Draft, mask: Mask, call: DropoutAttentionBackward[TensorSpec], *gradients: TensorSpec) -> None:
    attention, operands = _attention(draft, mask, call)
    attention.backward(operands, call.grad, Saved(call.logsumexp, call.output), Operands(*gradients))
