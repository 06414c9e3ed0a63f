"""One input through the models: check everything, run, and only then put the outputs in place."""

import argparse
import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from rowband._calls.requests import SharedFolder, scratch_folder
from rowband._cli.conversion import Conversion
from rowband._cli.failures import UsageError
from rowband._cli.guards import Watch, check_not_held, check_not_nested, check_spared
from rowband._cli.inputs import make_feed, prepared_as_read
from rowband._cli.models import Loaded, call_keywords, last_step
from rowband._cli.network import planned_network
from rowband._cli.opening import further_paths, open_inputs
from rowband._cli.outputs import ArrayOutput, Output
from rowband._cli.pictures import PictureOutput
from rowband._cli.progress import Console, Progress
from rowband._cli.results import with_results
from rowband._cli.scales import MisjudgedError
from rowband._cli.settings import Settings
from rowband._cli.steps import scores_output
from rowband.engine.scratch import free_bytes
from rowband.io import Image, format_of, output_files
from rowband.machine.documents import identity
from rowband.machine.sizes import format_bytes

# Fills a target from a source in other processes: (network, source, target, progress).
Spread: TypeAlias = Callable[[Any, Any, Any, Progress], None]


class Order(NamedTuple):
    """What all the jobs of a command have in common."""

    models: Sequence[Loaded]
    options: argparse.Namespace
    settings: Settings
    spread: Spread | None
    may_replace_inputs: bool


def folder_of(path: str) -> str:
    """Its own, or for a dry run the nearest that exists."""
    folder = os.path.dirname(os.path.realpath(path))
    return folder if os.path.isdir(folder) else folder_of(folder)


