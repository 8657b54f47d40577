"""One driver's calls, by socket and by TCP."""

import os
import random

import ml_dtypes
import numpy as np
import pytest

from nnservice.edges.nnhal.tensors import parse_request
from tests.graphs import f32
from tests.nnhal import models
from tests.nnhal.driver import CHUNK, DATA_TYPES, Driver, chunks, pb, tensor, token
from tests.nnhal.models import op
from tests.nnhal.support import Code, refused


def request(*tensors, number=0):
    return pb.RequestDataTensors(token={"data": number}, data_tensors=tensors)


def test_a_model_is_loaded_run_and_released(driver):
    model = driver.load(*models.add(1))

    assert model.run(f32(1, 2))[0].tolist() == [2, 3]
    assert model.run(f32(5, -7))[0].tolist() == [6, -6]
    model.release()
    with refused(Code.NOT_FOUND, "no model is loaded for token 0"):
        model.run(f32(1, 2))


def test_each_token_has_its_own_model_and_equal_models_are_released_apart(driver):
    first, second, twin = (driver.load(*models.add(k)) for k in (1, 2, 1))
    first.release()

    assert [model.run(f32(0, 0))[0].tolist() for model in (second, twin)] == [[2, 2], [1, 1]]


def test_the_messages_have_the_drivers_field_numbers():
    one = pb.DataTensor(data=b"d", node_name="0", tensor_shape=[2], data_type=3)
    packed = b"\x0a\x01d\x12\x010\x1a\x01\x02\x20\x03"

    assert request(one, number=7).SerializeToString() == b"\x0a\x0b" + packed + b"\x12\x02\x08\x07"
    assert pb.ReplyDataTensors(data_tensors=[one]).SerializeToString() == b"\x0a\x0b" + packed
    assert token(7, quant_type=True).SerializeToString() == b"\x0a\x02\x08\x07\x10\x01"
    assert next(chunks(7, b"d")).SerializeToString() == b"\x0a\x01d\x12\x02\x08\x07"
    assert pb.ReplyStatus(status=True).SerializeToString() == b"\x08\x01"


def test_calls_with_inputs_still_missing_are_answered_without_running(daemon, driver):
    model = driver.load(*models.three_inputs())
    known = {row.id: row.executions for row in daemon.status().models}

    quotient, product = model.run(f32(10, 20)[None], f32(4, 8)[None], f32(2, 3)[None])

    assert (quotient.tolist(), product.tolist()) == ([3, 4], [20, 60])
    assert [[each.node_name for each in reply.data_tensors] for reply in model.replies] == [
        ["pending"],
        ["pending"],
        ["0", "1"],
    ]
    assert sum(row.executions - known[row.id] for row in daemon.status().models) == 1


def test_inputs_that_the_driver_failed_to_clear_are_not_used_again(driver):
    model = driver.load(*models.three_inputs())
    model.execute(*[f32(1, 1)[None]] * 3, clear=False)

    quotient, _ = model.run(f32(10, 20)[None], f32(4, 8)[None], f32(2, 3)[None])

    assert quotient.tolist() == [3, 4]
    assert [reply.data_tensors[0].node_name for reply in model.replies] == ["pending", "pending", "0"]


def test_every_type_keeps_its_bytes_and_more_than_ten_tensors_their_order(driver):
    arrays = {
        "boolean": np.array([True, False, False]),
        "bf16": np.array([1.5, -(2.0**100), 3], ml_dtypes.bfloat16),
        "f16": np.float16([0.1, 65504, -3]),
        "f32": f32(0.1, 1e30, -3),
        "i8": np.int8([-128, 0, 127]),
        "i16": np.int16([-32768, 1, 32767]),
        "i32": np.int32([-(2**31), 1, 2**31 - 1]),
        "i64": np.int64([-5, 1, 2**31 - 1024]),
        "u8": np.uint8([0, 128, 255]),
        "u16": np.uint16([0, 40000, 65535]),
        "u32": np.uint32([0, 7, 2**31 - 1024]),
        "u64": np.uint64([0, 9, 2**31 - 1024]),
    }
    outputs = driver.load(*models.reverse(*arrays), quantized=True).execute(*arrays.values())

    assert [(name, each.data, each.data_type, each.tensor_shape) for name, each in outputs.items()] == [
        (str(index), array[::-1].tobytes(), DATA_TYPES[array.dtype.name], [3])
        for index, array in enumerate(arrays.values())
    ]


