"""A pattern may begin at the end of a helper method and go on in its caller, as in `nn.TransformerEncoderLayer`."""

import dataclasses
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor

from gems_dropout.fusion.records import Record
from gems_dropout.runtime.declining import Declined


@dataclasses.dataclass(slots=True)
class Finished:
    """What a helper returns when its kernel has also done its caller's next steps."""

    result: Tensor


class Crossing:
    """Calls the helper's twin, and hands it a function that gives the caller's steps as they are by then."""

    def __init__(self, function: Any, twin: Callable[..., object], record: Record) -> None:
        self._function, self._twin, self._record = function, twin, record
        self._code = function.__code__
        self._defaults, self._keyword_defaults = function.__defaults__, function.__kwdefaults__

    def run(self, method: Any, rest: Callable[[], tuple], /, *arguments: object, **keywords: object) -> object:
        function = self._function
        if (
            type(method) is types.MethodType
            and method.__func__ is function
            and function.__code__ is self._code
            and function.__defaults__ is self._defaults
            and function.__kwdefaults__ is self._keyword_defaults
        ):
            return self._twin(method.__self__, *arguments, **keywords, _gems_dropout_rest=rest)
        self._record.note(Declined(f"its {function.__name__} has been replaced: call fuse() again"))
        return method(*arguments, **keywords)
