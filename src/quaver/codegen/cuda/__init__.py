"""Kernels for NVIDIA GPUs, as PTX."""

from quaver.codegen.cuda.export import export_ptx

__all__ = ["export_ptx"]
