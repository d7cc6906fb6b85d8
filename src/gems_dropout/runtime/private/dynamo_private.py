"""Every use of Dynamo's private names. Importing this imports Dynamo, which takes seconds.

A function is captured by the entry that ahead-of-time compilation uses. So no frame is intercepted, and the caches,
limits and stances of `torch.compile` play no part.
"""

import abc
import builtins
import collections
import contextlib
import contextvars
import functools
import importlib
import inspect
import logging
import os
import random
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config, convert_frame, pgo, symbolic_convert, utils
from torch._dynamo.guards import CheckFunctionManager, GuardBuilder, _get_closure_vars
from torch._dynamo.metrics_context import MetricsContext
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource, DictGetItemSource, GlobalSource
from torch._dynamo.symbolic_convert import (
    InliningInstructionTranslator,
    InstructionTranslator,
    InstructionTranslatorBase,
)
from torch._dynamo.variables import ConstantVariable, UserDefinedObjectVariable, UserFunctionVariable
from torch._dynamo.variables import torch as torch_variables
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.misc import DebuggingVariable
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr
from torch._guards import CompileContext, CompileId, compile_context
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

# Where these differ from Dynamo's defaults, those trade faithfulness for the compiler's convenience.
SETTINGS = {
    "trace_numpy": False,
    "skip_nnmodule_hook_guards": False,
    "skip_fsdp_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    "use_recursive_dict_tags_for_guards": False,
    "enable_dynamo_decompositions": False,
    "record_runtime_overhead": False,
    "do_not_emit_runtime_asserts": True,
    "replay_side_effects": True,
    "guard_nn_modules": True,
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    "specialize_int": False,
    "specialize_float": False,
    "allow_rnn": False,
    "nested_graph_breaks": False,
    "verify_correctness": False,
    "caching_precompile": False,
    "reorderable_logging_functions": set(),
    "ignore_logging_functions": set(),
}

_compile_frame: Any = convert_frame.compile_frame
# PyTorch 2.11 hides the function modes by itself, and would lose them if they were hidden twice.
_CALLER_HIDES_MODES = "torch_function_mode_stack_state_mgr" not in convert_frame.trace_frame.__code__.co_names

SET_GRAD_ENABLED = torch._C._set_grad_enabled
ENTER_AUTOCAST, EXIT_AUTOCAST = torch.amp._enter_autocast, torch.amp._exit_autocast
LOG_API_USAGE = torch._C._log_api_usage_once
CHECKS = (torch._check, torch._assert)


def _check(condition: object, message: object = None) -> None:
    if not condition:
        raise RuntimeError  # That ends the capture, and the module's own code raises the real one.


def _check_with(error: type, condition: object, message: object) -> None:
    _check(condition)


# Dynamo refuses a message that names a tensor, as that of `multi_head_attention_forward` does.
_CHECKS: dict[int, Any] = {id(torch._check): _check, id(torch._assert): _check, id(torch._check_with): _check_with}


class Rules(abc.ABC):
    """What the caller decides while Dynamo traces. Any of them may raise, which ends the capture."""

    def seen_as(self, value: object) -> Any:
        """What Dynamo is to take for a value that the code reads: itself, None, or a function to trace into."""
        return value

    def is_rate(self, name: str, value: object) -> bool:
        """Whether this number is an input of the graph from the start."""
        return False

    def takes_any_rate(self, target: object) -> bool:
        """Whether the result of that call has one shape for all numbers between 0 and 1."""
        return False

    def count_instruction(self) -> Any:
        return None

    @abc.abstractmethod
    def compiled(self, module: GraphModule, inputs: list) -> Callable[..., object]: ...


class Frame(NamedTuple):
    call: Callable[[FunctionType, tuple, dict], object]  # fetches the inputs, runs the graph, and replays side effects
    holds: Callable[[dict], bool]  # for those three arguments by name
    dead_objects: list  # that a guard knows by their id
    traced_code: list[CodeType]
    has_side_effects: bool
    draws_in_python: bool


def new_history() -> dict:
    """Of the sizes and numbers that captures have seen. Those that have changed become symbolic."""
    return collections.defaultdict(pgo.CodeState)


