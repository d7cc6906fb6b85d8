"""What a fused `forward` looks at on each call, before it lets a kernel stand in for its own code."""
