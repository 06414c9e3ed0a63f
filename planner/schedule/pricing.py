"""The memory and the predicted time of one stage in one tiling.

Time is each step's arithmetic, scaled by the overlaps computed twice, plus the bytes that overflow
each cache, plus overheads. It is linear in the prices once each step's split is fixed.
"""

from rowband.planner.integers import ceil_div, round_up
from rowband.planner.kernels.prices import Prices, overflow
from rowband.planner.kernels.steps import Effort, Step
from rowband.planner.schedule.bands import Axis
from rowband.planner.schedule.buffers import TeamMemory, file_buffer_bytes
from rowband.planner.schedule.tilings import Tiling

# Around each meeting, with the lines that the hardware prefetches.
_SHARED_BYTES = 512

# A team waits for its slowest thread at every step, where teams even out over a whole piece.
_SLOWEST_OF_TEAM = 1.04

# Threads that run together share a clock and a memory, and end with the slowest.
_TOGETHER = 1.15

# Steps reuse one another's buffers. In a split by pixels, so many lines were last another thread's.
_FOREIGN_LINES = 0.25


def _ceil(number: float) -> int:
    whole = int(number)
    return whole + (whole < number)


class Setting:
    """What a stage's price depends on beside its own steps."""

    def __init__(self, prices: Prices, images: int, weight_bytes: int, array_bytes: float) -> None:
        self.prices = prices
        self.images = images  # in one pass
        self.weight_bytes = weight_bytes  # of the whole network
        self.array_bytes = array_bytes  # of all inputs and outputs


class StepModel:
    """What holds for a step of a stage in any tiling."""

    step: Step
    effort: Effort
    area: float  # its rows times its columns. A pixel here is a whole line.
    pixel_bytes: float
    pixel_seconds: float
    readers: int
    last_reader: int
    store: int  # the last of them that stores it, or -1
    readers_in_store: int  # those that could read it in a stored image
    read_in_place: bool  # by all its readers
    # The load or store whose array may serve as its rows, or -1. The engine then skips that copy,
    # if the array turns out to be float32 in the step's layout.
    backing: int
    is_skipped: bool  # it is such a copy
    buffered: bool
    slot: int


