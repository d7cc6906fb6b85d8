"""The patterns, a file each. Where several fit one dropout, the first in `PATTERNS` wins."""

from gems_dropout.fusion.patterns.activation import ACTIVATION
from gems_dropout.fusion.patterns.linear import LINEAR, TWO_LINEARS
from gems_dropout.fusion.patterns.norm import NORM
from gems_dropout.fusion.patterns.residual import RESIDUAL

PATTERNS = (NORM, ACTIVATION, RESIDUAL, LINEAR, TWO_LINEARS)
