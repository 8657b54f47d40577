"""Dynamic batching: requests that wait for the same model run as one.

At prepare, `judge` finds each tensor's batch axis and checks that rows do not interact (rows.py, graph.py) and that
padding is harmless (padding.py). In service, a `Batcher` groups the waiting requests by their measured cost.
"""

from nnservice.worker.batching.batcher import Batcher
from nnservice.worker.batching.verdict import Verdict, judge

__all__ = ["Batcher", "Verdict", "judge"]
