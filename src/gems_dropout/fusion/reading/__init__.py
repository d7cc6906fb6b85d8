"""Reads what a `forward` computes from its code, without running it."""
