"""Makes the twin of a method: the same code, in which kernels may stand in for some windows."""
