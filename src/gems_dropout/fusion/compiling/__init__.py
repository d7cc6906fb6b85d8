"""Under the user's own `torch.compile`, the matcher runs on each graph before Inductor does."""
