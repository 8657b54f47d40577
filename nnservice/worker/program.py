"""The loaded model, with all that its bursts share."""

from nnservice.engines import Session
from nnservice.v1 import service_pb2
from nnservice.v1 import worker_pb2 as pb
from nnservice.worker.batching import Batcher
from nnservice.worker.gate import Gate
from nnservice.worker.widths import Widths, widest


class Program:
    def __init__(self, session: Session, load: pb.Load, words: memoryview, budget: memoryview) -> None:
        options = load.options
        self.session, self.load, self.words = session, load, words
        self.polls = options.preference != service_pb2.PREFERENCE_LOW_POWER
        threads, batches = options.threads or 1, options.max_batch > 1
        self.threads, self.cores = threads, load.cores
        # Requests must wait somewhere to be joined, so a batching model runs one batch at a time, on many threads.
        slots = max(1, load.cores // threads) if self.polls and not batches else 1
        self.gate = Gate(slots, threads, load, words, budget)
        self.widths = Widths(session, self.gate, widest(load))
        self.batcher = Batcher(self.gate, self.widths, options.max_batch) if batches else None
