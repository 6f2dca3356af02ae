"""MXNet and Gluon exports: `NAME-symbol.json` with `NAME-EPOCH.params`. MXNet is not needed."""

from quaver.formats.mxnet import layers, tensors
from quaver.formats.mxnet.importer import read_mxnet

# The modules of converters register themselves on import.
__all__ = ["layers", "read_mxnet", "tensors"]
