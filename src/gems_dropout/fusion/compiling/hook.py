"""Stands between `torch.compile` and Inductor. Putting it there imports neither, which would start the CUDA driver."""

import functools
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from gems_dropout.compiled import options
from gems_dropout.runtime.private import inductor_private
from gems_dropout.runtime.private.inductor_private import Options

served: frozenset[str] = frozenset()  # by `compiled=True`, in the graphs that are compiled now


def _compile(module: GraphModule, inputs: list, given: Options, inductor: Callable[[Options], Any]) -> Any:
    from gems_dropout.fusion.compiling.graphs import UsersGraph  # It imports Dynamo.

    return UsersGraph(module, served).compiled(inputs, given, inductor)


@functools.cache
def install() -> None:
    """It stays, and passes on the graphs that neither `compiled=True` nor a fused model has a part in."""
    try:
        inductor_private.around_each_compile(_compile)
    except AttributeError:
        options.is_available()  # It warns of what this PyTorch lacks.
