"""Which patterns are tried, and in which order."""

from collections.abc import Callable

from gems_dropout.fusion.matching.matches import Pattern
from gems_dropout.fusion.patterns import (
    activation,
    attention,
    drop_path,
    given_scores,
    linear,
    lora,
    norm,
    residual,
    sdpa,
)
from gems_dropout.fusion.settings import Settings
from gems_dropout.fusion.skipping import branches
from gems_dropout.fusion.skipping.proofs import Compiler


def patterns_for(settings: Settings, new_compiler: Callable[[], Compiler] | None) -> list[Pattern]:
    """The compilers are for the branches that skip."""
    return [
        *branches.patterns(new_compiler) * settings.skip_dropped,
        *sdpa.PATTERNS,
        *attention.PATTERNS,
        *given_scores.PATTERNS,
        *lora.PATTERNS,
        *lora.PATTERNS_AT_ZERO * settings.even_at_zero,
        *norm.PATTERNS,
        *activation.PATTERNS,
        *residual.PATTERNS,
        *linear.PATTERNS,
        *drop_path.PATTERNS,
    ]
