"""Runs compiled programs on an NVIDIA GPU."""

from quaver.runtime.cuda.device import Cuda

__all__ = ["Cuda"]
