"""The manual's snippets and commands run, its links lead somewhere, and its flags and make targets exist.

Each page runs from top to bottom in a folder of its own. A `text` block is one that needs a cluster or root.
"""

import contextlib
import dataclasses
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from nnservice import Client
from nnservice.daemon.settings import Settings
from tests import graphs
from tests.daemons import NNSERVICE, eventually, free_port

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# What a page takes its reader to have already.
GIVEN = {
    "numerics.md": "model = client.prepare(graphs.identity('float16', 'N, 4')); y = expected = x; "
    "outputs = {'y': np.float32([0.25, 0.75])}",
    "triton.md": "array = x",
}


def furnish(folder):
    (folder / "models").mkdir()
    for name in ("model", "models/resnet", "models/ranker"):
        onnx.save(graphs.add(shape="N, 4"), folder / f"{name}.onnx")
    np.save(folder / "x.npy", np.ones((2, 4), np.float32))
    expected = np.ones(1000, np.float32)
    np.save(folder / "expected.npy", expected)
    expected[[3, 7]] = 1 + 2**-20, 1.5
    np.save(folder / "actual.npy", expected)


@contextlib.contextmanager
def serve(words, folder):
    with (folder / "log").open("w+") as log, subprocess.Popen([*NNSERVICE, *words], stderr=log) as daemon:
        try:
            eventually(lambda: "listening on" in (folder / "log").read_text() or daemon.poll() is not None, 60)
            assert daemon.poll() is None, (folder / "log").read_text()
            with Client(re.search(r"listening on (\S+)", (folder / "log").read_text())[1]) as client:
                eventually(lambda: client.status().ready, 60)
            yield
        finally:
            daemon.kill()


def run_command(line, folder, stack):
    words = shlex.split(line, comments=True)
    if words[:2] == ["nnservice", "serve"]:
        stack.enter_context(serve(words[1:], folder))
    elif words[:1] == ["nnservice"]:
        done = subprocess.run([*NNSERVICE, *words[1:]], capture_output=True, text=True)
        assert done.returncode == 0 or ("bf16" in words and "bfloat16" in done.stderr), (line, done.stderr)


@each_page
def test_snippets_and_commands_run(page, daemon, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("doc")
    furnish(folder)
    monkeypatch.chdir(folder)
    text = re.sub(r"/(tmp|run)/nn\.sock", str(folder / "nn.sock"), page.read_text())
    text = text.replace("127.0.0.1:8001", f"127.0.0.1:{free_port()}")
    names = {"np": np, "graphs": graphs, "x": np.ones((2, 4), np.float32)}
    with contextlib.ExitStack() as stack:
        for language, block in re.findall(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            if language == "sh":
                for line in block.splitlines():
                    run_command(line, folder, stack)
            elif language == "console":
                command, _, shown = block.removeprefix("$ nnservice ").partition("\n")
                assert subprocess.run([*NNSERVICE, *command.split()], capture_output=True, text=True).stdout == shown
            elif language == "python":
                if "client" not in names:
                    own = folder / "nn.sock"
                    names["client"] = stack.enter_context(Client(own if own.exists() else daemon.target))
                    exec(GIVEN.get(page.name, ""), names)
                exec(compile(block, str(page), "exec"), names)
        if hasattr(names.get("client"), "close"):
            names["client"].close()


@each_page
def test_links_and_make_targets_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:`|^)make ([\w-]+)", text, re.MULTILINE)) <= set(targets)


def test_every_limit_is_stated():
    flags = {f"--{field.name.replace('_', '-')}" for field in dataclasses.fields(Settings)}
    stated = set(re.findall(r"`(--[\w-]+)`", (ROOT / "docs/limits.md").read_text()))
    assert {flag for flag in flags if flag.startswith("--max-")} <= stated <= flags
