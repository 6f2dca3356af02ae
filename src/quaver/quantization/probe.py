"""Runs a float graph and shows the tensors inside it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

from quaver.ir import Array, Feed, Graph, Node
from quaver.ops.interpreter import interpret

Item = TypeVar("Item")


class Progress(Protocol):
    """Wraps a long loop to show how far it is."""

    def __call__(self, items: Iterable[Item], doing: str, /) -> Iterable[Item]: ...


def quietly(items: Iterable[Item], doing: str) -> Iterable[Item]:
    return items


def runner(graph: Graph) -> Callable[[Feed], dict[str, Array]]:
    try:
        from quaver.runtime.engine import compile
    except ImportError:
        return lambda feed: interpret(graph, feed)
    return compile(graph, cache=False).run


class Probe:
    """With `at_once`, holds only that many of the tensors at a time, and runs more often."""

    def __init__(self, graph: Graph, tensors: Sequence[Node], at_once: int | None = None) -> None:
        step = at_once or len(tensors) or 1
        chunks = [tensors[start : start + step] for start in range(0, len(tensors), step)]
        self._passes = [
            (chunk, runner(graph.with_outputs({str(i): x for i, x in enumerate(chunk)})))
            for chunk in chunks
        ]

    def __call__(self, feed: Feed) -> Iterator[tuple[Node, Array]]:
        for chunk, run in self._passes:
            yield from zip(chunk, run(feed).values())
