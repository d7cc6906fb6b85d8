"""What Inductor gets from us: eager's masks, and the fused ops that it cannot make."""
