"""Who a request comes from, and what they may do."""

import enum
from typing import NamedTuple

ANONYMOUS = "anonymous"


class Rights(enum.IntEnum):
    """Each includes those before it."""

    RUN = 1  # the models of --models
    PREPARE = 2  # upload models
    ADMIN = 3  # load and unload, and see the models of others


class Caller(NamedTuple):
    user: str = ANONYMOUS
    """`uid:N`, `token:NAME`, `certificate:NAMES`, or ANONYMOUS for all who come by a port with no authentication."""
    rights: Rights = Rights.ADMIN
    lease: str = ""
    """The token of the lease that the request carries, if any."""
