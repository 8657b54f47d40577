"""An index out of range is an error. OpenVINO's Gather gives zeros for row 5 of 3."""

import numpy as np

from nnservice.engines.openvino import graph
from nnservice.engines.openvino.graph import Node, Port
from nnservice.engines.openvino.library import ops
from nnservice.engines.openvino.workarounds.guards import Guards, Refusal


def guard(nodes: list[Node], guards: Guards, own_format: bool) -> None:
    """In its `own_format`, OpenVINO's zeros are what Gather means."""
    gathers = ("GatherElements", "GatherND") if own_format else ("Gather", "GatherElements", "GatherND")
    for node in nodes:
        if node.get_type_name() in gathers and graph.depends_on_values(node.input_value(1)):
            indices, extents = (ops.convert(port, np.int32) for port in (node.input_value(1), _extents(node)))
            # In int32, since float32 cannot tell the last of many rows from the one after it.
            beyond = ops.logical_or(ops.greater_equal(indices, extents), ops.less(indices, ops.negative(extents)))
            refusal = Refusal(f"an index of {graph.label(node)} is out of range", invalid=True)
            guards.require(beyond.output(0), -0.5, 0.5, refusal)


def _extents(node: Node) -> Port:
    """Those of the axes that the indices choose along."""
    shape, given = ops.shape_of(node.input_value(0)), node.get_attributes()
    if node.get_type_name() == "GatherND":
        count = ops.gather(ops.shape_of(node.input_value(1)), graph.integers(-1), 0)
        start = graph.integers(given["batch_dims"])
        return ops.slice(shape, start, ops.add(start, count), graph.integers(1)).output(0)
    axis = node.input_value(2) if node.get_type_name() == "Gather" else graph.integers(given["axis"])
    return ops.gather(shape, axis, 0).output(0)
