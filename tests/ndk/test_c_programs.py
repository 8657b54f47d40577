"""C programs that link to the library, or open it."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.daemons import NNSERVICE, eventually

HERE = Path(__file__).parent
OP_FAILED = 5


def compiled(ndk, source, link=True):
    program = ndk / source.stem
    linking = ["-L", ndk, "-Xlinker", "-rpath", "-Xlinker", ndk, "-lneuralnetworks"] if link else ["-ldl"]
    subprocess.run(["cc", "-Wall", "-Werror", "-pthread", "-I", ndk, source, "-o", program, *linking], check=True)
    return program


def run(*command, code=0, **variables):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=120)
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


@pytest.fixture(scope="module")
def scenarios(ndk):
    return compiled(ndk, HERE / "scenarios.c")


@pytest.mark.parametrize("name", ["states", "shapes", "memories", "fences", "loops", "threads", "process"])
def test_scenario(scenarios, daemon, name):
    run(scenarios, name, NNSERVICE_TARGET=daemon.target)


@pytest.mark.parametrize("name", ["shapes", "memories"])
def test_scenario_over_tcp(scenarios, daemon, name):
    run(scenarios, name, NNSERVICE_TARGET=daemon.tcp_target)


def test_a_refusal_names_its_cause(scenarios, daemon):
    log = run(scenarios, "building", NNSERVICE_TARGET=daemon.target).stderr

    assert "ANeuralNetworksModel_addOperation: BAD_DATA: operation 0 (ADD): has 2 inputs, but takes 3" in log
    assert "(operand 4): has type TENSOR_INT32, but must have TENSOR_FLOAT32" in log


def test_each_engine_is_a_device(scenarios, daemon):
    lines = run(scenarios, "devices", NNSERVICE_TARGET=daemon.target).stdout.splitlines()

    assert lines == ["nnservice-onnxruntime 2 4", "nnapi-reference 2 4", "nnservice-openvino 2 4"]


def test_a_token_finds_its_model_in_the_cache(scenarios, start_daemon, tmp_path):
    run(scenarios, "caching", NNSERVICE_TARGET=start_daemon("--cache", tmp_path).target)


def test_an_execution_outlives_what_it_uses_and_a_restart_and_then_all_is_released(scenarios, start_daemon):
    daemon = start_daemon()
    environment = os.environ | {"NNSERVICE_TARGET": daemon.target}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([scenarios, "lifetimes"], env=environment, **pipes) as program:
        assert program.stdout.readline() == b"paused\n"
        assert daemon.status().pools > 0
        daemon.restart()
        program.stdin.write(b"\n")
        assert program.stdout.readline() == b"paused\n"
        eventually(lambda: not (status := daemon.status()).pools and not any(row.holders for row in status.models))
    assert program.returncode == 0


def test_the_example_runs_on_a_private_daemon_that_leaves_nothing(ndk, tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("p"))
    example = compiled(ndk, HERE.parent.parent / "examples/nnapi.c")

    assert run(example, NNSERVICE_TARGET="", TMPDIR=folder).stdout == "11 22 33\n"
    eventually(lambda: not os.listdir(folder))
    eventually(lambda: not any(folder in " ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])))


def test_it_can_be_opened_locally_whatever_pythons_variables_say(ndk):
    run(compiled(ndk, HERE / "opened.c", link=False), ndk / "libneuralnetworks.so", PYTHONHOME="/nowhere")


def test_a_python_without_nnservice_gets_failures_and_not_successes(ndk):
    script = "import ctypes as c, sys; sys.exit(c.CDLL(sys.argv[1]).ANeuralNetworksModel_create(c.byref(c.c_void_p())))"
    done = subprocess.run([sys.executable, "-IS", "-c", script, ndk / "libneuralnetworks.so"], capture_output=True)

    assert done.returncode == OP_FAILED
    assert b"cannot load nnservice[ndk] into this Python" in done.stderr


def test_threads_of_a_python_program_may_hold_the_gil_in_their_first_calls(ndk):
    script = """
import concurrent.futures, ctypes, datetime, sys
for name in dir(datetime.datetime_CAPI):  # this gives the capsule type a version tag, as importing PyTorch does
    getattr(datetime.datetime_CAPI, name)
level = ctypes.PyDLL(sys.argv[1]).ANeuralNetworks_getRuntimeFeatureLevel
print(*concurrent.futures.ThreadPoolExecutor(3).map(lambda _: level(), range(3)))
"""
    assert run(sys.executable, "-c", script, ndk / "libneuralnetworks.so").stdout.split() == ["1000008"] * 3


def test_the_header_is_also_cpp(ndk):
    run("c++", "-Wall", "-Werror", "-pedantic", "-fsyntax-only", "-xc++", ndk / "android/NeuralNetworks.h")


def test_a_missing_compiler_or_libpython_comes_with_its_remedy(tmp_path):
    assert "apt install gcc" in run(*NNSERVICE, "ndk", tmp_path, code=1, CC="no-such-cc").stderr
    script = (
        "import sys, sysconfig; from nnservice.cli import main;"
        "sysconfig.get_config_vars()['LIBDIR'] = sys.argv[2]; sys.exit(main())"
    )
    assert "apt install libpython3-dev" in run(sys.executable, "-c", script, "ndk", tmp_path, code=1).stderr
