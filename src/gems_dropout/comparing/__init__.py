"""Measures a user's own training steps, with stock and with us in turns."""
