"""A prepared model: the handle through which a client executes it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from nnservice.channel.burst import MAX_ATTEMPTS
from nnservice.channel.options import RunOptions
from nnservice.client import background
from nnservice.client.arguments import Conversions, Inputs, Outputs, own_copies
from nnservice.client.execution import Execution
from nnservice.client.handle import Closing, Handle
from nnservice.client.local import LocalRunner
from nnservice.client.misuse import FOREIGN, as_our_error, guarded
from nnservice.client.options import Metadata, Result, Timing, run_options
from nnservice.client.reference import ModelRef
from nnservice.client.remote import RemoteRunner
from nnservice.client.runner import Replaced, Runner, close_runners, has_worker
from nnservice.client.streams import Initial, Stream
from nnservice.model.signature import TensorSpec


class Submission(Future[dict[str, Any]]):
    """A future whose `cancel` also reaches an execution that has started; `result` then raises `Cancelled`."""

    def __init__(self, work: background.Work[dict[str, Any]]) -> None:
        super().__init__()
        self._operation = background.Operation(work, self._end)

    def cancel(self) -> bool:
        if pending := not self.done():
            self._operation.cancel()
        return pending

    def add_done_callback(self, fn: Callable[[Future[dict[str, Any]]], object]) -> None:
        """A callback may block, or use the client, so it never runs on the background loop."""
        super().add_done_callback(
            lambda _: (
                threading.Thread(target=fn, args=[self], daemon=True).start() if background.is_current() else fn(self)
            )
        )

    def _end(self, operation: background.Operation[dict[str, Any]]) -> None:
        try:
            self.set_result(operation.result())
        except Exception as error:
            self.set_exception(error)


class BaseModel(Handle):
    """What the blocking and the asyncio handle share. Any number of threads may use one, and so may a forked child."""

    survives_fork = True

    def __init__(self, ref: ModelRef) -> None:
        super().__init__(ref.connection, partial(_release, ref))
        self.ref = ref
        self._timing: Timing | None = None
        self._of_thread = threading.local()
        self._runner = self.new_runner()
        self._by_grpc: Runner | None = None

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{spec.name!r}: {spec}" for spec in side) for side in self.ref.signature)
        return f"<{type(self).__name__} {self.id[:12]} on {self.engine}: ({inputs}) -> ({outputs})>"

    @property
    def id(self) -> str:
        return self.ref.info.id

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.ref.signature.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.ref.signature.outputs

    @property
    def engine(self) -> str:
        return self.ref.info.engine

    @property
    def engine_reason(self) -> str:
        """Why that engine, where it is not simply the default or the one asked for."""
        return self.ref.info.engine_reason

    @property
    def precision(self) -> str:
        """ "bf16" if the engine computes in that, and otherwise empty."""
        return self.ref.info.precision

    @property
    def warnings(self) -> tuple[str, ...]:
        """Why it is served more slowly than was asked, such as a fallback engine or no batching."""
        return tuple(self.ref.info.warnings)

    @property
    def metadata(self) -> Metadata:
        return Metadata.unpack(self.ref.info.metadata)

    @property
    def from_cache(self) -> bool:
        return self.ref.info.from_cache

    @property
    def timing(self) -> Timing | None:
        """Of the last run that asked to be measured: this thread's, if it has made one."""
        return getattr(self._of_thread, "timing", self._timing)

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
        options, describer = run_options(timeout, loop_timeout, False), self.runner().describer
        copies = own_copies(describer.in_order(inputs), describer.describe(inputs, outputs, convert).values)
        named = {spec.name: copy for spec, copy in zip(describer.signature.inputs, copies, strict=True)}
        return Submission(self._run_async(named, outputs, convert, options))

    def runner(self) -> Runner:
        """The one that takes new calls."""
        if self._runner.ended or self.closed:
            self._runner = self.new_runner()
        return self._runner

    def new_runner(self, durable: bool = False) -> Runner:
        self.check()
        return (LocalRunner if self.connection.local and has_worker(self.ref.info) else RemoteRunner)(self.ref, durable)

    async def _run_async(
        self, inputs: Inputs, outputs: Outputs, convert: Conversions, options: RunOptions
    ) -> dict[str, Any]:
        for attempts_left in _COUNTDOWN:
            try:
                runner = self.runner()
                named, result = await runner.run_async(runner.describer.describe(inputs, outputs, convert), options)
                break
            except Replaced:
                if not attempts_left:
                    raise
            except FOREIGN as error:
                raise as_our_error("run", error)  # noqa: B904
        if options.measure:
            self._timing = self._of_thread.timing = Timing.of(result)
        return named


_COUNTDOWN = range(MAX_ATTEMPTS, -1, -1)


class PreparedModel(BaseModel, Closing):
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

        An input is anything that NumPy makes an array of, a region of a pool, a buffer, or None to omit it. `outputs`
        names the only ones that are wanted, or else places some: one in a region comes back as a view of it, and one
        in a buffer as that buffer.
        """
        return self._run(self.runner, inputs, outputs, convert, run_options(timeout, loop_timeout, measure))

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
        options = run_options(None, loop_timeout, measure)
        while True:
            runner = self.new_runner(durable=True)
            try:
                execution = Execution(self, runner, inputs, outputs, convert, options)
                execution.validate()
                return execution
            except BaseException as error:
                background.run(runner.close())
                if not isinstance(error, Replaced):
                    raise

    def stream(self, initial: Initial = None) -> Stream:
        """A series of runs that carries the model's state along, starting from `initial` or else from the defaults."""
        self.check()
        return background.run(Stream.open(self.ref, initial))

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
        named = self._run(self._grpc_runner, inputs, outputs, convert, run_options(timeout, loop_timeout, measure))
        return Result({name: value.shape for name, value in named.items()}, self.timing if measure else None)

    def _grpc_runner(self) -> Runner:
        self.check()
        if not self._by_grpc or self._by_grpc.ended:
            self._by_grpc = RemoteRunner(self.ref)
        return self._by_grpc

    def _run(
        self, choose: Callable[[], Runner], inputs: Inputs, outputs: Outputs, convert: Conversions, options: RunOptions
    ) -> dict[str, Any]:
        for attempts_left in _COUNTDOWN:
            try:
                runner = choose()
                named, result = runner.run(runner.describer.describe(inputs, outputs, convert), options)
                break
            except Replaced:
                if not attempts_left:
                    raise
            except FOREIGN as error:
                raise as_our_error("run", error)  # noqa: B904
        if options.measure:
            self._timing = self._of_thread.timing = Timing.of(result)
        return named


async def _release(ref: ModelRef) -> None:
    await close_runners(lambda runner: runner.ref is ref)
    await ref.release()
