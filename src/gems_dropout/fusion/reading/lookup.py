"""Guesses what an expression in a module's method stands for, and runs none of the module's code to find out.

A wrong guess costs a fusion and nothing else, since each call is judged again when it is made.
"""

import ast
import builtins
import inspect
import types
from typing import Any

import torch

from gems_dropout.fusion.reading import source

CONTAINERS = (torch.nn.ModuleDict, torch.nn.ModuleList, torch.nn.Sequential)


def _attribute(owner: Any, name: str) -> list[Any]:
    if isinstance(owner, super):
        classes = owner.__self_class__.__mro__  # type: ignore[attr-defined]
        later = classes[classes.index(owner.__thisclass__) + 1 :]  # type: ignore[attr-defined]
        found = next((vars(each)[name] for each in later if name in vars(each)), None)
        return [types.MethodType(found, owner.__self__)] if inspect.isfunction(found) else []  # type: ignore[attr-defined]
    try:
        found = inspect.getattr_static(owner, name)
    except AttributeError:
        try:
            return [torch.nn.Module.__getattr__(owner, name)] if isinstance(owner, torch.nn.Module) else []
        except AttributeError:
            return []
    is_method = isinstance(owner, torch.nn.Module) and inspect.isfunction(found) and name not in vars(owner)
    return [types.MethodType(found, owner) if is_method else found]


class Lookup:
    def __init__(self, module: torch.nn.Module, function: Any, tree: ast.FunctionDef) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self._closure = {name: source.contents(cell) for name, cell in cells}
        self._outer = self._closure, function.__globals__, vars(builtins)
        self._prefix = source.private_prefix(function)
        self._module, self._self = module, function.__code__.co_varnames[0]
        self._locals: dict[str, list[ast.expr]] = {name: [] for name in function.__code__.co_varnames}
        for node in ast.walk(tree):
            match node:
                case ast.Assign([ast.Name(name)], value):
                    self._locals.setdefault(name, []).append(value)
                case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                    for target, value in zip(targets, values, strict=False):
                        self._locals.setdefault(ast.unparse(target), []).append(value)
                case ast.For(ast.Name(name), container):
                    self._locals.setdefault(name, []).append(ast.Subscript(container, ast.Constant(0)))

    def candidates(self, node: ast.AST, visited: frozenset[str] = frozenset()) -> list[Any]:
        """An item of a container may be any of its modules."""
        match node:
            case ast.Constant(value):
                return [value]
            case ast.Name(name) if name == self._self:
                return [self._module]
            case ast.Name(name) if name in self._locals:
                values = [] if name in visited else self._locals[name]
                return [each for value in values for each in self.candidates(value, visited | {name})]
            case ast.Name(name):
                return [scope[name] for scope in self._outer if name in scope][:1]
            case ast.Attribute(value, name):
                name = self._prefix * (name.startswith("__") and not name.endswith("__")) + name
                return [each for owner in self.candidates(value, visited) for each in _attribute(owner, name)]
            case ast.Subscript(value):
                containers = [each for each in self.candidates(value, visited) if isinstance(each, CONTAINERS)]
                return [child for each in containers for child in each.children()]
            case ast.Call(ast.Name("super"), []) if isinstance(self._module, self._closure.get("__class__") or ()):
                return [super(self._closure["__class__"], self._module)]
        return []

    def first(self, node: ast.AST) -> Any:
        return next(iter(self.candidates(node)), None)

    def runs_code(self, node: ast.Attribute) -> bool:
        return any(isinstance(each, property) for each in self.candidates(node))
