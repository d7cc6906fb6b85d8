"""The Triton kernels, each of which reads as its formula. The planners beside this folder launch them."""
