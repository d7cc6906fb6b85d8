"""The second route, for any rank: whole matrix products, on a zeroed copy of the input that lives for one call.

The mask's scale is left to the products, so the copy is exact.
"""

import torch

from gems_dropout.ops.common.matrices import matrix, sum_rows, transposed, vector
from gems_dropout.ops.common.products import LARGE_SHARED_BYTES, Product, Tiling, factor_type, factors_of, multiply
from gems_dropout.ops.common.rowwise import Spec, empty_rows, row_geometry, row_index_type, streaming_rows
from gems_dropout.ops.fused.dropout_linear.formulas import LinearBackward, LinearCall
from gems_dropout.ops.fused.dropout_linear.kernels import dropout_linear_masking_kernel
from gems_dropout.rng.mask import Mask
from gems_dropout.runtime.plan import Chip, Draft, Launch, TensorSpec
from gems_dropout.tiling.rows import split_rows
from gems_dropout.tiling.strides import cdiv, extent

# For the input's gradient in the masking kernel: by the bytes in a factor's element, then by the highest rank.
TILINGS = {
    2: {256: Tiling(64, 128, 64, stages=2, warps=8), 512: Tiling(64, 128, 64, stages=3, warps=8)},
    4: {512: Tiling(64, 64, 32, stages=3)},
}
# Chips with less shared memory also have weaker tensor cores, on which a deep product of fp32 terms loses to cuBLAS.
MAX_RANK_ON_A_SMALL_CHIP = 128
MAX_RANK_WITH_TF32 = 128


def _tiling(chip: Chip, product: Product) -> Tiling | None:
    """None where the gradient is better left to a product of its own."""
    rank = product.left.shape[1]
    if not chip.has_tensor_cores or (product.tf32 and chip.has_tf32 and rank > MAX_RANK_WITH_TF32):
        return None
    if chip.shared_memory_bytes < LARGE_SHARED_BYTES and rank > MAX_RANK_ON_A_SMALL_CHIP:
        return None
    tiling = next((each for most, each in TILINGS.get(product.dtype.itemsize, {}).items() if rank <= most), None)
    return tiling and tiling.fitted(chip, product)


def _mask_both(draft: Draft, mask: Mask, zeroed: Spec, input: Spec, grad_input: Spec, product: Product | None) -> None:
    """`product` is the gradient before its mask."""
    whole, chip = zeroed or grad_input, draft.chip
    assert whole
    factors, warps = None, 4
    if product and grad_input and (tiling := _tiling(chip, product)):
        reach = max(extent(each.shape, each.strides) for each in (product.left, product.right))
        index_type, size = row_index_type(mask, whole, input, reach=reach), tiling.rows * tiling.columns
        rows = split_rows(whole.shape, tiling.columns, size, index_type, programs=0, interpreted=chip.interpreted)
        passes = cdiv(product.left.shape[1], tiling.inner)
        factors, warps = factors_of(chip, product, tiling, grad_input.dtype, passes), tiling.warps
    else:
        rows = streaming_rows(draft, input or whole, row_index_type(mask, whole, input))
        if product and grad_input:
            multiply(draft, matrix(draft, grad_input), product)
    positions, _, *layouts = row_geometry(mask, whole, input, grad_input)
    factor_tensors = (product.left, product.right) if factors and product else (None, None)
    arguments = (zeroed, input, grad_input, *factor_tensors, mask.state, mask.scale, factors, rows, positions, *layouts)
    draft.launches.append(Launch(dropout_linear_masking_kernel, rows.grid, arguments, warps))


def _dropped(
    draft: Draft, mask: Mask, input: Spec, dtype: torch.dtype, grad_input: Spec = None, product: Product | None = None
) -> Spec:
    """The input as a factor of a product in `dtype`, without the mask's scale. The same draw gives `grad_input`."""
    dtype = factor_type(draft.chip, input.dtype, dtype) if input else dtype
    if mask.state.threshold is None:
        if product and grad_input:
            multiply(draft, matrix(draft, grad_input), product)
        return input and matrix(draft, input, dtype)
    zeroed = input and empty_rows(draft, dtype, input.shape)
    if zeroed or grad_input:
        _mask_both(draft, mask, zeroed, input, grad_input, product)
    return zeroed and matrix(draft, zeroed)


def forward(draft: Draft, mask: Mask, call: LinearCall[TensorSpec], output: TensorSpec) -> None:
    weight, bias = matrix(draft, call.weight, call.dtype), call.bias and vector(draft, call.bias, call.dtype)
    dropped = _dropped(draft, mask, call.input, call.dtype)
    assert dropped
    multiply(draft, matrix(draft, output), Product(dropped, transposed(weight), mask.scale, bias, call.tf32))


def backward(draft: Draft, mask: Mask, call: LinearBackward[TensorSpec], *results: Spec) -> None:
    grad_input, grad_weight, grad_bias = results
    grad = matrix(draft, call.grad)
    product = grad_input and Product(grad, matrix(draft, call.weight, grad.dtype), mask.scale, tf32=call.tf32)
    dropped = _dropped(draft, mask, call.input, grad.dtype, grad_input, product)
    if grad_weight and dropped:
        multiply(draft, grad_weight, Product(transposed(grad), dropped, mask.scale, tf32=call.tf32))
    if grad_bias:
        sum_rows(draft, grad_bias, grad)
