"""Keeps what has been learnt of a class without keeping the class, which may lead to a model's weights."""

import weakref
from typing import TypeVar

Fact = TypeVar("Fact")


def keep_for_class(facts: dict[int, Fact], owner: type, fact: Fact) -> Fact:
    """Under the class's id, which is quicker than a weak key, and for as long as it lives."""
    if id(owner) not in facts:
        weakref.finalize(owner, facts.pop, id(owner), None).atexit = False
    facts[id(owner)] = fact
    return fact
