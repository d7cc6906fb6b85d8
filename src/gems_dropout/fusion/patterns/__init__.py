"""The patterns, a file each. Where several fit one dropout, the first in `PATTERNS` wins."""

from gems_dropout.fusion.patterns.activation import ACTIVATION
from gems_dropout.fusion.patterns.drop_path import DROP_PATH
from gems_dropout.fusion.patterns.linear import LINEAR, TWO_LINEARS
from gems_dropout.fusion.patterns.norm import DROP_PATH_NORM, NORM, giving_the_sum
from gems_dropout.fusion.patterns.residual import RESIDUAL

PATTERNS = (NORM, ACTIVATION, RESIDUAL, LINEAR, TWO_LINEARS, DROP_PATH_NORM, DROP_PATH)
# What is tried first where a pattern's sum goes both into a norm and on as the next residual.
PRE_NORM = {RESIDUAL: giving_the_sum(NORM), DROP_PATH: giving_the_sum(DROP_PATH_NORM)}
