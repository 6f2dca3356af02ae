"""Runs compiled programs on an NVIDIA GPU."""

from quaver.runtime.cuda.device import Cuda
from quaver.runtime.cuda.engine import CudaEngine

__all__ = ["Cuda", "CudaEngine"]
