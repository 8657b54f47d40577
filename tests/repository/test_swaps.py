import contextlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as triton

from nnservice import Client, errors
from nnservice.v1 import service_pb2 as pb
from tests import graphs
from tests.daemons import eventually
from tests.graphs import f32
from tests.open_inference.scenarios import raw_request
from tests.open_inference.support import Segment, refused, shared_input, stub, tensors
from tests.repository.support import external
from tests.wire import Grpc


def every_path(daemon, stack):
    """Calls that each return what the model `add` adds."""
    enter, x = stack.enter_context, f32(0, 0)
    local, remote = (enter(Client(target)).model("add") for target in (daemon.target, daemon.tcp_target))
    bound, bound_remotely = enter(local.bind([x])), enter(remote.bind([x]))
    stock, service, native = (
        enter(triton.InferenceServerClient(daemon.tcp_target)),
        enter(stub(daemon.target)),
        enter(Grpc(daemon.target)),
    )
    region = enter(Segment(0, 0)).register(stock)
    by_name = pb.ExecuteRequest(model="add", inputs=[{"data": x.tobytes(), "shape": [2]}])

    def streamed():
        (answer,) = service.ModelStreamInfer(iter([raw_request()]))
        assert not answer.error_message
        return triton.InferResult(answer.infer_response).as_numpy("y")

    def streamed_natively():
        (reply,) = native.ExecuteStream(iter([pb.StreamRequest(execute=by_name)]))
        assert not reply.result.HasField("error"), reply
        return np.frombuffer(reply.result.outputs[0].data, "<f4")

    return {
        "run": lambda: local.run([x])["y"],
        "run by TCP": lambda: remote.run([x])["y"],
        "bind": lambda: (bound.run(), bound.outputs["y"])[1],
        "bind by TCP": lambda: (bound_remotely.run(), bound_remotely.outputs["y"])[1],
        "Execute by name": lambda: np.frombuffer(native.Execute(by_name).outputs[0].data, "<f4"),
        "ExecuteStream by name": streamed_natively,
        "infer": lambda: stock.infer("add", tensors(x=x)).as_numpy("y"),
        "infer by shared memory": lambda: stock.infer("add", [shared_input("x", [2], region, 8)]).as_numpy("y"),
        "stream": streamed,
    }


@contextlib.contextmanager
def under_load(daemon):
    """Gives a function that waits until every path answers k. A failed request, or an older answer, fails it."""
    stop, seen = threading.Event(), {}

    def repeat(name, call):
        while not stop.is_set():
            k = call()[0]
            assert k >= seen.get(name, 0), name
            seen[name] = k

    def reach(k):
        def reached():
            for job in jobs:
                assert not job.done(), job.result()
            return list(seen.values()) == [k] * len(jobs)

        eventually(reached, 60)

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(16) as threads:
        jobs = [threads.submit(repeat, *path) for path in every_path(daemon, stack).items()]
        try:
            yield reach
        finally:
            stop.set()
        for job in jobs:
            job.result()


def project(folder, k):
    """What the kubelet does to update a ConfigMap's volume."""
    model, data = external(k)
    folder.write(f"..{k}/add.onnx", model)
    folder.write(f"..{k}/k.data", data)
    (folder.path / "..data_tmp").symlink_to(f"..{k}")
    (folder.path / "..data_tmp").replace(folder.path / "..data")
    for name in "add.onnx", "k.data":
        if not (folder.path / name).is_symlink():
            (folder.path / name).symlink_to(f"..data/{name}")
    shutil.rmtree(folder.path / f"..{k - 1}", ignore_errors=True)


UPDATES = {
    "new version": lambda folder, k: folder.write(f"add/{k}/model.onnx", k),
    "overwritten": lambda folder, k: folder.write("add.onnx", k),
    "kubernetes": project,
}


@pytest.mark.parametrize("how", UPDATES)
def test_no_request_fails_on_any_path_while_versions_change(folder, how):
    UPDATES[how](folder, 1)
    daemon = folder.serve("--pool-root", "/dev/shm")
    with under_load(daemon) as reach:
        reach(1)
        for k in range(2, 7):
            UPDATES[how](folder, k)
            reach(k)
    eventually(lambda: (len((status := daemon.status()).models), status.workers) == (1, 1))
    assert daemon.metric("nnservice_worker_exits_total") == daemon.metric("nnservice_worker_exits_total", cause="stop")


