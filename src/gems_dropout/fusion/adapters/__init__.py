"""Fused forwards written by hand, for library code that reading cannot see through."""
