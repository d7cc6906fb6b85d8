"""`recompute_outputs()`: keep a dropout's input in place of its output, and rebuild the output in backward."""
