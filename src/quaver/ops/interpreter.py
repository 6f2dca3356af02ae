"""The NumPy reference: evaluates a graph one node at a time."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from quaver.errors import InputError
from quaver.ir import Array, Arrays, Feed, Graph, Node, Result, feeds
from quaver.ir.graph import in_order
from quaver.ops.control import ControlFlow, Run


def interpret(graph: Graph, feed: Feed) -> dict[str, Array]:
    """Runs the graph slowly and plainly. Returns the outputs by name, in the model's order."""
    types = {name: node.type for name, node in graph.inputs.items()}
    arrays = feeds.gather_inputs(types, feed)
    given = dict(zip(graph.inputs.values(), arrays))
    results = evaluate(list(graph.outputs.values()), given, feeds.bind_sizes(types, arrays))
    return {name: np.array(result, order="C") for name, result in zip(graph.outputs, results)}


def evaluate(
    wanted: Sequence[Node], given: Mapping[Node, Array], sizes: dict[str, int]
) -> list[Array]:
    """The values of `wanted`, starting from those of `given`. `sizes` gains run-time sizes."""
    order = in_order(wanted, known=given)
    values: dict[Node, tuple[Array, ...]] = {node: (array,) for node, array in given.items()}
    readers = Counter([*wanted, *(operand for node in order for operand in node.inputs)])
    for node in order:
        if isinstance(node.op, Result):
            values[node] = (values[node.inputs[0]][node.op.index],)
        else:
            values[node] = evaluate_node(node, [values[x][0] for x in node.inputs], sizes)
        for operand in node.inputs:
            readers[operand] -= 1
            if not readers[operand]:
                del values[operand]
    return [values[node][0] for node in wanted]


def run_subgraph(graph: Graph, arrays: Arrays, sizes: dict[str, int]) -> list[Array]:
    return evaluate(list(graph.outputs.values()), dict(zip(graph.inputs.values(), arrays)), sizes)


def evaluate_node(
    node: Node, inputs: Sequence[Array], sizes: dict[str, int], run: Run = run_subgraph
) -> tuple[Array, ...]:
    """The node's results, which surely have its types. `run` evaluates any subgraphs."""
    feeds.check_conditions(node, sizes)
    try:
        if not node.op.defines_sizes:
            feeds.check_room(node.type, sizes)
        with np.errstate(all="ignore"):
            if isinstance(node.op, ControlFlow):
                result: Array | tuple[Array, ...] = node.op.execute(sizes, inputs, run)
            else:
                result = node.op.evaluate(sizes, inputs)
        results = tuple(map(np.asarray, result if isinstance(result, tuple) else (result,)))
        for declared, array in zip(node.types, results, strict=True):
            assert array.dtype == declared.dtype, f"{node.op.name}: {array.dtype}, not {declared}"
            feeds.bind_result(declared, array, sizes)
    except InputError as error:
        raise InputError(f"{node.label}: {error}") from None
    except MemoryError:
        raise InputError(f"{node.label}: there is not enough memory for {node.type}") from None
    return results
