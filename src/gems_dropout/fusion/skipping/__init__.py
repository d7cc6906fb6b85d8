"""`skip_dropped`: a branch of stochastic depth runs on the samples that are kept."""
