"""Where a tensor's elements lie: stride arithmetic on the host, and the indexing that all kernels share."""
