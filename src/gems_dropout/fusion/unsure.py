"""How a guard gives up."""


class Unsure(Exception):
    """It cannot tell what some code would do, so that code runs as it is written."""


GUARDS_FAILURES = (Unsure, NameError, TypeError)  # The code raises the other two again, in their turn.
