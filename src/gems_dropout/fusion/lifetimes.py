"""Keeps what is known of a module or a class without keeping that, since it may lead to a model's weights."""

import weakref
from typing import TypeVar

Fact = TypeVar("Fact")


def keep_by_id(facts: dict[int, Fact], owner: object, fact: Fact) -> Fact:
    """For as long as the owner lives. An id is quicker than a weak key."""
    if id(owner) not in facts:
        weakref.finalize(owner, facts.pop, id(owner), None).atexit = False
    facts[id(owner)] = fact
    return fact