class Price:
    """For one pass. Lists have an entry for each step."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.step_seconds: list[float] = []
        self.by_channels: list[bool] = []
        # The shares of some working sets that overflow a cache: all that a team touches between
        # two bands of the same step, all the network's weights, and the bands.
        self.cycle_l2 = self.cycle_l3 = self.cold_l2 = self.cold_l3 = self.band_l3 = 0.0


class StageModel:
    def __init__(self, steps: list[Step], setting: Setting) -> None:
        self.steps, self.setting, self.prices = steps, setting, setting.prices
        self.rows, self.columns = Axis(steps, True), Axis(steps, False)
        self.models: list[StepModel] = []
        self.weight_bytes = self._slot_count = 0
        self._starts_grouped = self.calls_python = False
        self._model_steps()
        self._find_backings()
        self._measure_steps()
        self._share_slots()

    def resize(self) -> None:
        """To its network's new size."""
        for step in self.steps:
            step.take_sizes()
        self.rows.lay_tracks()
        self.columns.lay_tracks()
        self._measure_steps()

    def _measure_steps(self) -> None:
        self._scratch_bytes = 0
        self.array_bytes = 0.0  # that it loads and stores for one image
        for model in self.models:
            step, method = model.step, model.step.method
            model.effort = method.effort(step, self.prices)
            if model.is_skipped:
                model.effort.seconds = 0.0
            model.area = 1.0 * step.height * step.width
            model.pixel_bytes = 4 * method.lanes * step.vectors(method.planar, method.lanes)
            model.pixel_bytes /= model.area
            model.pixel_seconds = model.effort.seconds / model.area
            if method.is_load or method.is_store:
                self.array_bytes += 4 * step.elements
            if step.in_file:
                self._scratch_bytes = max(self._scratch_bytes, file_buffer_bytes(step))
            self._scratch_bytes = max(self._scratch_bytes, model.effort.scratch_bytes)

    def _model_steps(self) -> None:
        for index in range(len(self.steps)):
            step, model = self.steps[index], StepModel()
            method = step.method
            model.step, model.is_skipped = step, False
            model.readers, model.last_reader, model.read_in_place = 0, index, True
            model.backing, model.buffered = -1, not method.is_store
            model.store, model.readers_in_store = -1, 0
            self.models.append(model)
            for position in range(len(step.sources)):
                source = self.models[step.sources[position]]
                source.readers, source.last_reader = source.readers + 1, index
                if method.is_store:
                    source.store = index
                elif method.reads_stored(step, position):
                    source.readers_in_store += 1
                if source.step.is_stored and method.reads_stored(step, position):
                    continue
                if position or not method.reads_in_place(step):
                    source.read_in_place = False
            if method.is_convolution and not self.weight_bytes:
                self._starts_grouped = step.spec.groups > 1
            self.calls_python = self.calls_python or method.calls_python
            self.weight_bytes += method.weight_bytes

    def _may_share_store(self, model: StepModel) -> bool:
        """Whether its other readers can read it where it is stored."""
        is_kept = model.store >= 0 and self.steps[model.store].image >= 0
        others_can = model.readers == 1 + model.readers_in_store
        return is_kept and others_can and not model.step.method.planar

    def _find_backings(self) -> None:
        for index in range(len(self.models)):
            model = self.models[index]
            array = model if model.step.method.is_load else self.models[max(model.store, index)]
            if array.step.in_file:
                continue
            if model.step.method.is_load:
                model.backing = index if model.read_in_place else -1
            elif model.readers == 1 or self._may_share_store(model):
                model.backing = model.store
            if model.backing >= 0 and not array.step.method.transposes:
                array.is_skipped, model.buffered = True, False

    def _share_slots(self) -> None:
        """A band's slot passes to a later step once its last reader has run."""
        sizes: list[float] = []
        busy_until: list[int] = []
        for index in range(len(self.models)):
            model, best, growth, waste = self.models[index], -1, 0.0, 0.0
            size = 0.0 if model.step.method.is_store else model.pixel_bytes * model.area
            for slot in range(len(sizes)):
                until, held = busy_until[slot], sizes[slot]
                more = max(size - held, 0.0)
                # The least growth, then the least waste.
                if until < index and (
                    best < 0 or more < growth or (more == growth and held < waste)
                ):
                    best, growth, waste = slot, more, held
            if best < 0:
                best = len(sizes)
                sizes.append(0.0)
                busy_until.append(0)
            model.slot, sizes[best], busy_until[best] = best, max(waste, size), model.last_reader
        self._slot_count = len(sizes)

    def memory(self, tiling: Tiling) -> TeamMemory:
        memory = TeamMemory(len(self.steps))
        self.lay_out(memory, tiling)
        return memory

    def lay_out(self, memory: TeamMemory, tiling: Tiling) -> None:
        down, across = (
            self.rows.pieces(tiling.piece_rows),
            self.columns.pieces(tiling.strip_columns),
        )
        carries = self.rows.bands(tiling.band_rows) if tiling.band_rows else []
        for index in range(len(self.models)):
            model, buffer = self.models[index], memory.buffers[index]
            rows, columns = down[index], across[index]
            buffer.hold(model.step, columns.held)
            buffer.slot, buffer.band_rows, buffer.ring_rows = model.slot, rows.computed, 0
            if tiling.band_rows:
                carry = carries[index]
                buffer.band_rows = min(carry.fresh, rows.computed)
                buffer.ring_rows = min(carry.ring, rows.computed)
        memory.lay_out(self._slot_count, self._scratch_bytes, tiling.team_size)

    def _rounds(self, tiling: Tiling) -> float:
        """The time of all teams together, in whole images done by one."""
        height, width, images = self.rows.extent, self.columns.extent, self.setting.images
        pieces = ceil_div(height, tiling.piece_rows) * ceil_div(width, tiling.strip_columns)
        full = 1.0 * tiling.piece_rows * tiling.strip_columns / (1.0 * height * width)
        return min(ceil_div(images * pieces, tiling.teams) * full, 1.0 * images)

    def work_seconds(self, piece_rows: int, piece_columns: int) -> float:
        """The arithmetic of one image in pieces, with their overlaps, on one thread."""
        down, across, total = self.rows.pieces(piece_rows), self.columns.pieces(piece_columns), 0.0
        for index in range(len(self.models)):
            model, rows, columns = self.models[index], down[index], across[index]
            total += model.pixel_seconds * rows.total * columns.total
        return total

    def arithmetic_seconds(self, tiling: Tiling) -> float:
        """A lower bound of the price, and quick."""
        total = self.work_seconds(tiling.piece_rows, tiling.strip_columns)
        return total * self._rounds(tiling) / tiling.team_size

    def _array_seconds(self, step: Step, rows: float, columns: float) -> float:
        """One band's share of the array that a load or a store moves."""
        prices, row_bytes = self.prices, 4 * step.channels * columns * step.length
        if step.in_file:
            per_byte = prices.scratch_read_byte
            if step.method.is_store:
                per_byte = prices.scratch_write_byte
            return rows * (row_bytes * per_byte + prices.scratch_run)
        planar = step.method.planar_input if step.method.is_load else step.method.planar
        runs = (step.channels if planar else 1) * (rows if columns < step.width else 1.0)
        size = max(self.setting.array_bytes, 4 * step.elements)
        per_byte = prices.array_byte * overflow(size, prices.l2_bytes)
        per_byte += prices.memory_byte * overflow(size, prices.l3_bytes)
        return rows * row_bytes * per_byte + runs * prices.array_run

    def _cache_misses(self, tiling: Tiling, memory: TeamMemory) -> Price:
        price, l2, l3 = Price(), self.prices.l2_bytes, self.prices.l3_bytes
        buffers = 1.0 * memory.ring_bytes + memory.band_bytes
        touched = buffers / tiling.team_size + self.weight_bytes + memory.scratch_bytes
        price.cycle_l2 = overflow(touched, l2)
        price.cycle_l3 = overflow(buffers * tiling.teams + self.weight_bytes, l3)
        price.cold_l2 = max(price.cycle_l2, overflow(self.setting.weight_bytes, l2))
        price.cold_l3 = max(price.cycle_l3, overflow(self.setting.weight_bytes, l3))
        # Bands get about half of the last level: arrays and other cores stream through it.
        price.band_l3 = overflow(1.0 * memory.band_bytes * tiling.teams, l3 / 2)
        return price

    def _weight_seconds(
        self, effort: Effort, size: float, sites: float, calls: float, misses: Price
    ) -> float:
        """One call's passes over some of a step's weights. The first call finds them cold."""
        prices, passes = self.prices, _ceil(sites / effort.block_sites)
        block, cold = sites / passes, 1 / max(calls, 1.0)
        l2_miss = misses.cycle_l2 + (misses.cold_l2 - misses.cycle_l2) * cold
        l3_miss = misses.cycle_l3 + (misses.cold_l3 - misses.cycle_l3) * cold
        seconds = prices.weight_seconds(size, block, l2_miss, l3_miss)
        if passes > 1:
            l2_miss = overflow(size + effort.scratch_bytes, prices.l2_bytes)
            l3_miss = overflow(size, prices.l3_bytes)
            seconds += (passes - 1) * prices.weight_seconds(size, block, l2_miss, l3_miss)
        return seconds

    def _grouping_seconds(
        self, model: StepModel, rows: float, columns: float, shared: bool
    ) -> float:
        """What short bands add to a kernel that makes its rows in groups: part-filled groups and,
        where threads share planes, their edges."""
        height, group = model.step.height, model.step.method.row_group
        idle_rows = round_up(_ceil(rows), group) * (1.0 * height / round_up(height, group)) - rows
        edge = group * model.pixel_bytes if shared and model.backing >= 0 else 0.0
        per_column = max(idle_rows, 0.0) * model.pixel_seconds
        return columns * (per_column + edge * self.prices.repartition_byte / 4)

    def price(self, tiling: Tiling, memory: TeamMemory, splits: list[bool] | None) -> Price:
        """Unless `splits` says which go by channels, a team splits each convolution by pixels or by
        output channels, whichever is cheaper once a repartition of its input is counted; other
        steps keep the split that arrives. Loads split by pixels, or else by channels if a grouped
        convolution can keep that split."""
        price = self._price(tiling, memory, splits, False)
        if tiling.team_size > 1 and splits is None and self._starts_grouped:
            other = self._price(tiling, memory, None, True)
            return other if other.seconds < price.seconds else price
        return price

    def _price(
        self, tiling: Tiling, memory: TeamMemory, splits: list[bool] | None, loads_by_channels: bool
    ) -> Price:
        prices, team, price = self.prices, tiling.team_size, self._cache_misses(tiling, memory)
        down, across = (
            self.rows.pieces(tiling.piece_rows),
            self.columns.pieces(tiling.strip_columns),
        )
        pieces, rounds = ceil_div(self.rows.extent, tiling.piece_rows), self._rounds(tiling)
        ring_price = prices.hidden_byte * price.cycle_l2 + prices.memory_byte * price.cycle_l3
        overhead = prices.step + (prices.barrier if team > 1 else 0.0)
        wait = _SLOWEST_OF_TEAM if team > 1 else 1.0
        exchange = prices.repartition_byte * (team - 1) / team
        shares_planes = tiling.threads > 1 and tiling.split != "batch"
        made_bytes: list[float] = []
        for index in range(len(self.models)):
            model, buffer = self.models[index], memory.buffers[index]
            step, effort, high, wide = model.step, model.effort, down[index], across[index]
            method = step.method
            # From here on, quantities are those of one call: one band of one strip.
            per_piece = max(high.total / pieces / max(buffer.band_rows, 1), 1.0)
            bands = pieces * (1.0 * _ceil(per_piece) if per_piece < 16 else per_piece)
            strips = max(wide.total / max(wide.computed, 1), 1.0)
            rows, columns = high.total / bands, wide.total / strips
            calls, share = bands * strips * rounds, rows * columns / model.area
            made, read = rows * columns * model.pixel_bytes if model.buffered else 0.0, 0.0
            made_bytes.append(made)
            for source in step.sources:
                size = made_bytes[source]
                read += size
            touched = (made + read) / team + method.weight_bytes + effort.scratch_bytes
            per_byte = prices.hidden_byte if method.hides_traffic else prices.l3_byte
            per_byte *= overflow(touched, prices.l2_bytes)
            per_byte += prices.memory_byte * price.band_l3
            carried = min(1.0 * buffer.ring_rows, 2 * rows) * 4 * buffer.row_stride
            work = effort.seconds * share + effort.call_seconds
            work += (made + read) * per_byte + carried * ring_price
            if method.is_load or method.is_store or step.in_file:
                work += self._array_seconds(step, rows, columns)

            arriving = loads_by_channels if splits is None else splits[index]
            if step.sources:
                arriving = price.by_channels[step.sources[0]]
            first = last = False
            if splits is not None:
                first = last = splits[index]
            elif team > 1 and effort.panels > 1:
                first, last = (
                    arriving and not method.is_convolution,
                    arriving or method.is_convolution,
                )
            best, by_channels, sites = -1.0, False, max(effort.sites * share, 1.0)
            for channels in range(first, last + 1):
                units = effort.panels if channels else _ceil(sites)
                part = 1.0 * ceil_div(units, team) / units
                time = work * part * wait + overhead
                if channels and effort.block_sites and step.spec.groups == 1:
                    time += effort.input_seconds * share * (1 - part) + read * exchange
                elif channels != arriving:
                    time += read * exchange / team
                if not channels:
                    time += made * exchange * part * _FOREIGN_LINES
                if not channels and shares_planes and method.is_store and method.planar:
                    # Threads that write parts of a plane contend for the lines where they meet.
                    contended = step.channels * _SHARED_BYTES * prices.repartition_byte
                    time += contended / (1.0 if team > 1 else bands)
                if effort.block_sites:
                    size = method.weight_bytes * (part if channels else 1.0)
                    own_sites = sites if channels else sites * part
                    time += self._weight_seconds(effort, size, own_sites, calls, price)
                elif method.row_group and channels:
                    time += self._grouping_seconds(model, rows, columns, False) * part
                elif method.row_group:
                    shared = team > 1 or (tiling.split == "rows" and bands == pieces)
                    time += self._grouping_seconds(model, rows * part, columns, shared)
                if best < 0 or time < best:
                    best, by_channels = time, channels > 0
            best *= _TOGETHER if tiling.threads > 1 else 1.0
            price.step_seconds.append(best * calls)
            price.by_channels.append(by_channels)
            price.seconds += best * calls
        price.seconds += prices.wake if tiling.threads > 1 else 0.0
        return price
