"""A prepared model: the handle through which a client executes it."""

import contextlib
import math
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nnservice.channel.burst import DEFAULT_OPTIONS, RunOptions
from nnservice.channel.cancellation import Cancellation
from nnservice.client import remote
from nnservice.client.arguments import Conversions, Inputs, Outputs, Request
from nnservice.client.execution import CopiedExecution, Execution, SharedExecution
from nnservice.client.local import LocalRunner
from nnservice.client.misuse import FOREIGN, guarded, reraise
from nnservice.client.pools import Handle
from nnservice.client.remote import RemoteRunner
from nnservice.client.subject import Replaced, Subject
from nnservice.client.terms import Timing, terms_of
from nnservice.errors import UnknownModel
from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import ElementType, Shape

Runner = LocalRunner | RemoteRunner

_MAX_IDLE = 16  # each keeps a channel, two pools and a worker's thread


class Result(NamedTuple):
    shapes: dict[str, Shape]
    timing: Timing | None


class Metadata(NamedTuple):
    """What a model's file says about itself."""

    producer: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    properties: dict[str, str]
    labels: dict[str, list[str] | list[int]]
    """By output: the class that each index of its last axis stands for."""


class Submission(Future[dict[str, Any]]):
    """A future whose `cancel` also reaches an execution that has started; `result` then raises `Cancelled`."""

    def __init__(self) -> None:
        super().__init__()
        self.cancellation = Cancellation()

    def cancel(self) -> bool:
        self.cancellation.cancel()
        return not self.done()


