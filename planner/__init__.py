"""Pure Python on shapes: check geometry, then capacity, then choose how to run.

The planner sees no array data and no compiled code, so it can plan for a machine it is not on.
"""

from rowband.planner.costs import Costs
from rowband.planner.plan import Plan

__all__ = ["Costs", "Plan"]
