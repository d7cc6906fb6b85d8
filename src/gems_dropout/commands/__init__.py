"""What the `gems-dropout` command does, a file for each of its words."""
