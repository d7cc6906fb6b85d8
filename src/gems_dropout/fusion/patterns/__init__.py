"""The patterns, a file each: a formula, and the fused op that takes its place."""
