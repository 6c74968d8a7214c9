"""Kernels in C++ for the CPU, as operations that JAX can transform. Internal."""