def test_a_broken_or_half_copied_version_leaves_the_old_one_serving(folder):
    folder.write("add/1/model.onnx", 0)
    folder.write("add/2/model.onnx", 2)
    daemon = folder.serve("--pool-root", "/dev/shm")
    model, data = external(3)
    with under_load(daemon) as reach:
        for name, content in [
            ("add/2/model.onnx", "overwritten with rubbish"),
            ("add/3/model.onnx", ""),
            ("add/3/model.onnx", model[: len(model) // 2]),
            ("add/3/model.onnx", model),
            ("add/3/k.data", data[:2]),
        ]:
            before = folder.fault("add")
            folder.write(name, content)
            eventually(lambda: folder.fault("add") not in ("", before))  # noqa: B023
            reach(2)
            assert folder.ready
            assert folder.index()[-1] == ("add", "2", "READY", "")
        folder.write("add/3/k.data", data)
        reach(3)
    assert folder.index() == [("add", "3", "READY", "")]


def test_no_prefix_of_a_file_is_ever_served(folder):
    whole = graphs.add(2).SerializeToString()
    folder.write("add.onnx", 1)
    folder.serve(poll=0)
    with folder.stock() as client:
        for length in [*range(0, len(whole), 7), *range(len(whole) - 7, len(whole))]:
            folder.write("add.onnx", whole[:length])
            with refused("INVALID_ARGUMENT", "did not load"):
                client.load_model("add")
    assert folder.k("add") == 1


def test_an_execution_in_progress_finishes_on_the_old_version(folder):
    folder.write("count.onnx", graphs.count(1).SerializeToString())
    daemon = folder.serve(poll=0)
    with Client(daemon.target) as client, folder.stock() as stock:
        model = client.model("count")
        slow = model.submit([np.array(500_000), f32(0)])
        eventually(lambda: daemon.metric("nnservice_executions_running") or slow.done())
        folder.write("count.onnx", graphs.count(2).SerializeToString())
        stock.load_model("count")
        assert stock.infer("count", tensors(n=np.array(1), x=f32(0))).as_numpy("y") == 2
        assert slow.result()["y"] == 500_000


def test_models_come_and_go_and_versions_roll_back(folder):
    daemon = folder.serve()
    assert folder.ready
    folder.write("add/1/model.onnx", 1)
    folder.write("add/2/model.onnx", 2)
    folder.write("late.onnx", "rubbish")
    eventually(lambda: folder.k("add") == 2 and folder.fault("late"))
    assert folder.ready

    shutil.rmtree(folder.path / "add/2")
    eventually(lambda: folder.k("add") == 1)

    away = folder.path.rename(folder.path.with_name("away"))
    eventually(lambda: "its models stay as they are" in daemon.log)
    assert folder.k("add") == 1
    shutil.rmtree(away / "add")
    away.rename(folder.path)
    eventually(lambda: folder.k("add") is None and not daemon.status().workers)
    assert daemon.log.count("its models stay") == 1
    assert daemon.log.count("'late' version 1 did not load") == 1


def test_at_start_a_broken_version_gives_way_to_the_next(folder):
    folder.write("add/1/model.onnx", 1)
    folder.write("add/2/model.onnx", "rubbish")
    folder.serve()
    assert (folder.k("add"), folder.ready) == (1, True)
    assert [row[:3] for row in folder.index()] == [("add", "2", "UNAVAILABLE"), ("add", "1", "READY")]


def test_a_model_that_found_no_room_is_tried_again(folder):
    daemon = folder.serve("--max-models", 1)
    with Client(daemon.target) as client, client.prepare(graphs.add(5)):
        folder.write("add.onnx", 1)
        eventually(lambda: "--max-models" in folder.fault("add"))
    eventually(lambda: folder.k("add") == 1)


def test_an_unloaded_model_stays_so_until_it_is_loaded(folder):
    folder.write("add.onnx", 1)
    folder.serve()
    with folder.stock() as client:
        client.unload_model("add")
        folder.write("add.onnx", 2)
        folder.write("other.onnx", 3)
        eventually(lambda: folder.k("other"))
        assert (folder.k("add"), folder.ready) == (None, True)
        assert [row.name for row in client.get_model_repository_index().models] == ["add", "other"]
        client.load_model("add")
        client.load_model("add")
        assert folder.k("add") == 2
    assert folder.daemon.log.count("serving model 'add' version") == 2


def test_a_version_with_other_inputs(folder):
    folder.write("m.onnx", 1)
    daemon = folder.serve(poll=0)
    with Client(daemon.target) as client, folder.stock() as stock:
        model = client.model("m")
        bound = model.bind([f32(1)])
        stock.infer("m", tensors(x=f32(1)))
        folder.write("m.onnx", graphs.identity("int32").SerializeToString())
        stock.load_model("m")
        eventually(lambda: daemon.status().workers == 1)

        with refused("INVALID_ARGUMENT", "the model takes int32"):
            stock.infer("m", tensors(x=f32(1)))
        with pytest.raises(errors.NotFound, match="bind it again"):
            bound.run()
        assert model.run([np.int32([7])])["y"].dtype == np.int32
