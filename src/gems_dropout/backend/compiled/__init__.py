"""`compiled=True`: makes Inductor drop the elements that eager PyTorch drops."""