def test_a_quantised_model_takes_and_gives_bytes(driver):
    x = op.parameter([4], np.uint8)
    real = op.multiply(op.subtract(op.convert(x, np.float32), f32(128)), f32(0.5))
    y = op.convert(op.clamp(op.add(op.divide(op.relu(real), f32(0.25)), f32(10)), 0, 255), np.uint8)
    model = driver.load(*models.saved([y], [x]), quantized=True)

    assert model.run(np.uint8([0, 128, 130, 255]), dtype=np.uint8)[0].tolist() == [10, 10, 14, 255]


def test_float32_is_not_computed_in_bfloat16(driver):
    rng = np.random.default_rng(0)
    image, kernel = rng.normal(size=(1, 8, 6, 6)).astype(np.float32), rng.normal(size=(4, 8, 3, 3)).astype(np.float32)
    x = op.parameter(image.shape, np.float32)
    model = driver.load(*models.saved([op.convolution(x, kernel, [1, 1], [0, 0], [0, 0], [1, 1])], [x]))
    windows = np.lib.stride_tricks.sliding_window_view(image.astype(np.float64), (3, 3), (2, 3))

    np.testing.assert_allclose(model.run(image)[0], np.einsum("nchwij,ocij->nohw", windows, kernel).ravel(), atol=1e-4)


def test_an_output_may_be_an_input_repeat_another_or_have_a_size_that_the_data_decides(driver):
    x, unused = op.parameter([30_000], np.int32), op.parameter([1], np.int32)
    negated = op.negative(x)
    model = driver.load(*models.saved([x, negated, negated, op.non_zero(x, "i32")], [unused, x]))
    values = np.arange(30_000, dtype=np.int32)

    outputs = model.run(np.int32([0]), values, dtype=np.int32)

    for output, expected in zip(outputs, [values, -values, -values, values[1:]], strict=True):
        np.testing.assert_array_equal(output, expected)


def test_a_model_without_weights_loads(driver):
    x = op.parameter([2], np.float32)
    xml, weights = models.saved([op.relu(x)], [x])

    assert weights == b""
    assert driver.load(xml, weights).run(f32(-1, 2))[0].tolist() == [0, 2]


