"""Checks inside a graph. One more output of the model tells which of them an execution broke."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nnservice.engines.openvino import graph
from nnservice.engines.openvino.graph import Model, Node, Port
from nnservice.engines.openvino.library import ops


class Refusal(NamedTuple):
    text: str
    invalid: bool = False  # the inputs are wrong, and not merely beyond OpenVINO


class Guards:
    """Those of one graph: the model's, or a body of If or Loop. All of a model's share its list of refusals."""

    def __init__(self, refusals: list[Refusal]) -> None:
        self._refusals = refusals
        self._checks: list[tuple[Port, float, int]] = []  # a largest value, its limit, and the refusal's number
        self._inner: list[Port] = []  # the verdicts of bodies

    def require(self, port: Port, low: float, high: float, refusal: Refusal) -> None:
        """Refuse executions in which the tensor has a value outside these bounds."""
        self._refusals.append(refusal)
        values = graph.to_float(port)
        sides = [(ops.abs(values), high)] if low == -high else [(values, high), (ops.negative(values), -low)]
        self._checks += [(_largest(side), limit, len(self._refusals)) for side, limit in sides]

    def add(self, model: Model, fill: Callable[[list[Node], "Guards"], None]) -> Port | None:
        """Have `fill` add guards to the graph and to each of its bodies. The result is None if it adds none.

        Otherwise it is a float32[1] that is 0 if all held, or else the number, from 1, of the refusal to give.
        """
        nodes = model.get_ordered_ops()
        fill(nodes, self)
        for node in nodes:
            self._add_to_bodies(node, fill)
        parts = list(self._inner)
        if self._checks:
            largest, limits, numbers = zip(*self._checks, strict=True)
            broken = ops.greater(ops.concat(list(largest), 0), np.array(limits, np.float32))
            parts.append(ops.select(broken, np.array(numbers, np.float32), np.float32(0)).output(0))
        return _largest(ops.concat([ops.constant(np.array([0], np.float32)).output(0), *parts], 0)) if parts else None

    def _add_to_bodies(self, node: Node, fill: Callable[[list[Node], "Guards"], None]) -> None:
        bodies = graph.bodies(node)
        verdicts = [Guards(self._refusals).add(body, fill) for body in bodies]
        if all(verdict is None for verdict in verdicts):
            return
        results = [
            ops.result(ops.constant(np.array([0], np.float32)) if found is None else found) for found in verdicts
        ]
        for body, result in zip(bodies, results, strict=True):
            body.add_results([result])
        if node.get_type_name() == "If":
            self._inner.append(node.set_output(*results))
        else:
            self._inner.append(node.get_concatenated_slices(results[0].output(0), 0, 1, 1, -1, 0))


def _largest(values: Port) -> Port:
    flat = ops.reshape(values, graph.integers(-1), False)
    return ops.reduce_max(flat, graph.integers(0), True).output(0)
