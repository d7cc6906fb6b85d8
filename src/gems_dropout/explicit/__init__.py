"""The `torch.library` ops, keys and DTensor support beneath `functional`."""
