"""Runs each of the language's operations through Triton once for its operands' types, and then repeats its NumPy calls.

Which calls it makes follows from types and constants alone, and working that out takes far longer than the calls.
"""

from typing import NamedTuple

from triton.language import core
from triton.runtime import interpreter

MAX_TRACES = 8192

_builder, _Handle = interpreter.interpreter_builder, interpreter.TensorHandle
_traces = {}  # None for an operation that does not go through the builder alone


class _Slot(int):
    """The place of a value among the operands and the results so far."""


class _Trace(NamedTuple):
    calls: list
    result: _Slot
    type: core.dtype

    def replay(self, values):
        for method, arguments in self.calls:
            values.append(method(*[values[each] if type(each) is _Slot else each for each in arguments]))
        return core.tensor(values[self.result], self.type)


class _Recorder:
    def __init__(self, handles):
        self.values, self.constants, self.calls, self.is_whole = [*handles], [], [], True

    def _place_of(self, value):
        slots = [_Slot(at) for at, each in enumerate(self.values) if each is value]
        is_unknown = isinstance(value, _Handle) and not slots and not any(each is value for each in self.constants)
        is_nested = isinstance(value, list | tuple) and any(isinstance(each, _Handle) for each in value)
        self.is_whole &= len(slots) < 2 and not (is_unknown or is_nested)
        return slots[0] if slots else value

    def call(self, name, *arguments, **keywords):
        _builder.__class__ = interpreter.InterpreterBuilder  # Its calls of itself are a part of this one.
        result = (method := getattr(_builder, name))(*arguments, **keywords)
        _builder.__class__ = _RecordingBuilder
        places = [self._place_of(each) if each is not None else None for each in arguments]
        self.is_whole &= not keywords
        if name.startswith("get_") or (name == "create_splat" and _Slot not in map(type, places)):
            self.constants.append(result)
        elif not any(result is each for each in self.values if each is not None):
            self.calls.append((method, places))
            self.values.append(result)
        return result

    def trace_of(self, result):
        slot = self._place_of(result.handle) if type(result) is core.tensor else None
        return _Trace(self.calls, slot, result.type) if self.is_whole and type(slot) is _Slot else None


class _RecordingBuilder(interpreter.InterpreterBuilder):
    def __getattribute__(self, name):
        if not name.startswith(("create_", "get_")):
            return super().__getattribute__(name)
        return lambda *arguments, **keywords: self.recorder.call(name, *arguments, **keywords)


def _described(value, handles):
    if type(value) is core.tensor:
        handles.append(value.handle)
        return value.type.name
    if isinstance(value, tuple | list | core.tuple):
        return tuple([_described(each, handles) for each in value])
    return type(value), repr(value)


def replayed(builtin):
    def run(*arguments, _semantic, **keywords):
        handles = []
        key = builtin, *keywords, *[_described(each, handles) for each in (*arguments, *keywords.values())]
        is_nested = type(_builder) is _RecordingBuilder
        if not is_nested and (trace := _traces.get(key)):
            return trace.replay(handles)
        if is_nested or key in _traces or len({*map(id, handles)}) < max(len(handles), 1):
            return builtin(*arguments, _semantic=_semantic, **keywords)
        if len(_traces) >= MAX_TRACES:
            _traces.clear()
        _builder.recorder, _builder.__class__ = _Recorder(handles), _RecordingBuilder
        try:
            result = builtin(*arguments, _semantic=_semantic, **keywords)
        finally:
            _builder.__class__ = interpreter.InterpreterBuilder
        _traces[key] = _builder.recorder.trace_of(result)
        return result

    return run
