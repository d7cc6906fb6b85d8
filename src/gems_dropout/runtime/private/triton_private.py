"""Every use of a private Triton name, each with a public route to fall back on."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from gems_dropout.runtime.language import CompiledKernel, absence, tl, triton

_HOOK_NAMES = ("launch_enter_hook", "launch_exit_hook")
_SPECIAL_NEEDS = ("global_scratch_size", "profile_scratch_size", "launch_pdl", "launch_cooperative_grid")


class Handle(NamedTuple):
    """A loaded kernel, as the driver knows it."""

    function: int
    threads: int
    shared_bytes: int
    trailing: bytes  # the parameters that Triton adds after a kernel's own


def load(compiled: CompiledKernel, parameters: int) -> Handle | None:
    """Load the kernel on the current device. None if only Triton's own launcher can start it."""
    compiled[1, 1, 1]
    try:
        metadata = compiled.metadata
        is_special = any(getattr(metadata, need) for need in _SPECIAL_NEEDS) or metadata.instrumentation_mode
        declared = compiled.asm["ptx"].partition(".entry")[2].partition(")")[0].count(".param")
        # Triton adds two pointers to scratch memory, which may be null.
        if is_special or metadata.num_ctas != 1 or declared != parameters + 2:
            return None
        return Handle(compiled.function, 32 * metadata.num_warps, metadata.shared, bytes(16))
    except (AttributeError, KeyError):
        return None


def build_launcher(source: Any) -> None:
    """Into Triton's cache. Triton 3.6 runs the C compiler for each signature, and would do so one kernel at a time."""
    with contextlib.suppress(AttributeError):  # It reads the compiled kernel's metadata only afterwards.
        triton.runtime.driver.active.launcher_cls(source, None)


def after_front_end(source: Any, callback: Callable[[], None]) -> None:
    """Compiling this `ASTSource` will call back once its Python has become Triton's IR."""
    if not (make_ir := getattr(type(source), "make_ir", None)):
        return

    def make_ir_and_call_back(*arguments: object) -> object:
        del source.make_ir
        module = make_ir(source, *arguments)
        callback()
        return module

    source.make_ir = make_ir_and_call_back


def launches_are_hooked() -> bool:
    """Whether a profiler wants to see each launch. A hook is a chain of functions, a function, or None."""
    first, last = triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook
    return bool(getattr(first, "calls", first) or getattr(last, "calls", last))


def hook_tripwires() -> list[tuple[list | dict, int]]:
    """Containers with their sizes. No hook is set while each keeps its size, which C++ can read without the GIL."""
    overrides = vars(triton.knobs.runtime)
    chains = [getattr(getattr(triton.knobs.runtime, name), "calls", None) for name in _HOOK_NAMES]
    if None in chains or not overrides.keys().isdisjoint(_HOOK_NAMES):
        return [([], -1)]
    return [(overrides, len(overrides)), *[(chain, 0) for chain in chains if chain is not None]]


def runner(compiled: CompiledKernel, grid: tuple[int, int]) -> Callable[[int, tuple], None]:
    """The cheapest way to start a loaded kernel from Python, as `run(stream, arguments)`."""
    columns, rows = grid
    public = compiled[columns, rows, 1]
    try:
        launcher, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    except AttributeError:
        return lambda stream, arguments: public(*arguments, stream=stream)

    def run(stream: int, arguments: tuple) -> None:
        if launches_are_hooked():
            public(*arguments, stream=stream)
        else:
            # The three Nones are the hooks and their metadata, which take half the public route's time.
            launcher(columns, rows, 1, stream, function, metadata, None, None, None, *arguments)

    return run


@triton.jit
def _same(index: tl.tensor) -> tl.tensor:
    return index


def _as_int(index: Any) -> int:
    return index.handle.data.item() if hasattr(index, "handle") else index


# For a loop's bound that is known at run time. Triton 3.6's interpreter cannot convert one itself under NumPy 2.4.
loop_bound = _as_int if not absence and triton.knobs.runtime.interpret else _same
