"""Stands between `torch.compile` and Inductor. Putting it there imports neither."""

import functools
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from gems_dropout.runtime.private import inductor_private
from gems_dropout.runtime.private.inductor_private import Options

served: frozenset[str] = frozenset()  # by `compiled=True`, in the graphs that are compiled now


def _compile(module: GraphModule, inputs: list, options: Options, inductor: Callable[[Options], Any]) -> Any:
    from gems_dropout.fusion.compiling.graphs import UsersGraph  # It imports Dynamo.

    return UsersGraph(module, served).compiled(inputs, options, inductor)


@functools.cache
def install() -> None:
    """It stays, and passes on the graphs that neither `compiled=True` nor a fused model has a part in."""
    inductor_private.around_each_compile(_compile)
