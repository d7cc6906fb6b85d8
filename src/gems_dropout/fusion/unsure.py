"""How a guard gives up."""


class Unsure(Exception):
    """It cannot tell what some code would do, so that code runs as it is written."""