_CALL = eval(
    compile("lambda function, arguments, keywords: function(*arguments, **keywords)", "<forward>", "eval")
).__code__


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """The user's logs, counters, metrics and generator hear nothing of this block."""
    thread = threading.get_ident()
    loggers = [each for name, each in [*logging.root.manager.loggerDict.items()] if name.startswith("torch")]
    with contextlib.ExitStack() as stack:
        for handler in {each for logger in loggers for each in getattr(logger, "handlers", ())}:
            handler.addFilter(is_shown := lambda record: record.thread != thread)
            stack.callback(handler.removeFilter, is_shown)
        stack.callback(random.setstate, random.getstate())  # Dynamo draws its example of a random number.
        if classes := getattr(inspect, "_shadowed_dict_from_mro_tuple", None):
            stack.callback(classes.cache_clear)  # Up to Python 3.12.3 it would keep classes, and so weights, alive.
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        for counts in (utils.counters, utils.compilation_time_metrics):
            stack.enter_context(mock.patch.dict(counts, clear=True))
        metrics = MetricsContext(on_exit=lambda *_: None)
        stack.enter_context(mock.patch.object(utils._metrics_context_tls, "metrics_context", metrics, create=True))
        stack.enter_context(metrics)
        stack.enter_context(utils.dynamo_timed("gems_dropout", log_pt2_compile_event=True))
        yield


def _context_values(output: Any) -> dict[object, list]:
    """For each context variable, what the traced code has set and not reset."""
    return vars(output).setdefault("gems_dropout_context", collections.defaultdict(list))


class _ContextVariable(UserDefinedObjectVariable):
    """Dynamo has none. Libraries, such as that of transformers' kernels, avoid theirs only while `is_compiling`."""

    def call_method(self, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        variable: Any = self.value
        values = _context_values(tx.output)[variable]
        if name == "get" and not args:
            source = CallFunctionNoArgsSource(AttrSource(self.source, "get"))  # type: ignore[arg-type]
            return values[-1] if values else VariableBuilder(tx, source)(variable.get())
        if name == "set":
            values.append(*args)
            return ConstantVariable.create(len(values))
        if name == "reset" and args[0].as_python_constant() == len(values):
            values.pop()
            return ConstantVariable.create(None)
        return super().call_method(tx, name, args, kwargs)


class _Warn(DebuggingVariable):
    """It comes after the graph, as other side effects do. Dynamo's is lost if an inner function calls it."""

    can_reorder_logs: Any = staticmethod(lambda *arguments: True)

    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        named = [kwargs[name] for name in ("message", "category") if name in kwargs]
        super().call_function(tx.output.root_tx, [*args[:2], *named], {})
        return ConstantVariable.create(None)


def _wrapped(wrap: Callable[..., Any], rules: Rules, builder: Any, value: Any) -> Any:
    if isinstance(value, float) and rules.is_rate(builder.source.name, value):
        with config.patch(assume_static_by_default=False):
            return builder.wrap_symfloat(float(value))
    if type(value) is contextvars.ContextVar or value is warnings.warn:
        builder.install_guards(GuardBuilder.ID_MATCH)
        return (_Warn if value is warnings.warn else _ContextVariable)(value, source=builder.source)
    if (seen := _CHECKS.get(id(value)) or rules.seen_as(value)) is value:
        return wrap(builder, value)
    if seen is None:  # Without a source of its own, the constant that all share would be given this one.
        return ConstantVariable.create(None, source=builder.source)
    wrap(builder, value)  # for its guards
    return UserFunctionVariable(seen)


def _run_on_fakes(run: Callable[..., Any], rules: Rules, tracer: Any, node: Node, *rest: Any) -> Any:
    """PyTorch's argument parser would pin a symbolic rate to its present value."""

    def plain(value: Any) -> Any:
        if not isinstance(value, torch.SymFloat):
            return value
        return hint(value) if 0 < value < 1 else float(value)

    return run(tracer, node, *torch.fx.node.map_aggregate(rest, plain) if rules.takes_any_rate(node.target) else rest)


def _own_globals(find: Callable[..., Any], translator: Any, name: str) -> Any:
    """Dynamo would read those of the module with their `__name__`, which after unpickling or `exec` are others."""
    scope = translator.f_globals
    if getattr(sys.modules.get(scope.get("__name__")), "__dict__", None) is scope:
        return find(translator, name)
    source = GlobalSource(translator.output.install_global_by_id("___unnamed_scope", scope))
    return scope, VariableBuilder(translator, source)(scope), DictGetItemSource(source, name)


def saving_nothing() -> contextlib.AbstractContextManager:
    """A checkpoint must not hear of fake tensors."""
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing)


