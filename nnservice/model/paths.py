"""The files that a model on disk may refer to."""

from pathlib import Path

from nnservice.errors import InvalidModel


def companion(model: Path, name: str) -> Path:
    """A file in the model's folder. A link may lead where the model's own does, as in Hugging Face's cache."""
    if "\0" not in name and not Path(name).is_absolute() and ".." not in Path(name).parts:
        target = (model.parent / name).resolve()
        if any(target.is_relative_to(folder) for folder in (model.parent.resolve(), model.resolve().parent)):
            return model.parent / name
    raise InvalidModel(f"the model refers to {name!r}, which is outside its folder") from None
