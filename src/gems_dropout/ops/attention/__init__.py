"""One family of attention kernels. Their scores are either given, or the product of queries and keys."""
