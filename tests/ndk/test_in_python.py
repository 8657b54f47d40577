"""The C API called through its header from this process: conformance vectors, NULLs and random calls."""

import os
import random
import re

import cffi
import numpy as np
import pytest

from nnservice.model import Lifetime, conformance
from nnservice.model.cases import read_lines
from nnservice.ndk.codes import Result

ffi = cffi.FFI()


class Refused(Exception):
    pass


class Api:
    """Functions by their names without the prefix. They raise unless the result is NO_ERROR."""

    def __init__(self, folder):
        text = (folder / "NeuralNetworks.h").read_text()
        ffi.cdef(re.sub(r'^(#.*|extern "C" \{|\})$', "", text, flags=re.MULTILINE))
        self.library = ffi.dlopen(str(folder / "libneuralnetworks.so"))
        self.names = re.findall(r"^int ANeuralNetworks(\w+)\(", text, re.MULTILINE)

    def raw(self, name):
        return getattr(self.library, f"ANeuralNetworks{name}")

    def __call__(self, name, *arguments):
        if result := self.raw(name)(*arguments):
            raise Refused(Result(result), name)

    def new(self, name, *arguments):
        made = ffi.new(ffi.typeof(self.raw(name)).args[-1])
        self(name, *arguments, made)
        return made[0]


@pytest.fixture(scope="module")
def api(ndk, daemon):
    from nnservice.ndk.devices import client

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NNSERVICE_TARGET", daemon.target)
        with client():
            yield Api(ndk)


def with_type(api, name, *before, operand, dims, after=()):
    extents = ffi.new("uint32_t[]", dims) if dims else ffi.NULL
    kind = ffi.new("ANeuralNetworksOperandType*", [operand.type, len(dims), extents, operand.scale, operand.zero_point])
    api(name, *before, kind, *after)


def build(api, model, number, shuffler):
    """Its operations are added in a random order, and either before or after the operands' values."""
    graph, made = model.subgraphs[number], api.new("Model_create")
    for operand in graph.operands:
        with_type(api, "Model_addOperand", made, operand=operand, dims=operand.dims)
    calls = [
        ("addOperation", op.type, len(op.inputs), op.inputs, len(op.outputs), op.outputs) for op in graph.operations
    ]
    calls.append(("identifyInputsAndOutputs", len(graph.inputs), graph.inputs, len(graph.outputs), graph.outputs))
    kept = []
    for index, operand in enumerate(graph.operands):
        if operand.channel_scales:
            kept.append(scales := ffi.new("float[]", operand.channel_scales))
            given = ffi.new("ANeuralNetworksSymmPerChannelQuantParams*", [operand.channel_dim, len(scales), scales])
            calls.append(("setOperandSymmPerChannelQuantParams", index, given))
        if operand.subgraph:
            calls.append(("setOperandValueFromModel", index, build(api, model, operand.subgraph, shuffler)))
        elif operand.data is not None:
            calls.append(("setOperandValue", index, ffi.from_buffer(operand.data), len(operand.data)))
        elif operand.lifetime is Lifetime.NO_VALUE:
            calls.append(("setOperandValue", index, ffi.NULL, 0))
    shuffler.shuffle(calls)
    for name, *arguments in calls:
        api(f"Model_{name}", made, *arguments)
    api("Model_relaxComputationFloat32toFloat16", made, model.relaxed)
    api("Model_finish", made)
    return made


def outputs_of(api, case):
    shuffler, main = random.Random(case.name), case.model.main
    model = build(api, case.model, 0, shuffler)
    compilation = api.new("Compilation_create", model)
    api("Model_free", model)
    execution = ffi.NULL
    try:
        api("Compilation_finish", compilation)
        execution = api.new("Execution_create", compilation)
        api("Execution_setReusable", execution, shuffler.random() < 0.5)
        if conformance.never_ends(case):
            api("Execution_setLoopTimeout", execution, 1_000_000)
        for position, (index, array) in enumerate(zip(main.inputs, case.inputs, strict=True)):
            if array is None:
                api("Execution_setInput", execution, position, ffi.NULL, ffi.NULL, 0)
            else:
                operand, data = main.operands[index], (ffi.from_buffer(array), array.nbytes)
                with_type(api, "Execution_setInput", execution, position, operand=operand, dims=array.shape, after=data)
        buffers = [bytearray(expected.nbytes or 1) for expected in case.expected]
        for position, buffer in enumerate(buffers):
            api("Execution_setOutput", execution, position, ffi.NULL, ffi.from_buffer(buffer), len(buffer))
        api("Execution_compute", execution)
        return [
            np.ndarray(shape_of(api, execution, position), expected.dtype, buffer)
            for position, (expected, buffer) in enumerate(zip(case.expected, buffers, strict=True))
        ]
    finally:
        api("Execution_free", execution)
        api("Compilation_free", compilation)


