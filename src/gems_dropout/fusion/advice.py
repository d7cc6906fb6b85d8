"""What a user can do about an obstacle, without editing a library. Most obstacles have nothing of the kind."""

import enum
from typing import NamedTuple

from gems_dropout.runtime import reasons


class _Words(NamedTuple):
    in_a_script: str
    under_the_command: str | None = None  # if they differ


class Advice(enum.Enum):
    FUSE = _Words("Call fuse(model)")
    FUSE_AGAIN = _Words("Call fuse(model) again")
    INCLUDE = _Words("Take it out of exclude", "Take it out of --exclude")
    EVEN_AT_ZERO = _Words(
        "fuse(model, even_at_zero=True) fuses LoRA layers anyway", "--even-at-zero fuses LoRA layers anyway"
    )
    ATTENTION = _Words(
        "With enable(attention=True), SDPA runs in Triton anyway", "With --attention, SDPA runs in Triton anyway"
    )
    UNHOOK = _Words("Remove the hook, or put it on the module around that child")
    NOT_IN_PLACE = _Words("Set that child's inplace to False")
    NO_CACHE = _Words("Pass use_cache=False in training")
    CHECK = _Words("Run `gems-dropout check`")
    BUILD = _Words("Run `gems-dropout build`")

    def words(self, *, is_automatic: bool) -> str:
        return (is_automatic and self.value.under_the_command) or self.value.in_a_script


class Obstacle(str):
    """A reason that comes with advice."""

    advice: Advice | None = None

    @classmethod
    def of(cls, reason: str, advice: Advice | None) -> "Obstacle":
        obstacle = cls(reason)
        obstacle.advice = advice
        return obstacle


_FOR_KERNELS = {
    reasons.KERNEL_FAILED: Advice.CHECK,
    reasons.MISMATCH: Advice.CHECK,
    reasons.OTHER_THREADS: Advice.BUILD,
}


def advice_for(reason: str) -> Advice | None:
    return reason.advice if isinstance(reason, Obstacle) else _FOR_KERNELS.get(reason)
