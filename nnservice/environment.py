"""The NNSERVICE_* variables that stand in for flags and options.

For a Service named nnservice or nnservice-ANYTHING, Kubernetes gives every pod variables that begin like ours and go
on with PORT or SERVICE_HOST. So no name of ours may have `port` or `host` among its words.
"""

import os
from collections.abc import Callable
from typing import Any

from nnservice.errors import InvalidArgument

_SWITCH = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}


def variable(name: str, parse: Callable[[str], Any] = str) -> Any:
    """The value for the option `name`, or None if its variable is unset or empty."""
    key = f"NNSERVICE_{name.upper()}"
    if not (text := os.environ.get(key)):
        return None
    try:
        return _SWITCH[text.lower()] if parse is bool else parse(text)
    except (KeyError, ValueError):
        raise InvalidArgument(f"{key} is {text!r}, which is not a valid {parse.__name__}") from None
