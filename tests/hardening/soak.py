"""Repeat one kind of trouble for a while, and fail on a hang, a leak or a wrong bit."""

import contextlib
import ctypes
import faulthandler
import gc
import itertools
import os
import random
import resource
import signal
import sys
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from scaffold import resident_bytes
from soak_jobs import make_jobs
from threadpoolctl import ThreadpoolController

import rowband as rb

HANG_SECONDS = 120
LEAST_ROUNDS = 3
MOST_GROWTH = {
    "heap bytes": 256 << 10,
    "Python blocks": 1000,
    "resident bytes": 48 << 20,
    "threads": 0,
    "open files": 0,
}

LIBC = ctypes.CDLL(None)
rng = random.Random(0)


def any_call(jobs):
    """Mostly on a shared network; sometimes on a new one, whose weights are not packed yet."""
    job = rng.choice(jobs)
    job.check(job.new_network() if rng.random() < 0.2 else job.network)


@contextlib.contextmanager
def other_callers(jobs, count, tally):
    stop = threading.Event()

    def keep_calling():
        for calls in itertools.count():
            if stop.is_set():
                return calls
            any_call(jobs)

    with ThreadPoolExecutor(count) as pool:
        callers = [pool.submit(keep_calling) for _ in range(count)]
        try:
            yield
        finally:
            stop.set()
        tally["calls"] += sum(caller.result() for caller in callers)


def callers(jobs, tally):
    pools = ThreadpoolController().select(user_api="rowband")
    with other_callers(jobs, 5, tally):
        for _ in range(20):
            with pools.limit(limits=rng.choice([None, 1, 2, 3])):
                any_call(jobs)
            rb.release_memory()


def forks(jobs, tally):
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    with other_callers(jobs, 2, tally):
        for _ in range(10):
            time.sleep(rng.uniform(0, 0.01))
            if (child := os.fork()) == 0:
                status = 1
                try:
                    signal.alarm(HANG_SECONDS // 2)
                    for _ in range(3):
                        any_call(jobs)
                    status = 0
                except BaseException:
                    sys.excepthook(*sys.exc_info())
                finally:
                    os._exit(status)
            assert os.waitpid(child, 0)[1] == 0, "a child hung, crashed or got other bits"
            tally["forks"] += 1


def interrupts(jobs, tally):
    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    for job in jobs * 3:
        network = rng.choice([job.network, job.new_network()])
        try:
            armed = True
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, job.seconds))
            job.check(network)
            armed = False
        except KeyboardInterrupt:
            tally["interrupts"] += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        job.check(network)


def refused_requests(jobs, tally):
    """Each request of a first call in turn. failing_allocations.c must be preloaded."""
    countdown = ctypes.c_long.in_dll(LIBC, "requests_until_failure")
    for job in jobs:
        for request in itertools.count(1):
            network = job.new_network()
            rb.release_memory()
            countdown.value = request
            try:
                job.check(network)
            except MemoryError:
                assert countdown.value == 0
                tally["memory errors"] += 1
            refused, countdown.value = countdown.value == 0, 0
            job.check(network)
            if not refused:
                break


def full_address_space(jobs, tally):
    before = resource.getrlimit(resource.RLIMIT_AS)
    for job in jobs:
        rb.release_memory()
        room = rng.randrange(1 << 20, 8 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (resident_bytes("VmSize") + room, before[1]))
        try:
            job.check(job.network)
        except MemoryError:
            tally["memory errors"] += 1
        finally:
            resource.setrlimit(resource.RLIMIT_AS, before)
        job.check(job.network)


def holdings():
    class Heap(ctypes.Structure):
        """struct mallinfo2."""

        _fields_ = [("figures", ctypes.c_size_t * 10)]

    rb.release_memory()
    gc.collect()
    LIBC.malloc_trim(0)
    LIBC.mallinfo2.restype = Heap
    heap = LIBC.mallinfo2().figures
    return {
        "heap bytes": heap[4] + heap[7],  # mapped and in use
        "Python blocks": sys.getallocatedblocks(),
        "resident bytes": resident_bytes(),
        "threads": len(os.listdir("/proc/self/task")),
        "open files": len(os.listdir("/proc/self/fd")),
    }


def soak(trouble, seconds):
    """Caches fill in the first third of the time. Nothing may grow from then on."""
    faulthandler.enable()
    jobs, tally = make_jobs(), Counter()
    for job in jobs:  # workers start on demand, and only a lone caller gets all that it asks
        job.check(job.network)

    def rounds(seconds):
        end, held = time.monotonic() + seconds, []
        while len(held) < LEAST_ROUNDS or time.monotonic() < end:
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            trouble(jobs, tally)
            held.append(tuple(holdings().values()))
        return held

    settled, later = rounds(seconds / 3), rounds(seconds * 2 / 3)
    # A leak never goes away again, unlike a thread that is ending or a table that is resized.
    growth = {
        name: min(held[i] for held in later[-LEAST_ROUNDS:])
        - max(held[i] for held in settled[-LEAST_ROUNDS:])
        for i, name in enumerate(MOST_GROWTH)
    }
    print(f"{trouble.__name__}: {dict(tally)}; growth: {growth}")
    assert tally.total(), "the trouble never arose"
    assert all(growth[name] <= most for name, most in MOST_GROWTH.items()), "something leaks"