class PreparedModel(Handle):
    """Any number of threads may use it at once."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._idle: list[Runner] = []
        self.timing: Timing | None = None
        """Of the last run that asked to be measured."""
        super().__init__(subject.connection, partial(_release, subject, self._idle))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{spec.name!r}: {spec}" for spec in side) for side in (self.inputs, self.outputs))
        return f"<PreparedModel {self.id[:12]} on {self.engine}: ({inputs}) -> ({outputs})>"

    @property
    def id(self) -> str:
        return self._subject.info.id

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._subject.describer.signature.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._subject.describer.signature.outputs

    @property
    def engine(self) -> str:
        return self._subject.info.engine

    @property
    def engine_reason(self) -> str:
        """Why that engine, where it is not simply the default or the one asked for."""
        return self._subject.info.engine_reason

    @property
    def warnings(self) -> tuple[str, ...]:
        """Why it is served more slowly than was asked, such as a fallback engine or no batching."""
        return tuple(self._subject.info.warnings)

    @property
    def metadata(self) -> Metadata:
        packed = self._subject.info.metadata
        labels = {output: list(each.names) or list(each.numbers) for output, each in packed.labels.items()}
        fields = {name: getattr(packed, name) for name in Metadata._fields}
        return Metadata(**fields | {"properties": dict(packed.properties), "labels": labels})

    @property
    def from_cache(self) -> bool:
        return self._subject.info.from_cache

    def run(
        self,
        inputs: Inputs,
        *,
        outputs: Outputs = None,
        convert: Conversions = None,
        timeout: float | None = None,
        loop_timeout: float | None = None,
        measure: bool = False,
    ) -> dict[str, Any]:
        """Execute once, and return the outputs by name, as arrays that the caller owns.

        An input is anything that NumPy makes an array of, a region of a pool, a buffer, or None to omit it. Outputs
        that `outputs` places in regions come back as views of those, and any placed in buffers as the buffers.
        """
        return self._run(inputs, outputs, convert, terms_of(timeout, loop_timeout, measure))

    @guarded
    def submit(
        self,
        inputs: Inputs,
        *,
        outputs: Outputs = None,
        convert: Conversions = None,
        timeout: float | None = None,
        loop_timeout: float | None = None,
    ) -> Submission:
        """`run` in the background. Arrays are copied before this returns."""
        self.check()
        terms, submission = terms_of(timeout, loop_timeout, False), Submission()
        request = self._subject.describer.describe(inputs, outputs, convert)
        copies = [
            np.array(given, object)
            if isinstance(value, memoryview)
            else value.copy()
            if isinstance(value, np.ndarray)
            else given
            for value, given in zip(request.values, self._subject.describer.in_order(inputs), strict=True)
        ]
        named = dict(zip((spec.name for spec in self.inputs), copies, strict=True))

        def work() -> None:
            try:
                submission.set_result(self._run(named, outputs, convert, terms, submission.cancellation))
            except Exception as error:
                submission.set_exception(error)

        self._connection.submissions.submit(work)
        return submission

    @guarded
    def bind(
        self,
        inputs: Inputs,
        *,
        outputs: Outputs = None,
        convert: Conversions = None,
        loop_timeout: float | None = None,
        measure: bool = False,
    ) -> Execution:
        """A reusable execution, with memory shaped like and filled from these inputs, validated once."""
        self.check()
        self._connection.release_abandoned()
        terms = terms_of(None, loop_timeout, measure)
        while True:
            runner = self._new_runner()
            try:
                request = runner.describer.describe(inputs, outputs, convert)
                strings = any(argument.type is ElementType.STRING for argument in (*request.inputs, *request.outputs))
                if isinstance(runner, LocalRunner) and not strings:
                    return SharedExecution(self, runner, request, terms)
                return CopiedExecution(self, runner, request, terms, runner.describer.in_order(inputs), convert)
            except BaseException as error:
                runner.close()
                if not isinstance(error, Replaced):
                    raise

    @guarded
    def execute(
        self,
        inputs: Inputs,
        outputs: Outputs,
        *,
        convert: Conversions = None,
        timeout: float | None = None,
        loop_timeout: float | None = None,
        measure: bool = False,
    ) -> Result:
        """The HAL's plain call: one gRPC request on explicit pools, with no burst channel of the client's own."""
        self.check()
        subject, terms = self._subject, terms_of(timeout, loop_timeout, measure)
        describer = subject.describer
        request = describer.describe(inputs, outputs, convert)
        if self._connection.local:
            result = self._connection.retrying(lambda: self._execute_shared(request, terms), terms.deadline)
            describer.check_sufficient(result)
        else:
            with contextlib.closing(RemoteRunner(subject, describer)) as runner:
                result, _ = runner.run(request, terms)
        shapes = {
            name: tuple(output.shape) for name, output in zip(describer.output_names, result.outputs, strict=True)
        }
        return Result(shapes, Timing.of(result) if measure else None)

    def _execute_shared(self, request: Request, terms: RunOptions) -> Any:
        subject, describer = self._subject, self._subject.describer
        while subject.describer is describer:
            info = subject.info
            try:
                # The deadline is in the message and not on the call, which must not end while a worker can write.
                return self._connection.attempt("Execute", remote.pack(subject, request, terms, math.inf)[0])
            except UnknownModel:
                subject.renew(info, terms.deadline)
        raise Replaced

    def _run(
        self,
        inputs: Inputs,
        outputs: Outputs,
        convert: Conversions,
        terms: RunOptions = DEFAULT_OPTIONS,
        cancellation: Cancellation | None = None,
    ) -> dict[str, Any]:
        while True:
            runner = self._take_runner()
            try:
                request = runner.describer.describe(inputs, outputs, convert)
                if cancellation:
                    cancellation.aim(runner)
                result, staged = runner.run(request, terms)
                if terms.measure:
                    self.timing = Timing.of(result)
                return runner.describer.name_outputs(request, result, staged)
            except Replaced:
                continue
            except FOREIGN as error:
                reraise("PreparedModel.run", error)
            finally:
                if cancellation:
                    cancellation.aim(None)
                self._give_back(runner)

    def _take_runner(self) -> Runner:
        if self.closed or self._connection.ended:
            self.check()
        try:
            while (runner := self._idle.pop()).describer is not self._subject.describer:
                runner.close()
        except IndexError:
            return self._new_runner()
        return runner

    def _give_back(self, runner: Runner) -> None:
        if len(self._idle) >= _MAX_IDLE:
            runner.close()
            return
        self._idle.append(runner)
        if self.closed or self._connection.ended:
            _close_runners(self._idle)

    def _new_runner(self) -> Runner:
        return (LocalRunner if self._connection.local else RemoteRunner)(self._subject, self._subject.describer)


def _close_runners(runners: list[Runner]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            runners.pop().close()


def _release(subject: Subject, runners: list[Runner]) -> None:
    _close_runners(runners)
    subject.release()
