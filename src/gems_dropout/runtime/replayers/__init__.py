"""Runs plans, from C++ or from Python. Neither replayer knows an op."""
