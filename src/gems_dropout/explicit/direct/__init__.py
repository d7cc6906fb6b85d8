"""Eager calls on the target, which skip the dispatcher and are replayed from plans, backward included."""
