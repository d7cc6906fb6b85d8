"""Notices when a library's code is no longer what an adapter was written for."""

import ast
import functools
import hashlib

from gems_dropout.fusion.reading import source

SEQUENTIALS_FORWARD = {"11c26555da74"}


@functools.lru_cache(maxsize=source.MAX_FUNCTIONS)
def digest(definition: source.Definition, *, ignores_names: bool = False) -> str:
    """Changes with what the function does, and not with its comments, annotations or layout.

    With `ignores_names`, its variables count by their place.
    """
    tree, variables = source.tree_of(definition), definition.code.co_varnames
    for node in ast.walk(tree) if ignores_names else ():
        if isinstance(node, ast.Name) and node.id in variables:
            node.id = f"<{variables.index(node.id)} of {definition.code.co_argcount}>"
    body = "\n".join(map(ast.unparse, tree.body))
    return hashlib.sha256(body.encode()).hexdigest()[:12]


def check_unchanged(owner: type, digests: dict[str, set[str]]) -> None:
    """Each named method must have one of its digests."""
    for name, known in digests.items():
        if digest(source.Definition.of(getattr(owner, name, None))) not in known:
            library = owner.__module__.partition(".")[0]
            raise source.Unreadable(f"{library}'s {owner.__name__}.{name} is not the code that fuse() was written for")