def shape_of(api, execution, position):
    dims = ffi.new("uint32_t[]", api.new("Execution_getOutputOperandRank", execution, position))
    if len(dims):
        api("Execution_getOutputOperandDimensions", execution, position, dims)
    return tuple(dims)


def fault_in(api, case):
    try:
        outputs = outputs_of(api, case)
    except Refused as refusal:
        timed_out = refusal.args[0] is Result.MISSED_DEADLINE_TRANSIENT
        return "" if case.expect_failure and timed_out == conformance.never_ends(case) else repr(refusal)
    return "it was not refused" if case.expect_failure else conformance.fault(case, outputs)


def test_a_sample_of_the_conformance_vectors_passes(api, shared):
    """One case from each of NDK_VECTOR_FILES files; there are about 500."""
    chooser, files = random.Random(0), sorted(shared.glob("cts/*/*.jsonl.xz"))
    files = chooser.sample(files, min(len(files), int(os.environ.get("NDK_VECTOR_FILES", 80))))
    cases = [chooser.choice(lines).parse() for path in files if (lines := list(read_lines(path)))]

    assert cases
    assert {case.name: fault for case in cases if (fault := fault_in(api, case))} == {}


def test_it_has_as_many_functions_as_androids_library(api):
    assert sum(callable(getattr(api.library, name)) for name in dir(api.library)) == 75


def test_every_function_refuses_null_objects_and_results(api):
    for name in api.names:
        arguments = [ffi.NULL if kind.kind == "pointer" else 1 for kind in ffi.typeof(api.raw(name)).args]
        assert api.raw(name)(*arguments) == Result.UNEXPECTED_NULL, name
    for kind in ("Model", "Compilation", "Execution", "Burst", "Event", "Memory", "MemoryDesc"):
        api(f"{kind}_free", ffi.NULL)


def test_random_calls_give_result_codes_and_no_unexpected_exception(api, caplog):
    """Arguments are small numbers, NULL, arrays of small numbers, and objects in whatever state they have reached."""
    from nnservice.model import Builder, Op

    chooser, builder = random.Random(0), Builder()
    graph = builder.build(y=builder.op(Op.ABS, builder.input("x", (None,))))
    model = build(api, graph, 0, chooser)
    compilation = api.new("Compilation_create", model)
    api("Compilation_finish", compilation)
    objects = {ffi.typeof(each): [each] for each in (model, compilation, api.new("_getDevice", 0))}
    with open(os.memfd_create("test"), "r+b") as file:
        file.truncate(16)
        memory = api.new("Memory_createFromFd", 16, 3, file.fileno(), 0)
    objects[ffi.typeof(memory)] = [memory]
    # Each array has room for the largest count below, and lasts as long as the objects that may point to it.
    arrays = []

    def array(kind, values):
        arrays.append(ffi.new(ffi.getctype(kind, "[64]"), values))
        return arrays[-1]

    def argument(kind):
        small = [chooser.randrange(3) for _ in range(8)]
        if kind.kind != "pointer":
            return chooser.random() < 0.5 if kind.cname == "_Bool" else chooser.choice([0, 0, 0, 1, 1, 2, 3, 4, 8])
        if chooser.random() < 0.1:
            return ffi.NULL
        if kind.item.cname == "ANeuralNetworksOperandType":
            rank = chooser.randrange(2)
            return array(
                kind.item, [[chooser.choice([1, 3, 3, 11, 15]), rank, array("uint32_t", small) if rank else ffi.NULL]]
            )
        if kind.item.kind == "struct":
            return chooser.choice(objects.get(kind, [ffi.NULL])[-4:] + objects.get(kind, [])[:1])
        if kind.item.kind == "pointer":
            return array(kind.item, objects.get(kind.item, [])[:8])
        return ffi.cast(kind, array("uint32_t", small))

    # Descriptors that are not ours are left alone, and nothing runs in the background on arrays that may be gone.
    names = [name for name in api.names if not re.search("FromFd|FromSyncFenceFd|startCompute", name)]
    results = set()
    for name in chooser.choices(names, k=6000):
        kinds = ffi.typeof(api.raw(name)).args
        arguments = [argument(kind) for kind in kinds]
        results.add(result := api.raw(name)(*arguments))
        if "_create" in name and not result:
            objects.setdefault(kinds[-1].item, []).append(arguments[-1][0])

    assert [record.getMessage() for record in caplog.records if record.exc_info] == []
    assert {Result.NO_ERROR, Result.BAD_DATA, Result.BAD_STATE, Result.UNEXPECTED_NULL} <= results <= set(Result)
