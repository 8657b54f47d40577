"""Write ONNX's own operator tests as folders that `nnservice verify` reads."""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase


def tensor_cases() -> Iterator[TestCase]:
    """The tests whose inputs and outputs are all tensors."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the expected values overflow and divide by zero on purpose
        cases = collect_testcases()
    for case in cases:
        if all(value.type.HasField("tensor_type") for value in (*case.model.graph.input, *case.model.graph.output)):
            yield case


def write(case: TestCase, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(case.model, folder / "model.onnx")
    graph = case.model.graph
    for number, (inputs, outputs) in enumerate(case.data_sets):
        data = folder / f"test_data_set_{number}"
        data.mkdir(exist_ok=True)
        for role, values, tensors in (("input", graph.input, inputs), ("output", graph.output, outputs)):
            for index, (value, tensor) in enumerate(zip(values, tensors, strict=False)):
                if not isinstance(tensor, onnx.TensorProto):
                    tensor = onnx.numpy_helper.from_array(np.asarray(tensor), value.name)
                onnx.save_tensor(tensor, data / f"{role}_{index}.pb")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    root = parser.parse_args().folder
    cases = list(tensor_cases())
    for case in cases:
        write(case, root / case.name)
    print(f"wrote {len(cases)} tests to {root}")


if __name__ == "__main__":
    main()
