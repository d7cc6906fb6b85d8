"""`gems-dropout build`: compiles the native replayer ahead of time. It needs no GPU."""

import sys

from gems_dropout.runtime.replayers.native import loading
from gems_dropout.runtime.replayers.native.building import BuildError


def build() -> bool:
    """Print where the library lies, or why there is none. True if it works."""
    try:
        print(f"The native replayer is ready: {loading.load().__file__}")
    except BuildError as error:
        print(f"gems-dropout: no native replayer, because {error}", file=sys.stderr)
        return False
    return True
