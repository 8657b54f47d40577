"""The steps of an ensemble: their order, and whether they fit the models that they name."""

from collections.abc import Callable
from graphlib import CycleError, TopologicalSorter
from typing import Any

from nnservice.daemon.repository.config.tensors import Declared, Interface, compatible
from nnservice.errors import InvalidArgument, InvalidModel, NotFound, Unavailable
from nnservice.model.signature import index_of

_MAX_STEPS, _MAX_NESTING = 256, 16


def version_of(step: Any) -> str:
    """As `Repository.find` takes it."""
    return str(step.model_version) if step.model_version > 0 else ""


def step_names(config: Any) -> list[str]:
    return [] if config is None else [step.model_name for step in config.ensemble_scheduling.step]


def nested_steps(name: str, config_of: Callable[[str], Any]) -> list[str]:
    """The models that an ensemble uses, directly or through others, innermost first."""
    done: dict[str, None] = {}

    def visit(chain: list[str]) -> None:
        for step in step_names(config_of(chain[-1])):
            if step in chain or len(chain) > _MAX_NESTING:
                fault = "form a cycle" if step in chain else f"are nested more than {_MAX_NESTING} deep"
                raise InvalidModel(f"the ensembles {fault}: {' -> '.join(map(repr, [*chain, step]))}")
            if step not in done:
                visit([*chain, step])
                done[step] = None

    visit([name])
    return list(done)


def in_order(config: Any) -> list[Any]:
    """The steps, each after those whose outputs it reads."""
    steps = config.ensemble_scheduling.step
    writers = {name: index for index, step in enumerate(steps) for name in step.output_map.values()}
    needs = {i: [writers[name] for name in step.input_map.values() if name in writers] for i, step in enumerate(steps)}
    try:
        return [steps[index] for index in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        cycle = " -> ".join(repr(steps[index].model_name) for index in error.args[1])
        raise InvalidModel(f"the steps form a cycle: {cycle}") from None


def check_wiring(config: Any) -> None:
    """Each tensor has one writer, and comes before its readers."""
    steps = config.ensemble_scheduling.step
    if not 0 < len(steps) <= _MAX_STEPS or not config.output:
        raise InvalidModel(f"an ensemble needs an output, and from 1 to {_MAX_STEPS} steps")
    inputs = {tensor.name for tensor in config.input}
    written = set(inputs)
    for step in steps:
        if not step.model_name or not step.output_map:
            raise InvalidModel(f"step {step.model_name!r} needs a model_name and an output_map")
        for name in step.output_map.values():
            if name in written:
                raise InvalidModel(f"step {step.model_name!r} writes {name!r}, which is written elsewhere too")
            written.add(name)
    for step in in_order(config):
        for name in set(step.input_map.values()) - written:
            raise InvalidModel(f"step {step.model_name!r} reads {name!r}, which is no input and no step's output")
    for name in {tensor.name for tensor in config.output} - (written - inputs):
        raise InvalidModel(f"no step writes the output {name!r}")


def check_steps(config: Any, interface: Interface, find: Callable[[str, str], Interface]) -> None:
    """Each step's model is served, and agrees with the others on every tensor's type and shape."""
    sources = {tensor.name: (tensor.inside, "the ensemble's input") for tensor in interface.inputs}
    for step in in_order(config):
        try:
            model = find(step.model_name, version_of(step))
            if 0 < model.max_rows < interface.max_rows:
                raise InvalidModel(f"its max_batch_size is {model.max_rows}, below the ensemble's {interface.max_rows}")
            taken = {index_of(model.inputs, own, "input"): name for own, name in step.input_map.items()}
            for index, tensor in enumerate(model.inputs):
                if index in taken:
                    _check_fit(taken[index], tensor, *sources[taken[index]])
                elif not tensor.optional:
                    raise InvalidModel(f"its input {tensor.name!r} is not in the input_map")
            for own, name in step.output_map.items():
                sources[name] = model.outputs[index_of(model.outputs, own, "output")], f"step {step.model_name!r}"
        except (InvalidArgument, NotFound, Unavailable) as error:
            raise InvalidModel(f"step {step.model_name!r}: {error}") from None
    for tensor in interface.outputs:
        _check_fit(tensor.name, tensor.inside, *sources[tensor.name])


def _check_fit(name: str, wanted: Declared, given: Declared, source: str) -> None:
    """A batch of one row may meet a tensor that has no batch axis, as in Triton, and so may [1] a scalar."""
    ours, theirs = wanted.dims, given.dims
    forms = [(ours, theirs), *((a[1:], b) for a, b in ((ours, theirs), (theirs, ours)) if a[:1] in ((-1,), (1,)))]
    known = None not in (wanted.shape, given.shape)
    if wanted.type != given.type or (known and not any(compatible(*form) for form in forms)):
        raise InvalidModel(f"{name!r} must be {wanted}, but {source} gives {given}")
