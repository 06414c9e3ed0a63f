"""`rowband run --workers N` and `--scheduler ADDRESS`: zarr to zarr on a Dask cluster."""

import argparse
import contextlib
import functools
import logging
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rowband._calls.requests import Options
from rowband._cli import arguments
from rowband._cli.failures import UsageError
from rowband._cli.job import Spread
from rowband._cli.models import call_keywords
from rowband._cli.progress import Progress
from rowband._clusters.meshes import lazy_call
from rowband._dask.graphs import unique_name
from rowband._io.staging import hidden_folder
from rowband._io.zarrs import CHUNK_SIDE
from rowband.machine.errors import import_extra
from rowband.machine.limits import this_machine
from rowband.planner.sharding.chunks import Sizes

_LOOPBACK = "127.0.0.1"
_MOST_WORKERS_PER_CORE = 8  # beyond this it is a slip, which would fill the memory with processes
_WAIT_FOR_WORKERS_SECONDS = 60
_WAIT_FOR_TASKS_SECONDS = 30

# A terminal sends Ctrl-C to the workers too, and each would print a traceback.
_IGNORE_INTERRUPTS = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"


def add_options(parser: argparse.ArgumentParser) -> None:
    title = "on a Dask cluster, from zarr to zarr (--threads and --memory-limit are each task's)"
    add = parser.add_argument_group(title).add_mutually_exclusive_group().add_argument
    add("--workers", type=arguments.count, metavar="N", help=f"start N processes on {_LOOPBACK}")
    add(
        "--scheduler",
        metavar="ADDRESS",
        help="use a running cluster, whose workers see INPUT and OUTPUT at the same paths",
    )


@contextlib.contextmanager
def _client(options: argparse.Namespace) -> Iterator[Any]:
    distributed = import_extra("distributed", "distributed", "a cluster")
    with contextlib.ExitStack() as stack:
        # Failures come back as exceptions, and the command reports each in one line.
        logger = logging.getLogger("distributed")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        address = options.scheduler
        if options.workers:
            address = stack.enter_context(
                distributed.LocalCluster(
                    n_workers=options.workers,
                    threads_per_worker=1,
                    processes=True,
                    host=_LOOPBACK,
                    dashboard_address=f"{_LOOPBACK}:0",
                    worker_dashboard_address=None,
                    scheduler_kwargs={"dashboard": False},
                    preload=[_IGNORE_INTERRUPTS],
                    memory_limit=0,
                    silence_logs=logging.CRITICAL,
                )
            )
        client = stack.enter_context(distributed.Client(address, set_as_default=False))
        try:
            client.wait_for_workers(1, _WAIT_FOR_WORKERS_SECONDS)
        except TimeoutError:
            raise OSError(
                f"the scheduler had no worker for {_WAIT_FOR_WORKERS_SECONDS} s; start one"
            ) from None
        yield client


def _write(target: Any, shared: Sequence[str], values: Any, block_info: Any = None) -> Any:
    """Zarr reads a missing folder as zeros, and writes to a new one: neither would be noticed."""
    for path in shared:
        if not os.path.exists(path):
            raise OSError(f"a worker cannot see {path}; use a file system that all of them share")
    target[tuple(slice(*span) for span in block_info[0]["array-location"])] = values
    return np.ones((1,) * values.ndim, bool)


def _is_running(name: str, dask_worker: Any) -> bool:
    return any(task.key[0] == name for task in dask_worker.state.executing)


def _stop_writes(client: Any, futures: Sequence[Any], name: str) -> None:
    """A write that is under way would make the unfinished output again after its removal."""
    deadline = time.monotonic() + _WAIT_FOR_TASKS_SECONDS
    with contextlib.suppress(Exception):  # the cluster may be what failed
        client.cancel(futures)
        while any(client.run(_is_running, name).values()) and time.monotonic() < deadline:
            time.sleep(0.1)


def _fill(
    options: argparse.Namespace, model: Any, source: Any, target: Any, progress: Progress
) -> None:
    threads = options.threads
    if options.workers:
        share = max(this_machine().cores // options.workers, 1)
        threads = min(threads or share, share)
    side = options.tile or CHUNK_SIDE
    grain = Sizes(1, side, side)  # so that no two tasks write one chunk
    folder, name = os.path.dirname(os.path.realpath(options.outputs[0])), unique_name("write")
    settings = Options(**call_keywords(options, folder) | {"threads": threads})
    result, *_ = lazy_call(model, model._session, [source], settings, grain) or []
    with hidden_folder(folder) as marker, _client(options) as client:
        write = functools.partial(_write, target, (os.path.abspath(options.inputs[0]), marker))
        ones, meta = (1,) * result.ndim, np.empty((0,) * result.ndim, bool)
        written = client.persist(result.map_blocks(write, name=name, chunks=ones, meta=meta))
        distributed = import_extra("distributed", "distributed", "a cluster")
        futures = distributed.futures_of(written)
        try:
            for done, future in enumerate(distributed.as_completed(futures, loop=client.loop), 1):
                if future.status in ("error", "cancelled"):
                    future.result()
                if progress:
                    progress(done, len(futures))
        except BaseException:
            _stop_writes(client, futures, written.name)
            raise


def spread(options: argparse.Namespace) -> Spread | None:
    if options.workers is None and options.scheduler is None:
        return None
    if options.scheduler is not None and not options.scheduler.strip():
        raise UsageError("--scheduler is empty; give an address such as tcp://HOST:8786")
    cores = this_machine().cores
    if (options.workers or 0) > _MOST_WORKERS_PER_CORE * cores:
        raise UsageError(f"--workers {options.workers} is far more than the {cores} cores here")
    return functools.partial(_fill, options)
