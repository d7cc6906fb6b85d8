"""What `functional` rests on: eager calls and `torch.library` ops on a key's mask, and DTensor."""
