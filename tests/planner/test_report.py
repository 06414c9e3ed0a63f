import json
import xml.etree.ElementTree as ElementTree

import pytest
from scaffold import conv, machine, squeeze_excite

import rowband as rb

HOSTILE = "<script>&\"'\n\x1b[2J\x00"


def test_a_layer_report_has_every_part():
    plan = conv(64, 64, activation="relu").plan((1, 64, 300, 400), machine=machine(cores=4))
    for part in (
        "1x64x300x400",
        "winograd",
        "relu",
        "band",
        "halo",
        "threads",
        "workspace",
        "predicted",
        "beat",
        "alternative",
    ):
        assert part in str(plan)


def test_the_dict_is_json_and_adds_up():
    plan = squeeze_excite().plan((2, 3, 200, 200))
    summary = plan.to_dict()
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary
    assert max(stage["workspace_bytes"] for stage in summary["stages"]) == plan.workspace_bytes
    seconds = sum(stage["predicted_seconds"] for stage in summary["stages"])
    assert seconds + plan._under.costs.call == pytest.approx(plan.predicted_seconds)
    assert "layer by layer" in str(plan)


def test_the_picture_shows_each_stage(tmp_path):
    plan = squeeze_excite().plan((3, 900, 700), memory_limit="8MiB")
    picture = plan.to_svg(tmp_path / "plan.svg")
    assert picture == plan._repr_svg_() == (tmp_path / "plan.svg").read_text(encoding="utf-8")
    words = " ".join(ElementTree.fromstring(picture).itertext())
    assert all(part in words for part in ("Stage 1", "Stage 3", "layer by layer", "conv_5"))


def test_names_stay_text():
    x = rb.Input(3, HOSTILE)
    plan = rb.Model(x, {HOSTILE: conv(3, 4, name=HOSTILE)(x)}).plan((3, 20, 20))
    tags = {
        element.tag.partition("}")[2] for element in ElementTree.fromstring(plan.to_svg()).iter()
    }
    assert tags == {"svg", "rect", "text"}
    assert all(line.isprintable() for line in str(plan).split("\n"))
    assert len(str(plan).split("\n")) == len(str(conv(3, 4).plan((3, 20, 20))).split("\n"))
