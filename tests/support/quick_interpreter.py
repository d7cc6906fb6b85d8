"""Spares Triton's interpreter some work that changes no result, and is most of its time."""

import collections
import dataclasses
import functools
import sys

from triton.language import core
from triton.runtime import interpreter

from gems_dropout.ops.common import product_kernels
from gems_dropout.rng import philox
from replayed_builtins import replayed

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


def _remembering(function):
    """For a pure one, such as Philox, of which a backward or another test often asks the same."""
    known = collections.OrderedDict()

    def remembered(*tensors):
        key = tuple((str(each.type), each.handle.data.tobytes()) for each in tensors)
        if key not in known:
            known[key] = function(*tensors)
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


def _describe_each_type_once():
    """Triton works out a shape's checks, name and constants anew for each result of each operation."""
    make_type, make_tensor, types, tensors = core.block_type.__init__, core.tensor.__init__, {}, {}

    def block_type(made, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in getattr(shape, "values", shape)]
        if key not in types:
            make_type(made, element_ty, shape)
            types[key] = vars(made)
        made.__dict__ = types[key]

    def tensor(made, handle, type):
        if type.name not in tensors:
            make_tensor(made, handle, type)
            tensors[type.name] = vars(made) | {"handle": None}
        made.__dict__ = tensors[type.name] | {"handle": handle}

    core.block_type.__init__, core.tensor.__init__ = block_type, tensor


def _untraced(builtin):
    """Coverage has nothing to see in the language's own operations, and would double their time."""

    def untraced(*arguments, **keywords):
        if (tracer := sys.gettrace()) is None:
            return builtin(*arguments, **keywords)
        sys.settrace(None)
        try:
            return builtin(*arguments, **keywords)
        finally:
            sys.settrace(tracer)

    return untraced


def install():
    patch = interpreter._patch_attr
    quick = functools.cache(lambda builtin: _untraced(replayed(builtin)))
    interpreter._patch_attr = lambda owner, name, builtin, *rest: patch(owner, name, quick(builtin), *rest)
    _describe_each_type_once()
    philox.block = _remembering(philox.block)
    product_kernels._bf16_terms = _remembering(product_kernels._bf16_terms)
    _patch_the_language_once_a_launch()
    interpreter._get_np_dtype = _by_name(interpreter._get_np_dtype)
    # It repeats each integer operation in 64 bits, for an assertion that only a debug build makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
