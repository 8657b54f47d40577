"""Whatever the bytes, the parsers and the validator raise only our own errors."""

import contextlib
import copy
import json
import random
from collections import Counter
from pathlib import Path

import numpy as np

from nnservice import errors
from nnservice.model import Model, conformance
from nnservice.model.cases import Line
from nnservice.model.validation import validate
from tests.model import graphs

MODELS = [graphs.arithmetic(), graphs.convolution(), graphs.branch(), graphs.counting(1.0)]
ODD = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**31,
    2**70,
    0.5,
    float("nan"),
    "",
    "AAAA",
    "é",
    "SUBGRAPH",
    [],
    [0],
    [[]],
    {},
    [2**30] * 9 + [0],
]


def damage(rng, content):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(content))
        removed, added = rng.choice([(1, 1), (1, 1), (1, 1), (1, 0), (0, 1), (4, 4)])
        content[at : at + removed] = rng.choices([0, 1, 2, 3, 6, 15, 127, 255, rng.randrange(256)], k=added)
    return bytes(content)


def test_damaged_graphs():
    rng, outcomes = random.Random(1), Counter()
    files = [{name: b"".join(parts) for name, parts in model.to_files().items()} for model in MODELS]
    for _ in range(10_000):
        sound, stage = rng.choice(files), "parsing"
        with contextlib.suppress(errors.Error):
            model = Model.parse(damage(rng, sound[""]), sound.get("weights"))
            stage = "validation"
            validate(model)
            assert len(model.inputs) == len(model.main.inputs)
            stage = "none"
        outcomes[stage] += 1

    assert min(outcomes[stage] for stage in ("parsing", "validation", "none")) > 100


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def test_damaged_cases():
    rng, outcomes = random.Random(2), Counter()
    cases = [graphs.as_case("case", model, [np.ones(model.inputs[0].shape)], [np.ones(2)]) for model in MODELS]
    for _ in range(3000):
        case, stage = json.loads(json.dumps(rng.choice(cases))), "parsing"
        parent, key = rng.choice(list(places(case)))
        parent[key] = copy.deepcopy(rng.choice(ODD))
        text = json.dumps(case).encode()
        with contextlib.suppress(errors.Error):
            parsed = Line(Path("cases"), 1, damage(rng, text) if rng.random() < 0.1 else text).parse()
            stage = "validation"
            for derive in (conformance.insufficient_buffer, conformance.signed_coupling, conformance.never_ends):
                derive(parsed)
            parsed.model.to_files()
            validate(parsed.model)
            stage = "none"
        outcomes[stage] += 1

    assert min(outcomes[stage] for stage in ("parsing", "validation", "none")) > 100
