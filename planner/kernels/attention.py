"""The attention kernel's windows, scratch memory and time."""

from rowband.machine.isa import Isa
from rowband.planner.integers import ceil_div, round_up
from rowband.planner.kernels.prices import Prices
from rowband.planner.kernels.specs import INTERLEAVED, StepSpec
from rowband.planner.kernels.steps import Effort, Method, Step


class Attention(Method):
    """Its windows have the size of the keys' and the stride of the queries'."""

    def __init__(self, spec: StepSpec, isa: Isa) -> None:
        Method.__init__(self, spec.kernel, spec, isa, INTERLEAVED, INTERLEAVED)
        self.hides_traffic, self.depth = True, spec.depth
        self._heads, self._panel = spec.groups, isa.registers // 8 * isa.lanes

    def period(self, step: Step, down: bool) -> int:
        return step.rows.stride if down else step.columns.stride

    def effort(self, step: Step, prices: Prices) -> Effort:
        effort, lanes, depth = Effort(), self.lanes, self.depth
        keys, width = step.rows.size * step.columns.size, step.channels // self._heads
        effort.sites, effort.panels, effort.block_sites = step.height * step.width, 1, 3 * lanes
        lines = max(keys, effort.block_sites) * round_up(max(depth, width), 16)
        packed = depth * round_up(keys, self._panel) + keys * round_up(width, self._panel)
        scores = effort.block_sites * (ceil_div(keys, 16) | 1) * 16
        effort.scratch_bytes = 4 * (lines + packed + scores)
        vectors, moved = ceil_div(keys, lanes), ceil_div(depth, lanes) + ceil_div(width, lanes)
        products = 1.1 * (vectors * depth + keys * ceil_div(width, lanes)) * prices.fma
        per_query = products + (vectors + 4) * prices.activation_vector
        per_query += 2 * moved * prices.move_vector
        effort.seconds = 1.0 * effort.sites * self._heads * per_query
        if step.lookup >= 0:  # then each call packs all the keys and values
            effort.call_seconds = 6.0 * keys * self._heads * moved * prices.move_vector
        return effort