def _check_apart(order: Order, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """On request an output may replace an input, since that happens last, and in one step."""
    options = order.options
    for index, path in enumerate(outputs):
        if identity(path) in map(identity, outputs[:index]):
            raise UsageError(f"{path} is given twice; name another file")
        check_not_nested(path, [*inputs, *outputs[:index]])
    written = [name for path in outputs for name in output_files(path)]
    check_spared(
        written, [path for each in order.models for path in each.files], "name another file"
    )
    if isinstance(options.page, int):
        check_spared(written, inputs, "its other pages would be lost, so name another file")
    if options.bands or options.series or options.level or options.region:
        check_spared(written, inputs, "the parts not used would be lost, so name another file")
    if not order.may_replace_inputs:
        advice = "name another place" + ", or give --overwrite" * (not options.overwrite)
        check_spared(written, inputs, advice)


def _check_shared(order: Order, source: Image, target: str) -> None:
    """Other processes can share only arrays that are stored in chunks."""
    if len(order.models[0].model.get_inputs()) > 1 or len(order.models[-1].model.get_outputs()) > 1:
        raise UsageError("a cluster runs models with one input and one output")
    if os.path.isfile(source.path) or source.metadata or format_of(target) != "zarr":
        raise UsageError("a cluster reads and writes plain zarr arrays, as in: in.zarr -o out.zarr")
    if order.settings.finishing.decides or order.settings.conversion.stretches:
        raise UsageError("a cluster takes no --labels, --threshold, --percentiles or --zscore")
    if order.options.patch or order.options.profile:
        raise UsageError("a cluster takes no --patch or --profile")


class Job:
    """Making it settles what is to be done, and writes nothing."""

    def __init__(
        self,
        order: Order,
        images: Mapping[str, Image],
        targets: Mapping[str, str],
        watch: Watch,
        close_images: Callable[[], object],
    ) -> None:
        self.order, self.targets, self._watch = order, targets, watch
        self._close_images = close_images
        (conversion, finishing, _), last = order.settings, order.models[-1]
        self._first = next(iter(images))
        ports = {port.name: port for port in order.models[0].model.get_inputs()}
        self.feeds = {}
        for name, image in images.items():
            own = conversion if name == self._first or image.metadata else Conversion()
            feed = make_feed(image, ports[name], own)
            self.feeds[name] = prepared_as_read(feed) if order.models[0].folds else feed
        planned, self._remarks = planned_network(order.models, self.feeds, order.options)
        names = [port.name for port in last.model.get_outputs()]
        wanted = [name for name in names if name in targets or scores_output(name) in targets]
        last_steps = {name: last_step(last, name) for name in wanted}
        self.planned, self._results = with_results(planned, last_steps, finishing)
        self._verdicts: dict[str, bool] = {}  # by path: whether the result proved to be a picture
        self.outputs = self._new_outputs()
        # The output's disk must have room anyway, where the system's for temporaries may be memory.
        self._keywords = call_keywords(order.options, folder_of(next(iter(targets.values()))))
        self.scratch: str | None = self._keywords["scratch"]
        self.plan = self.planned.plan(self._with_room(0))

    def _new_outputs(self) -> dict[str, Output]:
        (conversion, _, rendering), feed = self.order.settings, self.feeds[self._first]
        outputs = dict[str, Output]()
        for name, path in self.targets.items():
            result, own, is_picture = self._results[name], rendering, self._verdicts.get(path)
            if result.is_scores:
                plain: Any = {"has_own_range": False, "denormalise": False, "depth": None}
                own, is_picture = dataclasses.replace(own, **plain, drop_alpha=True), False
            said = path, result, feed, conversion, own
            if format_of(path, feed.picture.metadata if feed.picture else None) in ("npy", "zarr"):
                outputs[name] = ArrayOutput(*said)
            else:
                outputs[name] = PictureOutput(*said, is_picture=is_picture)
        return outputs

    def _free_bytes(self) -> int:
        return free_bytes(self.scratch) if self.scratch else 0

    def _with_room(self, taken_bytes: int) -> dict[str, Any]:
        """The keywords of a call, whose scratch leaves what the outputs have yet to take."""
        if self.scratch is None:
            return self._keywords
        disk = os.stat(self.scratch).st_dev
        beside = (o for o in self.outputs.values() if os.stat(folder_of(o.path)).st_dev == disk)
        size_bytes = sum(output.file_bytes + output.spool_bytes for output in beside)
        reserved_bytes = min(max(size_bytes - taken_bytes, 0), size_bytes)
        return {**self._keywords, "scratch": SharedFolder(self.scratch, reserved_bytes)}

    def announce(self, console: Console) -> None:
        """Before the work, which may be long and which this may show to be in vain."""
        notes = [note for feed in self.feeds.values() for note in feed.notes]
        for note in notes + [note for output in self.outputs.values() for note in output.notes]:
            console.say("warning", note)
        if not self.order.options.quiet:
            for remark in self._remarks:
                console.say("note", remark)

    def _write(self, console: Console) -> None:
        planned, feed, outputs = self.planned, self.feeds[self._first], self.outputs.values()
        if any(output.shows_outlines for output in outputs):
            feed = dataclasses.replace(feed, values=feed.bled)
        planned.feeds[self._first], free_before = feed, self._free_bytes()
        with contextlib.ExitStack() as files:
            arrays = {name: output.open(files) for name, output in self.outputs.items()}
            self.announce(console)
            if self.plan.scratch_bytes and not self.order.options.quiet:
                size = format_bytes(self.plan.scratch_bytes)
                console.say(
                    "note",
                    f"up to {size} that do not fit the limit go to scratch in {self.scratch}",
                )
            # Here a signal can end these passes, which it could not on a reader's thread.
            for each in self.feeds.values():
                if each.stretch:
                    each.stretch()
            if self.order.spread:
                (target,) = arrays.values()
                self.order.spread(planned.network, feed.values, target, console.progress())
            else:
                keywords = self._with_room(free_before - self._free_bytes())
                planned.profiles = [] if self.order.options.profile else None
                planned.fill(arrays, keywords, console.progress())
            notes = [note for output in outputs for note in output.review()]
            for output in outputs:
                output.target.finish()
            self._watch.check()
            self._close_images()  # since an output may replace one
        for note in notes:
            console.say("warning", note)
        for profile in planned.profiles or ():
            print(profile)

    def run(self, console: Console) -> str:
        """Returns a description of what was written."""
        while True:
            try:
                self._write(console)
                return ", ".join(map(str, self.outputs.values()))
            except MisjudgedError as error:
                self._verdicts[error.path] = error.is_picture
                self.outputs = self._new_outputs()


@contextlib.contextmanager
def opened_job(order: Order, source: Sequence[str], targets: Mapping[str, str]) -> Iterator[Job]:
    """`source` is INPUT's file, or one for each of its bands."""
    options, target = order.options, next(iter(targets.values()))
    ports = {port.name: port for port in order.models[0].model.get_inputs()}
    scratch = scratch_folder(call_keywords(options, folder_of(target))["scratch"])
    check_not_held(targets.values())
    with Watch() as watch, contextlib.ExitStack() as files:
        watch.add([*source, *further_paths(options, list(ports))[1].values()])
        images = open_inputs(source, ports, options, order.settings.finishing, scratch, files)
        watch.add(read := [path for image in images.values() for path in image.files])
        _check_apart(order, read, list(targets.values()))
        if order.spread:
            _check_shared(order, next(iter(images.values())), target)
        yield Job(order, images, targets, watch, files.close)