@contextlib.contextmanager
def _tracing_by(rules: Rules, history: dict) -> Iterator[None]:
    wrap, run, find = VariableBuilder._wrap, utils.run_node, InliningInstructionTranslator.get_globals_source_and_value
    step = InstructionTranslatorBase.step
    as_in_eager = {function: answer and False for function, answer in torch_variables.tracing_state_functions().items()}
    with (
        config.patch({name: value for name, value in SETTINGS.items() if hasattr(config, name)}),
        mock.patch.object(pgo, "_CODE_STATE", history),
        mock.patch.object(torch_variables, "tracing_state_functions", lambda: as_in_eager),
        mock.patch.object(VariableBuilder, "_wrap", lambda *given: _wrapped(wrap, rules, *given)),
        mock.patch.object(VariableBuilder, "mark_static_input", lambda *given, **named: None),
        mock.patch.object(InstructionTranslatorBase, "step", lambda tracer: rules.count_instruction() or step(tracer)),
        mock.patch.object(utils, "run_node", functools.partial(_run_on_fakes, run, rules)),
        mock.patch.object(
            InliningInstructionTranslator, "get_globals_source_and_value", lambda *given: _own_globals(find, *given)
        ),
        # Dynamo's remembers the first module of each name, whose globals are not those of one imported anew.
        mock.patch.object(symbolic_convert, "_import_module", importlib.import_module),
        compile_context(CompileContext(CompileId(frame_id=0, frame_compile_id=0))),
        torch._C._PreserveDispatchKeyGuard(),
        torch.set_grad_enabled(torch.is_grad_enabled()),
        saving_nothing(),
    ):
        yield


def _pass_floats_as_they_are(module: GraphModule) -> None:
    """Dynamo would wrap each in a tensor, and unwrap it in the graph."""
    for node in module.graph.find_nodes(op="placeholder"):
        argument = node.meta["grapharg"]
        if argument.pass_arg_as_tensor and not argument.is_tensor and all(each.target == "item" for each in node.users):
            argument.pass_arg_as_tensor = False
            for item in [*node.users]:
                node.meta["example_value"], node.type = item.meta["example_value"], None
                item.replace_all_uses_with(node)
                module.graph.erase_node(item)


def capture(function: FunctionType, arguments: tuple, keywords: dict, rules: Rules, history: dict) -> Frame:
    """None of the function's code runs. What cannot be captured whole raises."""
    scope: dict[str, Any] = {"__builtins__": builtins}
    given = {"function": function, "arguments": arguments, "keywords": keywords}
    compiled: dict[str, Any] = {}
    dead_objects, references, side_effects = list[object](), list[object](), list[object]()

    def backend(module: GraphModule, inputs: list) -> Callable[..., object]:
        effects = InstructionTranslator.current_tx().output.side_effects  # They are forgotten after this.
        side_effects.extend(
            [each.source for each in effects._get_modified_vars() if each.source] + [*effects.tensor_hooks]
        )
        _pass_floats_as_they_are(module)
        return compiled.setdefault(module.meta["backend_id"], rules.compiled(module, inputs))

    class Guards(CheckFunctionManager):
        def id_ref(self, obj: object, obj_str: str) -> int:
            with contextlib.suppress(TypeError):
                references.append(weakref.ref(obj, dead_objects.append))
            return id(obj)

    with convert_frame.compile_lock, _unobserved(), _tracing_by(rules, history):
        with torch_function_mode_stack_state_mgr if _CALLER_HIDES_MODES else contextlib.nullcontext():
            traced = _compile_frame(_CALL, scope, given, vars(builtins), (), backend, True, set(), frame_state={})
        output: Any = traced.tracer_output.output_graph
        if any(_context_values(output).values()):
            raise RuntimeError("it leaves a context variable set")
        # In PyTorch 2.11 each guard on a symbolic float would make a tensor of it, only to ask for its `item()`.
        with mock.patch.dict(_get_closure_vars(), ___as_tensor=np.float64):
            guards = Guards(_CALL, output).guard_manager
    scope.update(compiled, references=references)
    frame = Frame(
        call=FunctionType(traced.bytecode, scope),
        holds=guards.root.check,
        dead_objects=dead_objects,
        traced_code=output.traced_code,
        has_side_effects=bool(side_effects),
        draws_in_python=bool(output.random_calls),
    )
    scope["guards"] = guards
    output.cleanup()
    given.clear()
    return frame


