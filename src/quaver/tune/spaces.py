"""What each kind of device offers a tuner: its steps, and the schedules of its products."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from quaver.codegen.cpu import dispatch, schedules
from quaver.codegen.cpu.arithmetic import choose_arithmetic
from quaver.codegen.cuda import tiles
from quaver.codegen.cuda.product import GpuProduct
from quaver.codegen.product import Product
from quaver.codegen.tuned import Settings, settings_of, task_key
from quaver.ir import Graph, Node
from quaver.passes.fusion import Step, fuse
from quaver.passes.lowering import lower
from quaver.passes.partition import partition
from quaver.runtime.cpu import Cpu
from quaver.runtime.device import Device
from quaver.runtime.stages import runs_whole


class Space(NamedTuple):
    key: str
    default: Settings
    candidates: Iterable[Settings]  # lazy, as only a task's first use needs them


def steps_of(graph: Graph, device: Device) -> list[Step]:
    """One for each native entry of the engine's profile, in its order."""
    stages = partition(graph, device.is_native)
    parts = [graph] if runs_whole(graph, stages) else [x.as_graph() for x in stages if x.native]
    skip_padding = isinstance(device, Cpu)
    return [step for part in parts for step in fuse(lower(part), skip_padding).steps]


def space_of(node: Node, device: Any) -> Space | None:
    """None for a kernel that is generated in only one way."""
    if not dispatch.has_schedules(node):
        return None
    if isinstance(device, Cpu):
        product = Product.of(node)
        problem = (product, choose_arithmetic(product, device.target).dot, device.target)
        default = settings_of(schedules.default_schedule(*problem))
        candidates = map(settings_of, schedules.candidates(*problem))
        return Space(dispatch.product_key(*problem), default, candidates)
    on_gpu = (GpuProduct.of(node), device.architecture)
    default = settings_of(tiles.default_tiles(*on_gpu)[0])
    return Space(task_key(on_gpu[0]), default, map(settings_of, tiles.candidates(*on_gpu)))
