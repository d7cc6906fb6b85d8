"""The activations of `fused_dropout` and their derivatives, in Triton."""

from gems_dropout.ops.fused.fused_dropout import activation_constants as constants
from gems_dropout.runtime.floats import quotient
from gems_dropout.runtime.language import tl, triton

LEAK = tl.constexpr(constants.LEAK)
STAR_SCALE = tl.constexpr(constants.STAR_SCALE)
STAR_SHIFT = tl.constexpr(constants.STAR_SHIFT)
SMELU_BETA = tl.constexpr(constants.SMELU_BETA)
SQRT_HALF = tl.constexpr(0.7071067811865476)
NORMAL_PEAK = tl.constexpr(0.3989422804014327)
LOG2_E = tl.constexpr(1.4426950408889634)
# The tanh form of GELU is x * sigmoid(x * (TANH_LINEAR + TANH_CUBIC * x^2)).
TANH_LINEAR = tl.constexpr(1.5957691216057308)
TANH_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def _normal_cdf(x: tl.tensor, HALF_PRECISION: tl.constexpr) -> tl.tensor:
    if HALF_PRECISION:
        # A minimax fit of log2(cdf(-|x|)), in a third of erf's instructions. The cdf is off by under 2e-5.
        size = tl.abs(x)
        exponent = (-0.0003885093 * size + 0.00645893) * size - 0.05028261
        exponent = (exponent * size - 0.4614143) * size - 1.150461
        tail = tl.exp2(exponent * size - 1)
        cdf = tl.where(x > 0, 1 - tail, tail)
    else:
        cdf = 0.5 + 0.5 * tl.erf(x * SQRT_HALF)
    return cdf


@triton.jit
def _over_one_plus_exp(numerator: tl.tensor, x: tl.tensor, HALF_PRECISION: tl.constexpr) -> tl.tensor:
    """`numerator * sigmoid(x)`."""
    if HALF_PRECISION:
        result = numerator / (1 + tl.exp2(x * -LOG2_E))
    else:
        result = quotient(numerator, 1 + tl.exp(-x))
    return result


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr, HALF_PRECISION: tl.constexpr) -> tuple:
    """The value and the slope. The compiler drops whichever of them a kernel leaves unused."""
    one = tl.full(x.shape, 1, x.dtype)
    positive = tl.where(x <= 0, 0, x)  # NaN stays NaN.
    if NAME == "relu":
        value, slope = positive, tl.where(x <= 0, 0, one)
    elif NAME == "leaky_relu":
        slope = tl.where(x > 0, one, one * LEAK)
        value = x * slope
    elif NAME == "squared_relu":
        value, slope = positive * positive, 2 * positive
    elif NAME == "star_relu":
        value, slope = positive * positive * STAR_SCALE + STAR_SHIFT, positive * (2 * STAR_SCALE)
    elif NAME == "smelu":
        slope = tl.where(x <= -SMELU_BETA, 0, tl.where(x >= SMELU_BETA, one, (x + SMELU_BETA) * (0.5 / SMELU_BETA)))
        value = tl.where(x >= SMELU_BETA, x, slope * slope * SMELU_BETA)
    elif NAME == "gelu":
        cdf = _normal_cdf(x, HALF_PRECISION)
        value, slope = x * cdf, cdf + x * NORMAL_PEAK * tl.exp2(x * x * (-0.5 * LOG2_E))
    else:
        if NAME == "silu":
            inner, inner_slope = x, one
        else:
            inner, inner_slope = (x * (x * x * TANH_CUBIC + TANH_LINEAR), x * x * (3 * TANH_CUBIC) + TANH_LINEAR)
        gate = _over_one_plus_exp(one, inner, HALF_PRECISION)
        value, slope = _over_one_plus_exp(x, inner, HALF_PRECISION), gate * (1 + x * (1 - gate) * inner_slope)
    return value, slope
