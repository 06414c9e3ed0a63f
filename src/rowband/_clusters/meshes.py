"""A model on several workers. One pipeline of images is cut into pieces; any other, by batch."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from rowband._calls.arrays import as_input
from rowband._calls.requests import (
    Options,
    chosen_precision,
    limit_bytes,
    scratch_folder,
    thread_ceiling,
)
from rowband._clusters.batches import Batching
from rowband._clusters.pieces import lazy_pieces
from rowband._dask.graphs import check_lazy, check_no_progress
from rowband._graph.passes.partition import Partition
from rowband._session.compiler import Signature
from rowband._session.given_plans import check_plan, signature_of
from rowband._session.session import Session
from rowband._session.sized import Sized
from rowband.machine.errors import GeometryError, UnsupportedError
from rowband.planner.plan import Plan, fit_parts
from rowband.planner.requests import Conditions
from rowband.planner.schedule.schedules import Schedule, explained_schedule
from rowband.planner.sharding.chunks import Sizes
from rowband.planner.sharding.pieces import Splitting
from rowband.planner.sharding.placement import Placement
from rowband.planner.sharding.segments import segments_of

_NEEDS_PIPELINE = "this needs a model that is one pipeline from images to images"
_BY_SEGMENTS = "a Dask call without this plan also splits rows and columns, between the pools"


def plan_on_mesh(
    session: Session,
    sized: Sized,
    signature: Signature,
    under: Conditions,
    streamed: bool,
    *mesh: Any,
) -> Plan:
    """`mesh` is its shape, and the mappings of the inputs and the outputs."""
    partition, pipeline, under = sized.partition, sized.partition.pipeline, under.on_any_disk()
    if pipeline is None:
        if mesh[1] is not None or mesh[2] is not None:
            raise UnsupportedError(_NEEDS_PIPELINE)
        return Batching(session, sized, signature, under.precision).plan(mesh[0], under, streamed)
    request = sized.request(pipeline, under, streamed)
    found = Splitting(pipeline.graph, sized.slots, request)
    placement = Placement(found, list(partition.inputs), list(partition.outputs), *mesh)
    (part,) = fit_parts(
        lambda *_: explained_schedule(found.network, placement.request), lambda _: "", [0], under
    )
    assert isinstance(part, Schedule)
    plan = sized.plan_of([dataclasses.replace(part, request=request)], [0], under)
    sharding = placement.sharding(part)
    if found.by_batch_only and segments_of(pipeline.graph, sized.slots, 1, under):
        sharding.notes.append(_BY_SEGMENTS)
    return dataclasses.replace(plan, sharding=sharding)


def lazy_call(
    operator: Any,
    session: Session,
    given: Sequence[Any],
    options: Options,
    grain: Sizes | None = None,
) -> list[Any] | None:
    """A lazy array for each output. With a `grain`, their chunks are multiples of it."""
    for array, name in zip(given, session.input_names, strict=True):
        check_lazy(array, name)
    arrays = list(map(as_input, given, session.input_names))
    signature = signature_of(arrays, options)
    partition, slots = session.compiler.at(signature)
    if grain is not None and not (isinstance(partition, Partition) and partition.pipeline):
        raise UnsupportedError(_NEEDS_PIPELINE)
    if not isinstance(partition, Partition):
        return None
    check_no_progress(options)
    sized, plan = Sized(partition, slots), options.plan
    threads, limit = thread_ceiling(options.threads), limit_bytes(options.memory_limit)
    scratch = scratch_folder(options.scratch) or (plan and plan._under.scratch)
    precision = plan.precision if plan else chosen_precision(options.precision)
    if partition.pipeline is None:
        if plan is not None:
            raise GeometryError("for this model, plan= cannot go with a Dask array; leave it out")
        batching = Batching(session, sized, signature, precision)
        return batching.lazy(operator, arrays, threads, limit, scratch)
    if plan is not None:
        check_plan(plan, sized)
        threads, limit = plan.threads, limit or plan._under.memory_limit
    options = Options(threads, limit, plan=plan, scratch=scratch, precision=precision)
    return lazy_pieces(operator, sized, signature, arrays, options, grain)
