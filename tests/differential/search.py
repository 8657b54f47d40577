"""Make the graph of a seed, run it on an engine, and judge the answer."""

import contextlib
import itertools
import random
import sys
from typing import NamedTuple

import numpy as np

from nnservice import errors
from nnservice.engines import Options, open_model
from nnservice.memory.sealed import MAIN, SealedFile
from tests.differential import extremes, patterns, quantized, transformers
from tests.differential.graph import Graph
from tests.differential.operators import Invalid, require

sys.modules["openvino_telemetry"] = None

ENGINES = ("onnxruntime", "openvino", "reference")
FAMILIES = ("float", "float", "float", "float", "image", "quantized", "quantized", "quantized image", "integer", "nan")
_UNDEFINED = (Invalid, ValueError, IndexError, ZeroDivisionError, OverflowError)
_JITTERS = 40


class Verdict(NamedTuple):
    kind: str  # "right", "refused", "wrong" or "failed"
    cause: str = ""
    detail: str = ""


def family(seed):
    return FAMILIES[seed % len(FAMILIES)]


def generate(seed):
    """Most random choices fit together. Those that do not are drawn again."""
    for attempt in itertools.count():
        g = Graph(random.Random(f"{seed}/{attempt}"))
        with contextlib.suppress(*_UNDEFINED), np.errstate(all="ignore"):
            _grow(g, family(seed), random.Random(f"{seed}/{attempt // 20}"))
            return g, g.model()
    raise AssertionError


def _grow(g, kind, steady):
    """`steady` makes the same choices in successive attempts, so that patterns which often fail are not rarer."""
    if kind in ("integer", "nan"):
        y = extremes.integers(g) if kind == "integer" else extremes.not_finite(g)
    else:
        module = quantized if "quantized" in kind else patterns
        g.dtype = np.dtype(np.float32) if module is quantized else g.dtype
        y = patterns.image(g) if "image" in kind else g.tensor(g.shape())
        y = g.vary(y, y, g.op("Identity", y), g.op("Neg", y))
        if kind == "float" and steady.random() < 0.05:
            y = transformers.encoder(g)
        for _ in range(steady.choice((1, 1, 2, 3))):
            y = steady.choice(module.ON_IMAGES if "image" in kind else module.ON_TENSORS)(g, y)
        y = g.pick(y, g.op("Identity", y), g.op("Abs", y) if y.dtype.kind == "f" else y)
    computed = [result for step in g.steps for result in step.results]
    g.outputs = list(dict.fromkeys([y, *g.outputs, *g.vary([], [g.pick(*computed)])]))
    require(set(g.outputs) <= set(computed))
    needed = {value.name for value in g.outputs}
    for step in g.steps[::-1]:
        if needed.isdisjoint(step.node.output):
            g.steps = [other for other in g.steps if other is not step]
        else:
            needed.update(step.node.input)
            require(kind == "nan" or all(np.isfinite(result.array).all() for result in step.results))
    g.inputs, g.constants = ([value for value in each if value.name in needed] for each in (g.inputs, g.constants))


def run(model, inputs, engine):
    with contextlib.closing(SealedFile.of([model.SerializeToString()])) as file:
        session = open_model({MAIN: file}, Options(engine=engine))
        return [np.array(result) for result in session.run([value.array.copy() for value in inputs])]


def judge(seed, engine):
    g, model = generate(seed)
    try:
        actual = run(model, g.inputs, engine)
    except errors.Unsupported as error:
        return Verdict("refused", str(error))
    except errors.Error as error:
        return Verdict("failed", _blame(g, engine), str(error))
    if difference := _difference(g, actual):
        return Verdict("wrong", _blame(g, engine), difference)
    return Verdict("right")


def _difference(g, actual):
    """Empty if the answer is NumPy's, or as near to it as rounding in another order would leave it."""
    expected = [value.array for value in g.outputs]
    for got, want in zip(actual, expected, strict=True):
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return f"{got.dtype}{list(got.shape)} for {want.dtype}{list(want.shape)}"
    wrong = [~_close(got, want) for got, want in zip(actual, expected, strict=True)]
    with np.errstate(all="ignore"):
        for _ in range(_JITTERS):
            if not any(each.any() for each in wrong):
                return ""
            with contextlib.suppress(*_UNDEFINED):
                for index, (got, want, other) in enumerate(zip(actual, expected, g.jittered(), strict=True)):
                    slack = 4 * abs(other.astype(float) - want.astype(float))
                    excused = (slack > 0) & (abs(got.astype(float) - want.astype(float)) <= slack)
                    # A pole, as in 1 / x near 0, may turn the last places into infinity or NaN.
                    excused |= np.isfinite(want) & (np.isnan(slack) | (~np.isfinite(got) & (slack > abs(want))))
                    wrong[index] = wrong[index] & ~excused
    pairs = zip(actual, expected, wrong, strict=True)
    return next((f"{got[at][:3]} for {want[at][:3]}" for got, want, at in pairs if at.any()), "")


def _close(got, want):
    if want.dtype.kind != "f":
        return np.asarray(got == want)
    tolerance = 2e-3 if want.dtype == np.float16 else 1e-5
    return np.asarray(np.isclose(got, want, rtol=tolerance, atol=tolerance / 10, equal_nan=True))


def _blame(g, engine):
    """Run the graph unoptimised, one node at a time, since not every engine lets its optimiser be switched off."""
    for step in g.steps:
        model, inputs = g.alone(step)
        alone = Graph(g.chance)
        alone.values, alone.steps, alone.outputs = g.values, [step], step.results
        try:
            if not _difference(alone, run(model, inputs, engine)):
                continue
        except errors.Unsupported:
            continue
        except errors.Error:
            pass
        return f"the kernel of {step.node.op_type} on {step.operands[0].dtype}"
    return "a rewrite"
