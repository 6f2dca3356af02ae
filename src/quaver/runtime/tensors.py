"""The tensors of one call: the caller's inputs and `out` buffers, and the results."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quaver.errors import InputError, QuaverError
from quaver.ir import Array, Feed, Sizes, TensorType, dims, feeds
from quaver.runtime.device import Device, Tensor

Declared = Mapping[str, TensorType]


def checked_inputs(device: Device, declared: Declared, feed: Feed) -> list[Tensor]:
    """In the model's order. Those that are on the device stay there."""
    borrowed = {}
    if isinstance(feed, Mapping):
        feed = dict(feed)
        for name in (name for name in declared if name in feed):
            if tensor := device.borrow(feed[name], f"input {name!r}", declared[name].dtype):
                borrowed[name] = tensor
                feed[name] = np.empty(0, declared[name].dtype)  # for the usual checks to see
    arrays = feeds.gather_inputs(declared, feed)
    return [borrowed.get(name, array) for name, array in zip(declared, arrays)]


def checked_buffers(
    device: Device,
    declared: Declared,
    out: Mapping[str, Any],
    inputs: Sequence[Tensor],
    sizes: Sizes,
) -> list[Tensor | None]:
    """For each output in order, the caller's buffer if there is one."""
    if not isinstance(out, Mapping):
        raise InputError(f"`out` is a dict from output name to array, not {type(out).__name__}")
    buffers: dict[str, Tensor] = {}
    for name, given in out.items():
        if name not in declared:
            raise InputError(f"{name!r} is not an output; there are {', '.join(declared)}")
        label, output = f"the buffer for {name!r}", declared[name]
        buffer = device.borrow(given, label, output.dtype) or _host_buffer(given, label, output)
        if any(_overlap(buffer, other) for other in (*inputs, *buffers.values())):
            raise InputError(f"{label} overlaps an input or another buffer")
        if all(symbol.name in sizes for symbol in dims.symbols_in(output.shape)):
            _check_shape(name, buffer, dims.evaluate_shape(output.shape, sizes))
        buffers[name] = buffer
    return [buffers.get(name) for name in declared]


def _host_buffer(given: Any, label: str, declared: TensorType) -> Array:
    buffer = _view_of(given)
    if buffer is None or buffer.dtype != declared.dtype:
        raise InputError(f"{label} must be an array of {declared.dtype}")
    if not buffer.flags.carray:
        raise InputError(f"{label} must be writable and C-contiguous")
    return buffer


def _view_of(given: Any) -> Array | None:
    """An array over the caller's own memory; None if that would take a copy."""
    if isinstance(given, np.ndarray):
        return given
    with contextlib.suppress(TypeError, ValueError, RuntimeError, BufferError):
        if hasattr(given, "__dlpack__"):
            return np.from_dlpack(given)
        return np.asarray(given, copy=False)
    return None


def _overlap(a: Tensor, b: Tensor) -> bool:
    if isinstance(a, np.ndarray):
        return isinstance(b, np.ndarray) and np.may_share_memory(a, b)
    return bool(a.overlaps(b))


def _check_shape(name: str, buffer: Tensor, shape: tuple[int, ...]) -> None:
    if buffer.shape != shape:
        raise InputError(
            f"the buffer for {name!r} has shape {list(buffer.shape)}, not {list(shape)}"
        )


def allocate_results(
    types: Sequence[TensorType], shapes: Sequence[tuple[int, ...]], buffers: Sequence[Tensor | None]
) -> list[Tensor]:
    """Each buffer that has the right shape, and new arrays for the rest."""
    try:
        return [
            given if given is not None and given.shape == shape else np.empty(shape, x.dtype)
            for given, shape, x in zip(buffers, shapes, types)
        ]
    except MemoryError as error:
        raise QuaverError(f"{error}; try smaller inputs") from None


def deliver(results: Mapping[str, Tensor], buffers: Sequence[Tensor | None]) -> None:
    """Copies into the buffers that were not written in place."""
    pending = {
        name: buffer
        for name, buffer in zip(results, buffers)
        if buffer is not None and buffer is not results[name]
    }
    for name, buffer in pending.items():  # all first, so that a refusal writes to none
        _check_shape(name, buffer, results[name].shape)
    for name, buffer in pending.items():
        if isinstance(buffer, np.ndarray):
            np.copyto(buffer, results[name])
        else:
            buffer.fill(results[name])


def on_host(tensor: Tensor) -> Array:
    return tensor if isinstance(tensor, np.ndarray) else tensor.fetch()
