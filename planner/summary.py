"""A schedule in JSON's types. The printed report and the picture are both made from this."""

from typing import Any

from rowband.planner.geometry import ceil_div
from rowband.planner.layouts import Layout
from rowband.planner.schedule import Schedule, ScheduledStep, Stage
from rowband.planner.sharding.mesh import mapping_of_split
from rowband.planner.steps import Step


def _fused(step: Step) -> list[str]:
    return ["residual"] * step.has_residual + ([step.activation.label] if step.activation else [])


def _algorithm(step: Step) -> str:
    if step.kernel in ("load", "relayout"):
        return f"{step.kernel} {step.layout}"
    if step.kernel == "elementwise":
        return step.mode or ("scale" if step.weights_node >= 0 or step.fill else "elementwise")
    return step.algorithm.replace("_", " ")


def _layer(stage: Stage, scheduled: ScheduledStep, passes: int) -> dict[str, Any]:
    step, buffer = scheduled.step, scheduled.buffer
    split = stage.layout.split
    if stage.layout.team > 1:
        split = "channels" if scheduled.by_channels else "rows"
    arriving = {stage.steps[operand.source].by_channels for operand in step.inputs}
    return {
        "name": step.name,
        "kind": step.kernel if step.kernel in ("load", "store", "relayout") else "layer",
        "shape": list(step.shape),
        "algorithm": _algorithm(step),
        "fused": _fused(step),
        "band_rows": buffer.band_rows,
        "halo_rows": scheduled.carried_rows,
        "columns": buffer.columns,
        "band_bytes": 4 * buffer.row_stride * buffer.band_rows,
        "halo_bytes": 4 * buffer.row_stride * buffer.ring_rows,
        "split": split,
        "repartition": bool(arriving - {scheduled.by_channels}),
        "recomputed": scheduled.recomputed,
        "predicted_seconds": scheduled.seconds * passes,
        "alternatives": [
            {"algorithm": algorithm, "seconds_per_image": seconds}
            for algorithm, seconds in step.alternatives
        ],
    }


def _layout(stage: Stage, layout: Layout) -> dict[str, Any]:
    rows, columns = stage.extent
    band_rows = layout.band_rows or layout.piece_rows
    return {
        "band_rows": band_rows,
        "bands": ceil_div(rows, band_rows),
        "strip_columns": layout.strip_columns,
        "strips": ceil_div(columns, layout.strip_columns),
        "piece_rows": layout.piece_rows,
        "threads": layout.threads,
        "shared_bands": layout.team > 1,
        "split": layout.split,
    }


def summarise_stages(schedule: Schedule, images: int) -> list[dict[str, Any]]:
    passes = ceil_div(images, schedule.pass_images)
    arguments = 1 + max(
        scheduled.array
        for stage in schedule.stages
        for scheduled in stage.steps
        if scheduled.step.kernel == "store" and scheduled.step.image < 0
    )
    stages = []
    for stage in schedule.stages:
        lanes, arrival, region = stage.layout.lanes, stage.arrival, stage.region
        stored = [
            schedule.stored[scheduled.array - arguments]
            for scheduled in stage.steps
            if scheduled.step.kernel == "store" and scheduled.array >= arguments
        ]
        stages.append(
            {
                "extent": list(stage.extent),
                **_layout(stage, stage.layout),
                "split": stage.split,
                "mapping": mapping_of_split(stage.split),
                "band_bytes": lanes * stage.lane.band_bytes,
                "halo_bytes": lanes * stage.lane.ring_bytes,
                "stored_bytes": stage.offset,
                "workspace_bytes": stage.offset
                + stage.size_bytes
                + (region.size_bytes if region else 0),
                "predicted_seconds": stage.seconds * passes,
                "region": [region.rows, region.columns] if region else None,
                "arrival": arrival._asdict() if arrival else None,
                "stores": [{"name": image.name, "bytes": image.size_bytes} for image in stored],
                "recomputes": [each.step.name for each in stage.steps if each.recomputed],
                "layers": [_layer(stage, scheduled, passes) for scheduled in stage.steps],
                "alternatives": [
                    {
                        **_layout(stage, other.layout),
                        "predicted_seconds": other.seconds * passes,
                        "workspace_bytes": stage.offset + other.size_bytes,
                    }
                    for other in stage.alternatives
                    if other.layout != stage.layout
                ],
            }
        )
    return stages
