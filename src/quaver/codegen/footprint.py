"""Keeps the process small: what compiling needed goes back to the operating system."""

import contextlib
import ctypes
import functools
import gc
import mmap
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from quaver.ir import Array, Graph


def forget_files(arrays: Iterable[Array | None]) -> None:
    """Lets go of the pages of files that the arrays map. A later read maps them again."""
    files = {id(file): file for file in map(_owner, arrays) if isinstance(file, mmap.mmap)}
    for file in files.values():
        with contextlib.suppress(OSError, ValueError), memoryview(file) as view:
            if view.readonly and hasattr(mmap, "MADV_DONTNEED"):  # so no page holds the only copy
                file.madvise(mmap.MADV_DONTNEED)


def forget_weights(graph: Graph) -> None:
    forget_files(node.value for node in graph.nodes)


def _owner(array: Any) -> Any:
    while isinstance(array, np.ndarray):
        array = array.base
    return array


@functools.cache
def _malloc_trim() -> Any:
    with contextlib.suppress(OSError, TypeError):
        return getattr(ctypes.CDLL(None), "malloc_trim", None)
    return None


def trim_heap() -> None:
    """glibc keeps freed memory until it is asked. Other allocators return it by themselves."""
    if trim := _malloc_trim():
        trim(ctypes.c_size_t(0))


@contextlib.contextmanager
def short_lived() -> Iterator[None]:
    """For a block that builds many cyclic objects and drops them all.

    Left alone, the collector would scan them again and again, and then keep them as old.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
            gc.collect(0)