def test_chunks_and_tensors_may_pass_grpcs_default_limit_and_the_last_chunk_be_empty(driver):
    weights = np.arange(2 * CHUNK // 4, dtype=np.float32)
    x = op.parameter(weights.shape, np.float32)
    files = models.saved([op.add(x, weights)], [x])
    model = driver.load(*files)

    assert [len(chunk.data) for chunk in chunks(0, files[1])] == [CHUNK, CHUNK, 0]
    np.testing.assert_array_equal(model.run(np.ones_like(weights))[0], weights + 1)
    model.release()


def test_chunks_work_on_the_unix_socket_too(daemon):
    with Driver(daemon.target, shared_folder=False) as driver:
        assert driver.load(*models.add(3)).run(f32(1, 2))[0].tolist() == [4, 5]


def test_a_wrong_request_is_refused_with_its_cause_and_the_model_serves_on(driver):
    model = driver.load(*models.add(1))
    good = tensor(0, f32(1, 2))

    def changed(**fields):
        return pb.DataTensor(**{field.name: value for field, value in good.ListFields()} | fields)

    for wrong, cause in [
        (changed(node_name="x"), "there is no input 'x'"),
        (changed(node_name="1"), "there is no input '1'"),
        (changed(data=b"123"), "has 3 bytes"),
        (changed(tensor_shape=[1, 2]), "has shape [1, 2]"),
        (changed(tensor_shape=[-2]), "negative extent"),
        (changed(data_type=8), "is int32"),
        (changed(data_type=11), "data type u4"),
        (changed(data_type=99), "data type 99"),
    ]:
        with refused(Code.INVALID_ARGUMENT, cause):
            driver.getInferResult(request(wrong))
    assert model.run(f32(1, 2))[0].tolist() == [2, 3]


def test_a_damaged_model_is_refused_and_logged(daemon, driver):
    xml, weights = models.add(1)
    for files in (xml[:200], weights), (xml, weights[:3]), (b"", b""):
        with refused(Code.INVALID_ARGUMENT, "model"):
            driver.load(*files)

    assert "nn-hal driver" in daemon.log
    assert driver.load(xml, weights).run(f32(1, 2))[0].tolist() == [2, 3]


def test_a_type_that_the_protocol_lacks_is_refused_at_the_load(driver):
    x = op.parameter([2], np.float32)
    with refused(Code.UNIMPLEMENTED, "cannot carry"):
        driver.load(*models.saved([op.convert(x, models.ov.Type.f8e4m3)], [x]))


def test_calls_out_of_order_are_refused_and_release_always_succeeds(daemon):
    xml, weights = models.add(1)
    with Driver(daemon.tcp_target) as driver:
        assert driver.release(token(5)).status
        with refused(Code.INVALID_ARGUMENT, "must follow the whole .xml of token 0"):
            driver.sendBin(chunks(0, weights))
        driver.sendXml(chunks(0, xml))
        with refused(Code.INVALID_ARGUMENT, "must follow the whole .xml and .bin of token 0"):
            driver.loadModel(token(0))
        with refused(Code.INVALID_ARGUMENT, "no chunk"):
            driver.sendXml(iter(()))
        with refused(Code.INVALID_ARGUMENT, "token 1 came among those of token 0"):
            driver.sendXml(iter([*chunks(0, xml), *chunks(1, xml)]))


def test_loading_twice_changes_nothing(driver):
    model = driver.load(*models.add(1))

    assert driver.loadModel(token(0)).status
    assert model.run(f32(1, 2))[0].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("make", "code", "cause"),
    [
        (lambda path, real: None, Code.NOT_FOUND, "remote_model_0.bin"),
        (lambda path, real: path.symlink_to(real), Code.PERMISSION_DENIED, "symbolic link"),
        (lambda path, real: os.mkfifo(path), Code.INVALID_ARGUMENT, "not a regular file"),
    ],
    ids=["missing", "symlink", "fifo"],
)
@pytest.mark.parametrize("way", ["target"])
def test_only_regular_files_beside_the_socket_are_read(daemon, driver, tmp_path, make, code, cause):
    xml, weights = models.add(1)
    (tmp_path / "real.bin").write_bytes(weights)
    driver.prepare(token(0))
    (daemon.folder / "remote_model_0.xml").write_bytes(xml)
    make(daemon.folder / "remote_model_0.bin", tmp_path / "real.bin")

    with refused(code, cause):
        driver.loadModel(token(0))


def test_a_request_is_taken_apart_as_protobuf_would():
    rng = random.Random(0)
    for _ in range(200):
        sizes = rng.choices([0, 5, 200, 40_000], k=rng.randrange(4))
        sent = [pb.DataTensor(data=rng.randbytes(size), node_name=str(size), tensor_shape=[size]) for size in sizes]
        fields = [pb.RequestDataTensors(data_tensors=[each]).SerializeToString() for each in sent]
        for other in pb.RequestDataTensors(token={"data": 7}).SerializeToString(), rng.choice([b"", b"\x78\x01"]):
            fields.insert(rng.randrange(len(fields) + 1), other)  # the second is a field that we do not know

        number, tensors = parse_request(b"".join(fields))

        assert number == 7
        assert [(header.node_name, bytes(data)) for header, data in tensors] == [(t.node_name, t.data) for t in sent]
