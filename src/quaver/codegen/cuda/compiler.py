"""From a graph of native nodes to PTX and a launch plan."""

import functools
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from quaver import ops
from quaver.codegen import llvm, pages
from quaver.codegen.cpu import support
from quaver.codegen.cuda import elementwise, rows, windows
from quaver.codegen.cuda.architecture import Architecture
from quaver.codegen.cuda.attention import attention
from quaver.codegen.cuda.kernel import NAME, Kernel
from quaver.codegen.cuda.matrix import matrix
from quaver.codegen.cuda.plan import ALIGNMENT, FAULT_BYTES, Fault, Launch, Place, Plan
from quaver.codegen.cuda.product import GpuProduct
from quaver.codegen.cuda.tiles import Tile, default_tiles
from quaver.codegen.program import (
    Program,
    StepInfo,
    conditions_of,
    copy_constants,
    lay_out_constants,
    symbols_of,
)
from quaver.ir import Dim, Graph, Node, Op, Result
from quaver.passes.fusion import Step, fuse
from quaver.passes.lowering import lower
from quaver.passes.memory import assign_slots
from quaver.passes.views import Buffer, View

TileChoice = Callable[[GpuProduct, Architecture], Sequence[Tile]]

_GENERATORS: dict[type[Op], Callable[[Kernel], None]] = {
    ops.Attention: attention,
    ops.Conv: windows.depthwise,  # any other is a matrix product
    ops.DimTensor: elementwise.dim_tensor,
    ops.Gather: elementwise.gather,
    ops.Iota: elementwise.iota,
    ops.LayerNorm: rows.layer_norm,
    ops.Pool: windows.pool,
    ops.QuantizeRows: rows.quantize_rows,
    ops.Reduce: rows.reduce,
    ops.Softmax: rows.softmax,
}
_WITHOUT_GENERATOR = ops.MatMul | ops.Pointwise | ops.Rearrangement | ops.Concat | ops.Pad


def is_native(node: Node) -> bool:
    """False for a node that the host evaluates between stages on the GPU."""
    if isinstance(node.op, Result):
        return is_native(node.inputs[0])
    known = type(node.op) in _GENERATORS or isinstance(node.op, _WITHOUT_GENERATOR)
    return known and support.is_native(node)


def _kernels(
    step: Step, views: Mapping[Node, View], architecture: Architecture, tiles: TileChoice
) -> Iterator[Kernel]:
    anchor = step.anchor
    if anchor and isinstance(anchor.op, ops.MatMul | ops.Conv) and not windows.is_depthwise(anchor):
        product = GpuProduct.of(anchor)
        for tile in tiles(product, architecture):
            matrix(k := Kernel(architecture, step, views), product, tile)
            yield k
        return
    k = Kernel(architecture, step, views)
    if anchor is None:
        elementwise.pointwise(k)
    else:
        k.kind = anchor.op.name
        _GENERATORS[type(anchor.op)](k)
    yield k


@functools.cache
def _machine(name: str, features: str) -> Any:
    return llvm.target_machine("nvptx64-nvidia-cuda", name, features)


def _ptx(source: str, name: str, architecture: Architecture) -> str:
    machine = _machine(architecture.name, architecture.features)
    module = llvm.optimised([source.replace(NAME, name)], machine, [name])
    return str(machine.emit_assembly(module))


def compile_program(
    graph: Graph, architecture: Architecture, tiles: TileChoice = default_tiles
) -> Program:
    """The program's `code` is its encoded `Plan`."""
    lowered = lower(graph)
    fused = fuse(lowered)
    kernels: dict[str, str] = {}
    drafts: list[list[tuple[Launch, list[Buffer]]]] = []
    faults: dict[Buffer, Fault] = {}
    for number, step in enumerate(fused.steps):
        drafts.append([])
        for k in _kernels(step, fused.views, architecture, tiles):
            # Named by content, so that layers of the same shape share one kernel.
            source = k.source()
            digest = hashlib.sha256(source.encode()).hexdigest()[:12]
            name = re.sub(r"\W", "_", f"{k.kind.lower()}_{digest}")
            if name not in kernels:
                kernels[name] = _ptx(source, name, architecture)
            launch = Launch(name, k.kind, k.blocks, k.threads, (), tuple(k.sizes))
            drafts[-1].append((launch, list(k.buffers)))
            if k.fault_record:
                faults[k.fault_record[0]] = Fault(number, k.fault_record[1])

    touched = [[b for _, buffers in step for b in buffers if b not in faults] for step in drafts]
    slots = assign_slots(touched)
    offsets, size = lay_out_constants((b for buffers in touched for b in buffers), ALIGNMENT)
    weights = pages.allocate(size)
    copy_constants(list(offsets.items()), weights)
    homes = {buffer: ("weights", offset) for buffer, offset in offsets.items()}
    homes |= {buffer: ("arena", n) for n, tenants in enumerate(slots) for buffer in tenants}
    homes |= {buffer: ("faults", n * FAULT_BYTES) for n, buffer in enumerate(faults)}

    def place(buffer: Buffer) -> Place:
        space, at = homes[buffer] if buffer.slot is None else ("caller", buffer.slot)
        return Place(space, at, buffer.bytes)

    labels: dict[Dim, str] = {node.type.size: node.label for node in reversed(lowered.nodes)}
    plan = Plan(
        kernels,
        tuple(
            tuple(launch._replace(tensors=tuple(map(place, buffers))) for launch, buffers in step)
            for step in drafts
        ),
        tuple(tuple(dict.fromkeys(buffer.bytes for buffer in tenants)) for tenants in slots),
        tuple(faults.values()),
        tuple((label, size) for size, label in labels.items()),
    )
    conditions = tuple((label, c) for c, label in conditions_of(graph, lowered).items())
    steps = tuple(StepInfo.of(step, draft[0][0].kind) for step, draft in zip(fused.steps, drafts))
    return Program(plan.encode(), weights, tuple(symbols_of(graph)), conditions, steps)
