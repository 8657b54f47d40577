"""The fixtures of tests/conftest.py for the big-endian Python, whose daemon runs outside it on the host."""

import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tests.conftest import any_client, client, shared, tcp_client  # noqa: F401

assert sys.byteorder == "big"


@pytest.fixture(scope="session")
def daemon():
    return SimpleNamespace(target=os.environ["GUEST_TARGET"], tcp_target=os.environ["GUEST_TCP_TARGET"])


@pytest.fixture(scope="session", autouse=True)
def current_onnx():
    """This Python has onnx 1.17's evaluator over 1.12's schemas. Add what ours relies on; none of it touches bytes."""
    from onnx import defs, helper
    from onnx.reference.op_run import _schemas
    from onnx.reference.ops.op_scan import Scan

    defs.OpSchema.FormalParameter.type_str = defs.OpSchema.FormalParameter.typeStr
    for name in [name for name in _schemas if name.startswith("Reduce") and "_" not in name]:  # `axes` is an input now
        attributes = {key: value for key, value in _schemas[name].attributes.items() if key != "axes"}
        _schemas[f"{name}_18"] = SimpleNamespace(attributes=attributes)
    policy = helper.make_attribute("keep_aspect_ratio_policy", "stretch")
    added = {policy.name: SimpleNamespace(required=False, default_value=policy)}
    _schemas["Resize"] = SimpleNamespace(attributes=_schemas["Resize"].attributes | added)

    def scan(self, *inputs, context, **attributes):  # 1.17's takes one state, and hides the graph around its body
        *states, sequence = inputs
        every = []
        for item in sequence:
            *states, result = self.body.run(None, context | dict(zip(self.input_names, [*states, item], strict=True)))
            every.append(result)
        return (*states, np.stack(every))

    Scan.need_context, Scan._run = lambda self: True, scan
