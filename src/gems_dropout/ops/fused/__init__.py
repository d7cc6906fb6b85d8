"""The fused ops, a folder each. `description.py` says what such a folder gives."""
