"""How large a graph may be. The counts are over all subgraphs."""

from nnservice.errors import ResourceExhausted

MAX_OPERANDS = 1_000_000
MAX_OPERATIONS = 200_000
MAX_SUBGRAPHS = 10_000
MAX_NESTING = 16  # IF and WHILE inside each other
MAX_RANK = 32  # NumPy's own limit before its version 2


def check_counts(subgraphs: int, operands: int = 0, operations: int = 0) -> None:
    for what, count, limit in (
        ("subgraphs", subgraphs, MAX_SUBGRAPHS),
        ("operands", operands, MAX_OPERANDS),
        ("operations", operations, MAX_OPERATIONS),
    ):
        if count > limit:
            raise ResourceExhausted(f"the model has {count} {what}, but the limit is {limit}")
