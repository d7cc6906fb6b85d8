"""What changes a model that the user has built."""
