"""Decides, once for a process, whether the native replayer runs."""

import os
import warnings
from types import ModuleType
from typing import Any

import torch

from gems_dropout.runtime import generator, language
from gems_dropout.runtime.declining import NOT_PLAIN, Declined
from gems_dropout.runtime.locks import fork_safe_lock
from gems_dropout.runtime.plan import H100, MAX_PLANS, Derivative, Draft, Draw, Plan, spec_of
from gems_dropout.runtime.private import torch_private, triton_private
from gems_dropout.runtime.replayers.loaded_plan import Decider
from gems_dropout.runtime.replayers.native.building import BuildError, import_library

module: Any = None  # while it is in use
refusal: str | None = None  # why it is not
_lock = fork_safe_lock()


def _plan_check(source: None, input: torch.Tensor) -> Plan:
    def decline(*arguments: object) -> Plan:
        raise Declined("the check wants the formula")

    draft = Draft(H100, input.device, arguments=2)
    output = draft.empty(torch.float64, (2, 3), (1, 2))
    derivative = Derivative((spec_of(1, input),), (output,), (), decline, lambda draw, grad: [grad.flatten() + 1])
    return draft.finish(output, derivative=derivative)


def _passes_check(loaded: ModuleType) -> bool:
    """Allocation and autograd, on the CPU so that CUDA stays uninitialised. The backend's probes check launches."""
    with torch.inference_mode(False), torch.enable_grad(), torch_private.modes_suspended():
        input = torch.zeros(6, dtype=torch.float64, device="cpu", requires_grad=True)
        output = loaded.PlannedFunction("check", Decider(_plan_check)).call(None, input)
        return (
            (output.shape, output.stride(), output.dtype) == ((2, 3), (1, 2), torch.float64)
            and output.grad_fn.next_functions[0][0].variable is input
            and output.grad_fn(torch.zeros_like(output)).tolist() == [1] * 6
        )


def load() -> ModuleType:
    """The built and checked module."""
    if language.absence:
        raise BuildError(language.absence)
    if not torch_private.CAN_INSPECT_CALLS:
        raise BuildError(f"this PyTorch lacks {', '.join(torch_private.missing)}")
    loaded = import_library()
    try:
        loaded.configure(
            unusual_keys=torch_private.UNUSUAL_KEYS % 2**64,
            max_plans=MAX_PLANS,
            draw_type=Draw,
            not_plain=NOT_PLAIN,
            hook_tripwires=triton_private.hook_tripwires(),
            launches_are_hooked=torch_private.hidden_from_dynamo(triton_private.launches_are_hooked),
        )
        is_sound = _passes_check(loaded)
    except Exception as error:
        raise BuildError(f"{loaded.__file__} does not work with this PyTorch: {error}") from error
    if not is_sound:
        raise BuildError("it failed its self-check")
    return loaded


def retire(cause: str) -> None:
    """Leave every later call to the Python replayer."""
    global module, refusal
    if module is not None:
        module.retire()
    module, refusal, generator.reserve_natively = None, cause, None
    warnings.warn(
        f"gems_dropout: the slower Python replayer runs in place of the native one, because {cause}. "
        "`gems-dropout build` shows a compiler's message, and GEMS_DROPOUT_NATIVE=0 silences this.",
        RuntimeWarning,
        stacklevel=1,
    )


def is_settled() -> bool:
    return module is not None or refusal is not None


def is_native() -> bool:
    """Whether the native replayer is in use. The first call loads it, and builds it if the cache lacks it."""
    global module, refusal
    with _lock:
        if not is_settled():
            if language.absence or os.environ.get("GEMS_DROPOUT_NATIVE") == "0":
                refusal = language.absence or "GEMS_DROPOUT_NATIVE is 0"
                return False
            try:
                module = load()
                generator.reserve_natively = module.reserve
            except BuildError as error:
                retire(str(error).splitlines()[0])
    return module is not None
