"""An index out of range is an error. OpenVINO's Gather gives zeros for row 5 of 3."""

import numpy as np

from nnservice.engines.openvino import graph
from nnservice.engines.openvino.graph import Node
from nnservice.engines.openvino.library import ops
from nnservice.engines.openvino.workarounds.guards import Guards, Refusal


def guard(nodes: list[Node], guards: Guards) -> None:
    """Not for OpenVINO's own format, in which those zeros are what Gather means."""
    for node in nodes:
        if node.get_type_name() == "Gather" and graph.depends_on_values(node.input_value(1)):
            table, given, axis = node.input_values()
            indices, extent = (
                ops.convert(port, np.int32) for port in (given, ops.gather(ops.shape_of(table), axis, 0))
            )
            beyond = ops.logical_or(ops.greater_equal(indices, extent), ops.less(indices, ops.negative(extent)))
            refusal = Refusal(f"an index of {graph.label(node)} is out of range", invalid=True)
            guards.require(beyond.output(0), -0.5, 0.5, refusal)
