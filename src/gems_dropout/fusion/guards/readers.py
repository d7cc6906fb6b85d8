"""Writes the straight code that tells, on each call, which step a module of one class would do.

It holds neither the class nor its globals.
"""

import ast
import functools
import types

from gems_dropout.fusion.guards import inert
from gems_dropout.fusion.reading import source
from gems_dropout.fusion.unsure import Unsure
from gems_dropout.runtime.private.torch_private import IS_ONLY_FORWARD, PARAMETERS

_READER = """
def read(module):
    forward, own = (owner := type(module)).forward, module.__dict__
    if forward.__code__ is not code:
        return read_anew(module)
    step = {step}
    return step if owner.__call__ is MODULE_CALL and {is_only_forward} else hooked(module, step)
"""


def _operand_text(node: ast.AST, owner: type, definition: source.Definition) -> str:
    module, *others = *definition.code.co_varnames, *definition.code.co_freevars
    match node:
        case ast.Constant():
            return ast.unparse(node)
        case ast.Name(name) if name not in (module, *others):
            return f"forward.__globals__[{name!r}]"
        case ast.Attribute(ast.Name(id), name) if id == module:
            name = definition.mangled(name)
            in_general = f"attribute(module, {name!r})"
            if inert.is_class_attribute(owner, name) or not inert.has_usual_lookup(owner):
                return in_general
            parameters = f"own[{PARAMETERS!r}]"
            as_parameter = f"{parameters}[{name!r}] if {name!r} in {parameters} else {in_general}"
            return f"(module.{name} if {name!r} in own else {as_parameter})"
        case ast.Attribute(value, name):
            holder, name = _operand_text(value, owner, definition), definition.mangled(name)
            in_general = f"attribute(holder, {name!r})"
            return f"(holder.__dict__[{name!r}] if type(holder := {holder}) is ModuleType else {in_general})"
    raise Unsure


def _step_text(owner: type, forward: object) -> str:
    """The code that gives the step, if `forward` just returns a function of its input."""
    definition = source.Definition.of(forward)
    tree, code = source.tree_of(definition), definition.code
    input = code.co_varnames[1] if code.co_argcount == code.co_nlocals == 2 else None
    match tree.body:
        case [ast.Return(ast.Name(name))] if name == input:
            return "IdentityStep()"
        case [ast.Return(ast.Call(function, [ast.Name(name), *rest], keywords))] if name == input:
            callee, *parts = [_operand_text(each, owner, definition) for each in (function, *rest)]
            parts += [f"{each.arg}={_operand_text(each.value, owner, definition)}" for each in keywords if each.arg]
            if all(each.arg for each in keywords):
                return f"makers[{callee}]({', '.join(parts)})"
    raise Unsure


@functools.lru_cache(maxsize=source.MAX_FUNCTIONS)
def _compiled(step: str) -> types.CodeType:
    return compile(_READER.format(step=step, is_only_forward=IS_ONLY_FORWARD), "<gems_dropout's guard>", "exec")


def reader_for(owner: type) -> types.CodeType:
    """Running it defines `read(module)`. `callees.py` supplies its other names."""
    try:
        return _compiled(_step_text(owner, inert.class_attribute(owner, "forward")))
    except (source.Unreadable, Unsure):
        return _compiled("declined")
