"""Small ONNX models whose results a reader can work out."""

import numpy as np
import onnx.parser


def model(signature, body, initializers=""):
    header = '<ir_version: 9, opset_import: ["": 19]>'
    return onnx.parser.parse_model(f"{header} g {signature} {initializers and f'<{initializers}>'} {{ {body} }}")


def add(k=1.0, shape="N"):
    """y = x + k. Each k is another model, with a worker of its own."""
    return model(f"(float[{shape}] x) => (float[{shape}] y)", "y = Add(x, k)", f"float k = {{{float(k)}}}")


def identity(element, shape="N"):
    return model(f"({element}[{shape}] x) => ({element}[{shape}] y)", "y = Identity(x)")


def subtract():
    return model(
        "(float[N] a, float[N] b) => (float[N] difference, float[N] sum)", "difference = Sub(a, b) sum = Add(a, b)"
    )


def ramp():
    """y = 0, 1, ..., n - 1: the data decides the shape."""
    return model("(int64 n) => (int64[M] y)", "y = Range(zero, n, one)", "int64 zero = {0}, int64 one = {1}")


def count(k=1.0):
    """y = x + n * k, by a loop of n steps of about a microsecond each, which the engine can cancel."""
    step = f"step (int64 i, bool go, float[N] a) => (bool on, float[N] b) {{ k = Constant<value_float = {float(k)}>() on = Identity(go) b = Add(a, k) }}"  # noqa: E501
    return model("(int64 n, float[N] x) => (float[N] y)", f"y = Loop(n, yes, x) <body = {step}>", "bool yes = {1}")


FOREVER = 1 << 60

_WAIT = "one = Loop(n, yes, unit) <body = turn (int64 i, bool go, float u) => (bool on, float v) { on = Identity(go) v = Identity(u) }>"  # noqa: E501
_WAIT_CONSTANTS = "bool yes = {1}, float unit = {1}"
TALLY = {"total": "next"}


def tally(k=1.0, shape="2"):
    """y = next = total + k * x, after a loop of n steps. With the state TALLY, it adds up a stream's inputs."""
    signature = f"(int64 n, float[{shape}] total, float[{shape}] x) => (float[{shape}] next, float[{shape}] y)"
    body = f"{_WAIT} factor = Mul(one, k) more = Mul(x, factor) next = Add(total, more) y = Identity(next)"
    return model(signature, body, f"{_WAIT_CONSTANTS}, float k = {{{float(k)}}}")


def history(width):
    """Appends x's tokens to a cache, as a decoder does, after a loop of n steps. y is the sum of all tokens so far."""
    past, present = '"past_key_values.0.key"', '"present.0.key"'
    inputs = f"int64 n, float[B, T, {width}] x, float[B, P, {width}] {past}"
    body = (
        f"{_WAIT} new = Mul(x, one) {present} = Concat<axis = 1>({past}, new) y = ReduceSum<keepdims = 0>({present}, a)"
    )
    signature = f"({inputs}) => (float[B, {width}] y, float[B, Q, {width}] {present})"
    return model(signature, body, f"{_WAIT_CONSTANTS}, int64[1] a = {{1}}")


def square():
    """y = the sum of the square of an n by n matrix of ones, n^3, in one operation that the engine cannot cancel."""
    body = "m = Expand(one, size) p = MatMul(m, m) y = ReduceSum<keepdims = 0>(p)"
    return model("(int64[2] size) => (double y)", body, "double one = {1}")


def f32(*values):
    return np.array(values, np.float32)
