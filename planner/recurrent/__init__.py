"""Planning for recurrent networks, from their sizes alone."""

from rowband.planner.recurrent.geometry import Batch, Recurrence
from rowband.planner.recurrent.plan import RecurrentPlan, RecurrentRequest
from rowband.planner.recurrent.planning import plan_recurrence

__all__ = ["Batch", "Recurrence", "RecurrentPlan", "RecurrentRequest", "plan_recurrence"]
