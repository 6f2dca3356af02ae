"""An engine whose feeds and `out` buffers may already be on its GPU."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from quaver.errors import InputError
from quaver.ir import Array, Feed, Graph, TensorType, feeds
from quaver.runtime.cuda.device import Cuda
from quaver.runtime.cuda.dlpack import GpuTensor, borrow, is_on_gpu
from quaver.runtime.cuda.executable import CudaExecutable
from quaver.runtime.device import KernelTime
from quaver.runtime.engine import Engine, _check_shape


class CudaEngine(Engine):
    def __init__(self, graph: Graph, device: Cuda) -> None:
        super().__init__(graph, device)
        self._gpu = device.gpu

    def _borrow(
        self, given: Mapping[str, Any], declared: Mapping[str, TensorType], role: str
    ) -> dict[str, GpuTensor]:
        gpu = self._gpu
        return {
            name: borrow(x, f"{role} {name!r}", declared[name].dtype, gpu.ordinal, int(gpu.stream))
            for name, x in given.items()
            if name in declared and is_on_gpu(x)
        }

    def _run(
        self, feed: Feed, out: Mapping[str, Array] | None, profile: list[KernelTime] | None
    ) -> dict[str, Array]:
        out = out or {}
        sources = self._borrow(feed, self.inputs, "input") if isinstance(feed, Mapping) else {}
        sinks = self._borrow(out, self.outputs, "the buffer for")
        if not sources and not sinks:
            return super()._run(feed, out, profile)
        for name, sink in sinks.items():
            others = (x for x in (*sources.values(), *sinks.values()) if x is not sink)
            if any(sink.overlaps(other) for other in others):
                raise InputError(f"the buffer for {name!r} overlaps an input or another buffer")

        # The usual checks see an empty array in the place of each tensor on the GPU.
        stand_ins = {name: np.empty(0, x.dtype) for name, x in sources.items()}
        arrays = feeds.gather_inputs(self.inputs, {**feed, **stand_ins})
        inputs: list[Any] = [sources.get(name, x) for name, x in zip(self.inputs, arrays)]
        sizes = feeds.bind_sizes(self.inputs, inputs)
        on_host = self._check_buffers(
            {n: x for n, x in out.items() if n not in sinks}, arrays, sizes
        )
        buffers: list[Any] = [sinks.get(name, x) for name, x in zip(self.outputs, on_host)]
        with self._lock, self._gpu.current():
            if isinstance(self._executable, CudaExecutable):
                results = self._executable.run(inputs, sizes, buffers, profile)
            else:  # stages on the host lie between, so everything passes through it
                results = self._executable.run([*map(self._fetch, inputs)], sizes, on_host, profile)
            for name, buffer, result in zip(self.outputs, buffers, results):
                if buffer is not None and buffer is not result:
                    _check_shape(name, buffer, result.shape)
                    self._deliver(buffer, result)
        return {name: out.get(name, result) for name, result in zip(self.outputs, results)}

    def _fetch(self, tensor: Array | GpuTensor) -> Array:
        if not isinstance(tensor, GpuTensor):
            return tensor
        array = np.empty(tensor.shape, tensor.dtype)
        self._gpu.download(array, tensor.address)
        self._gpu.wait()
        return array

    def _deliver(self, buffer: Array | GpuTensor, result: Array) -> None:
        if isinstance(buffer, GpuTensor):
            self._gpu.upload(buffer.address, result)
            self._gpu.wait()
        else:
            np.copyto(buffer, result)
