"""The numbers that an activation's kernel and its plain form share. TorchScript reads them only from a module."""

LEAK = 0.01
STAR_SCALE = 0.8944
STAR_SHIFT = -0.4472
SMELU_BETA = 2.0
