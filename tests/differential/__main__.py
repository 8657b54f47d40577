"""Run random ONNX graphs on the engines, and compare their answers with NumPy's. See docs/correctness.md."""

import argparse
import collections
import multiprocessing
import sys

import onnx

from tests.differential import search

_CHUNK = 500  # graphs to a process


def work(seeds, engine, pipe):
    for seed in seeds:
        pipe.send(search.judge(seed, engine))


def verdicts(seeds, engine):
    """In child processes, so that an engine's crash is one more finding."""
    context, done = multiprocessing.get_context("fork"), 0
    while chunk := seeds[done : done + _CHUNK]:
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=work, args=(chunk, engine, writer))
        child.start()
        writer.close()
        for seed in chunk:
            done += 1
            try:
                yield seed, reader.recv()
            except EOFError:
                yield seed, search.Verdict("failed", "a crash")
                break
        child.join()


def show(seed):
    graph, model = search.generate(seed)
    print(onnx.printer.to_text(model))
    for value in (*graph.inputs, *graph.constants, *graph.outputs):
        print(value.name, value.dtype, list(value.shape), value.array.ravel()[:12].tolist())


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    parser.add_argument("--engine", choices=search.ENGINES, action="append", help="default: each in turn")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--family", choices=sorted(set(search.FAMILIES)), help="skip the seeds of other families")
    parser.add_argument("--refusals", action="store_true", help="list them too")
    parser.add_argument("--show", type=int, metavar="SEED", help="print this seed's graph, and judge only it")
    options = parser.parse_args()
    seeds = range(options.start, options.start + options.count)
    seeds = [seed for seed in seeds if options.family in (None, search.family(seed))]
    if options.show is not None:
        show(options.show)
        seeds = [options.show]
    faults = 0
    for engine in options.engine or search.ENGINES:
        counts = collections.Counter()
        for seed, (kind, cause, detail) in verdicts(seeds, engine):
            counts[kind] += 1
            if kind in ("wrong", "failed") or (kind == "refused" and options.refusals):
                operators = " ".join(step.node.op_type for step in search.generate(seed)[0].steps)
                operators = operators.replace("DequantizeLinear", "DQ").replace("QuantizeLinear", "Q")
                print(f"{engine} seed {seed} {kind}: {cause[:200]}: {detail[:200]} <{operators}>", flush=True)
        print(f"{engine}: {', '.join(f'{count} {kind}' for kind, count in counts.most_common())}", flush=True)
        faults += counts["wrong"] + counts["failed"]
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
