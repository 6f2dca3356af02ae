"""Kernels and the forward pass for CPUs."""
