"""The one adapter: peft's LoRA layer over a base that no graph may hold, such as a quantised or a hooked one.

The base is called first, as peft calls it. Then peft's own code is captured, on a copy of the layer whose base just
gives that result.
"""

from typing import Any

import torch

from gems_dropout.fusion.capture.graphs import Call
from gems_dropout.fusion.capture.guards import is_watched
from gems_dropout.fusion.entries import MARK
from gems_dropout.runtime.private.torch_private import CHILDREN

# By name, so that peft need not be imported.
OWNERS = {
    ("peft.tuners.lora.layer", "Linear"),
    ("peft.tuners.lora.bnb", "Linear4bit"),
    ("peft.tuners.lora.bnb", "Linear8bitLt"),
}


class _Result:
    def __init__(self, result: object) -> None:
        self.result = result

    def __call__(self, input: object) -> object:
        return self.result


def hides_its_base(call: Call) -> bool:
    """In any other state peft may do something else first, or look into the base."""
    layer, *inputs = call.arguments
    base = vars(layer)[CHILDREN]["base_layer"]
    is_bare = type(base) is torch.nn.Linear and not is_watched(base) and "forward" not in vars(base)
    if is_bare and type(base.weight) is torch.nn.Parameter:
        return False
    return len(inputs) == 1 and not (call.keywords or layer.disable_adapters or layer.merged or layer.lora_variant)


def after_its_base(call: Call) -> Call:
    layer, input = call.arguments
    result = layer.base_layer(input)
    copy: Any = object.__new__(type(layer))
    own = vars(copy)
    own.update(vars(layer), base_layer=_Result(result))
    own[CHILDREN] = {name: each for name, each in own[CHILDREN].items() if name != "base_layer"}
    own[MARK] = None
    return Call(call.function, (copy, input), {})