allow_any_size = torch._dynamo.maybe_mark_dynamic  # of a tensor along a dimension, for the next capture


def is_compiled_function(value: object) -> bool:
    return (
        isinstance(value, FunctionType)
        and "_torchdynamo_orig_callable" in vars(value)
        and not vars(value).get("_torchdynamo_disable")
    )


def cause_of(error: Exception) -> str:
    """In one line, with the place in the model's code."""
    error = getattr(error, "inner_exception", error)
    frames = [each for each in getattr(error, "real_stack", None) or () if not each.filename.startswith("<")]
    places = [f" at {os.path.basename(each.filename)}:{each.lineno}" for each in frames[-1:]]
    return (str(error).strip().partition("\n")[0][:100] or type(error).__name__) + "".join(places)


# For the graphs that it gives


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def is_checkpoint(target: object) -> bool:
    return target is torch.ops.higher_order.tag_activation_checkpoint


fake_mode = functools.partial(FakeTensorMode, allow_non_fake_inputs=True, allow_fallback_kernels=False)


def hint(number: Any) -> Any:
    """The value that a symbolic number has now, without a guard."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number
    return number.node.pytype(number.node.hint)


def hint_with(values: Sequence[tuple[torch.SymInt, int]], number: Any) -> Any:
    """The same, if those symbols had those values."""
    if not isinstance(number, torch.SymInt):
        return hint(number)
    return int(number.node.expr.subs([(symbol.node.expr, value) for symbol, value in values]))


def pinned(number: Any) -> Any:
    """That value, with a guard."""
    return number.node.pytype(number) if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number


@contextlib.contextmanager
def hooks_while_tracing(pack: Callable[[torch.Tensor], object]) -> Iterator[None]:
    """Dynamo keeps saved-tensor hooks from running."""
    was_tracing = torch._C._autograd._saved_tensors_hooks_set_tracing(False)
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed):
            yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(was_tracing)


class TracedFrame(NamedTuple):
    code: CodeType | None  # None if the backend is called after tracing, as in compiling ahead of time
    scope: dict[str, Any]  # in which a path such as `L['self'].attention` has its value


def traced_frame() -> TracedFrame:
    """That from which the graph comes that a backend has been given."""
    if (tracer := getattr(symbolic_convert.tls, "current_tx", None)) is None:
        return TracedFrame(None, {})
    return TracedFrame(tracer.f_code, {"L": tracer.f_locals, "G": tracer.f_globals})


def scope_of(frame: FrameType) -> dict[str, Any]:
    return {"L": frame.f_locals, "G": frame.f_globals}


def path_of_local(name: str) -> str:
    return f"L[{name!r}]"


def module_paths(node: Node) -> dict[int, str]:
    """Of the modules within which it was called, from the outermost on, by their ids."""
    stack = node.meta.get("nn_module_stack", {})
    return {int(key): path for name, (path, _) in stack.items() if (key := name.partition("@")[0]).isdecimal()}


def example_mode(example: Any) -> contextlib.AbstractContextManager:
    """Within this block, ops on Dynamo's fake tensors, such as this one, keep their symbolic sizes."""
    stack = contextlib.ExitStack()
    stack.enter_context(example.fake_mode)
    stack.enter_context(enable_python_dispatcher())
    return stack


def computed(size: int | torch.SymInt, symbols: Sequence[Node]) -> Node | int:
    """From the nodes of those symbols, by new nodes."""
    if isinstance(size, int) or size.node.expr.is_number:
        return int(size)
    tracer = GraphAppendingTracer(symbols[0].graph)
    known = {each.meta["example_value"].node.expr: Proxy(each, tracer) for each in symbols}
    return sympy_interp(PythonReferenceAnalysis, known, size.node.expr).node
