"""Schedules for calls. The sizes of a class share one, whose numbers are filled in for each.

No schedule changes a bit, so it does not matter which size a class's was made for.
"""

import math
from collections.abc import Hashable
from typing import Any

from rowband.machine.caching import LRU
from rowband.planner.costs import pace
from rowband.planner.kernels.algorithms import Network
from rowband.planner.kernels.networks import NetworkSpec
from rowband.planner.requests import Request
from rowband.planner.schedule.schedules import Schedule, best_schedule
from rowband.planner.schedule.search import Search

# A search takes about 60 µs for each step, on the machine of the default prices, and may save a
# tenth of the time. So it is repaid once runs have taken this long for each step.
_REPAYING_STEP_SECONDS = 600e-6
_LONG_RUN = 5  # times that, from which a size has a search of its own

_MOST_CLASSES = 32


class Loan:
    """A class's schedule, which is the borrower's alone until it is given back."""

    schedule: Schedule
    repaying_seconds: float  # that runs must take to repay a search for its size, if it had none

    def __init__(self, lender: "Classes", key: Hashable, steps: int, request: Request) -> None:
        self._lender, self._key = lender, key
        self._search_seconds = _REPAYING_STEP_SECONDS * pace(request.under.costs.region) * steps
        self._unpaid_seconds = self._search_seconds  # of the first search for the class

    def give_back(self) -> None:
        if not self.schedule.outcome.scratch_bytes:
            self._lender.keep(self._key, self)

    def take(self, schedule: Schedule) -> bool:
        """One that was not searched for, unless a search would be repaid."""
        seconds = schedule.outcome.seconds
        self.schedule, self.repaying_seconds = schedule, self._search_seconds
        self._unpaid_seconds -= seconds
        return self._unpaid_seconds > 0 and seconds < _LONG_RUN * self._search_seconds

    def search(self, search: Search) -> None:
        self.schedule, self.repaying_seconds = best_schedule(search), 0.0
        self._unpaid_seconds = math.inf


class Classes(LRU[Hashable, Loan]):
    """Of one network. A thread that finds its class on loan makes another schedule."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(_MOST_CLASSES)
        self.spec = spec

    def lend(self, slots: list[Any], request: Request, thorough: bool) -> Loan:
        """Unless it is to be `thorough`, it searches only when runs could repay that."""
        under, limit = request.under, request.under.limit_bytes
        work = min(request.images, under.threads + 1), under.threads, request.channels_last
        key = self.spec.size_class(slots), work, limit.bit_length()
        if (loan := self.pop(key, None)) is not None and not thorough:
            network, outcome = loan.schedule.network, loan.schedule.outcome
            fits = outcome.resize(network, slots, request.images) and outcome.size_bytes <= limit
            if fits and loan.take(Schedule(network, request, outcome)):
                return loan
        search = Search(network := Network(self.spec, slots), request)
        plain = None if loan or thorough else search.plain(limit)
        loan = loan or Loan(self, key, len(network.steps), request)
        if plain is None or not loan.take(Schedule(network, request, plain)):
            loan.search(search)
        return loan
