"""What a user asks of `fuse`, beyond which modules."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Settings:
    """Pickled marks name these fields."""

    even_at_zero: bool = False
    skip_dropped: bool = False
    inductor: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is not bool:
                raise TypeError(f"{name} must be True or False, but got {value!r}")


DEFAULTS = Settings()
