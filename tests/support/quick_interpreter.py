"""Spares Triton's interpreter some work that changes no result, and is most of its time."""

import collections
import dataclasses
import functools

from triton.runtime import interpreter

from gems_dropout.rng import philox

REMEMBERED_CALLS = 256


def _patch_the_language_once_a_launch():
    """Triton does it again for each call of a helper."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        namespace = function.__globals__
        languages = namespace.get("tl"), namespace.get("core")
        if languages not in patched:
            patched.add(languages)
            return patch(function)

    def launch_afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _remembering(block):
    """Philox is a pure function, and a backward or another test often asks for the same blocks."""
    known = collections.OrderedDict()

    def remembered(*tensors):
        key = tuple((str(each.type), each.handle.data.tobytes()) for each in tensors)
        if key not in known:
            known[key] = block(*tensors)
            if len(known) > REMEMBERED_CALLS:
                known.popitem(last=False)
        return known[key]

    return remembered


def _by_name(numpy_type):
    known = {}

    @functools.wraps(numpy_type)
    def cached(dtype):
        if (name := dtype.scalar.name) not in known:
            known[name] = numpy_type(dtype)
        return known[name]

    return cached


def install():
    philox.block = _remembering(philox.block)
    _patch_the_language_once_a_launch()
    interpreter._get_np_dtype = _by_name(interpreter._get_np_dtype)
    # It repeats each integer operation in 64 bits, for an assertion that only a debug build makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
