"""One model on one engine, from its import on. sizes.py runs this, in a process of its own.

Its arguments are the engine's module, the model, and a pickle of feeds. It prints JSON.
"""

import importlib
import json
import pickle
import sys
from time import perf_counter


def main() -> None:
    engine, model, inputs = sys.argv[1:]
    with open(inputs, "rb") as file:
        first, *feeds = pickle.load(file)
    start = perf_counter()
    runtime = importlib.import_module(engine)
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = runtime.InferenceSession(model, options)
    session.run(None, first)
    figures: dict = {"first": perf_counter() - start, "new": [], "again": []}
    for feed in feeds:
        for kind in ("new", "again"):
            start = perf_counter()
            session.run(None, feed)
            figures[kind].append(perf_counter() - start)
    with open("/proc/self/status") as file:
        peak = next(int(line.split()[1]) for line in file if line.startswith("VmHWM"))
    print(json.dumps(figures | {"peak": peak << 10}))


if __name__ == "__main__":
    main()
