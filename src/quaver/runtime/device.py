"""What the engine needs from a device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from quaver.codegen.tuned import Tuned
from quaver.ir import Array, Graph, Node, Sizes


@dataclass(frozen=True)
class KernelTime:
    label: str
    kind: str
    sources: tuple[str, ...]
    seconds: float
    multiply_adds: int
    native: bool = True


class Executable(Protocol):
    def run(
        self,
        inputs: Sequence[Array],
        sizes: Sizes,
        outputs: Sequence[Array | None],
        profile: list[KernelTime] | None,
    ) -> list[Array]:
        """Runs on checked, contiguous inputs, allocating each output that is not given."""


class Device(Protocol):
    name: str
    threads: int
    use_cache: bool
    tuned: Tuned  # the schedules that `load` applies

    @property
    def processor(self) -> str:
        """The make and model of the chip."""

    def is_native(self, node: Node) -> bool: ...

    def load(self, graph: Graph) -> Executable:
        """Compiles a graph whose nodes are all native."""
