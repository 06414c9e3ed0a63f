"""Options, help, statuses and messages, and the commands beside `run`."""

import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from commands import STREAMED, command, fails, levels, save_model, succeeds
from numpy.testing import assert_allclose, assert_array_equal
from onnx.helper import make_node
from PIL import Image
from scaffold import ROOT, machine, noise

import rowband as rb

PLAN = "plan same3.onnx --shape 1x3x480x640"


@pytest.fixture
def two_ways():
    nodes = [make_node("Sub", ["a", "b"], ["ab"]), make_node("Sub", ["b", "a"], ["ba"])]
    save_model("two.onnx", nodes, dict.fromkeys("ab", (1, 3, "h", "w")), ["ab", "ba"])
    np.save("a.npy", noise(1, 3, 50, 60))
    np.save("b.npy", noise(1, 3, 50, 60, seed=1))


@pytest.mark.parametrize("name", ["run", "plan", "machine", "calibrate"])
def test_the_manual_has_every_option_of_the_help(name):
    options = set(re.findall(r"^  (?:-\w(?: \w+)?, )?(--[a-z-]+)", succeeds(f"{name} -h"), re.M))
    pages = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert len(options) > 2 and name in succeeds("--help")
    assert not [option for option in options if option not in pages]


def test_the_module_is_the_command():
    line = [sys.executable, "-m", "rowband", "plan", "absent.onnx"]
    result = subprocess.run(line, capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert "absent.onnx" in result.stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "COMMAND"),
        ("run same3.onnx in.png", "--output"),
        ("run same3.onnx in.png -o out.gif", ".png"),
        ("run same3.onnx in.png -o out.jpg --depth 16", "JPEG has no"),
        ("run same3.onnx in.png -o out.png --threads 0", "at least 1"),
        ("run same3.onnx in.png -o out.png --memory-limit plenty", "256MiB"),
        ("run same3.onnx in.png -o out.png --range 1 1", "must differ"),
        ("run same3.onnx in.png -o out.png --std 1,0,1", "above 0"),
        ("run same3.onnx in.png -o a.png -o b.png", "NAME=FILE"),
        ("plan same3.onnx", "--shape"),
        ("plan same3.onnx --shape 1x3x8,000x8,000", "not a shape"),
        ("plan same3.onnx --shape z=1x3x8x8", "['x']"),
        (f"{PLAN} --svg same3.onnx", "overwrite"),
        (f"{PLAN} --svg plan.svg --json", "not allowed"),
    ],
)
def test_wrong_usage(line, words):
    fails(line, words, status=2)


def test_a_file_that_is_not_a_model():
    Path("text.onnx").write_text("not a model")
    fails("plan text.onnx --shape 1x3x8x8", "text.onnx")


def test_a_name_cannot_steer_the_terminal():
    outcome = command("run same3.onnx 'a\n\x1b[2Jb.png' -o out.png")
    assert outcome.status == 1 and outcome.err[:-1].isprintable()


def test_the_limit_that_an_error_suggests_works():
    np.save("in.npy", noise(3, 50, 60))
    line = "run same3.onnx in.npy -o out.npy --memory-limit"
    smallest = re.search(r"(\d+) bytes", command(f"{line} 1KiB").err)[1]
    succeeds(f"{line} {smallest}")


def test_progress_and_quiet():
    np.save("in.npy", noise(3, 50, 60))
    status, out, err = command("run same3.onnx in.npy -o out.npy --progress --quiet")
    assert (status, out) == (0, "")
    assert "  0%" in err and "100%" in err.split("\r")[-1] and err.endswith("\n")


@pytest.mark.parametrize("options", ["", STREAMED])
def test_several_inputs_and_outputs(two_ways, options):
    difference = np.load("a.npy") - np.load("b.npy")
    succeeds(f"run two.onnx a.npy --input b=b.npy -o ab.npy -o ba.npy {options}")
    assert_array_equal([np.load("ab.npy"), -np.load("ba.npy")], [difference] * 2)
    succeeds(f"run two.onnx b.npy --input a=a.npy -o ba=one.npy {options}")
    assert_array_equal(np.load("one.npy"), -difference)


def test_every_input_and_output_must_be_told_apart(two_ways):
    fails("run two.onnx a.npy -o ab=out.npy", "--input", status=2)
    fails("run two.onnx a.npy --input b=b.npy -o out.npy", "['ab', 'ba']", status=2)
    fails("run two.onnx a.npy --input b=b.npy -o out.npy -o ./out.npy", "twice", status=2)


@pytest.mark.parametrize("options", ["", "--memory-limit 1MiB"])
def test_a_classifier_gives_an_array_and_no_picture(options):
    nodes = [make_node("GlobalAveragePool", ["x"], ["m"]), make_node("Flatten", ["m"], ["y"])]
    save_model("mean.onnx", nodes, {"x": [1, 3, "h", "w"]})
    pixels = levels(300, 290, 3)
    Image.fromarray(pixels).save("in.png")
    succeeds(f"run mean.onnx in.png -o out.npy {options}")
    assert_allclose(np.load("out.npy"), [pixels.mean((0, 1)) / 255], rtol=1e-5)
    fails("run mean.onnx in.png -o out.png", "not a picture")


def test_a_model_that_declares_its_channels_last():
    nodes = [
        make_node("Transpose", ["x"], ["first"], perm=[0, 3, 1, 2]),
        make_node("Conv", ["first", "w"], ["mixed"]),
        make_node("Transpose", ["mixed"], ["y"], perm=[0, 2, 3, 1]),
    ]
    save_model("last.onnx", nodes, {"x": [1, "h", "w", 3]}, w=np.eye(3)[::-1, :, None, None])
    Image.fromarray(levels(20, 30, 3)).save("in.png")
    succeeds("run last.onnx in.png -o out.png")
    with Image.open("out.png") as result:
        assert_array_equal(result, levels(20, 30, 3)[..., ::-1])


def test_a_model_of_vectors():
    save_model("dense.onnx", [make_node("MatMul", ["x", "w"], ["y"])], {"x": [2, 5]}, w=noise(5, 4))
    np.save("in.npy", noise(2, 5))
    succeeds("run dense.onnx in.npy -o out.npy")
    assert_allclose(np.load("out.npy"), noise(2, 5) @ noise(5, 4), atol=1e-5)
    assert json.loads(succeeds("plan dense.onnx --json"))["output_shape"] == [2, 4]


def test_an_input_whose_values_decide_the_result_s_shape():
    node = make_node("Resize", ["x", "", "scales"], ["y"], mode="nearest")
    save_model("resize.onnx", [node], {"x": [1, 3, "h", "w"], "scales": [4]})
    Image.fromarray(levels(20, 30, 3)).save("in.png")
    np.save("scales.npy", np.array([1, 1, 3, 3], np.float32))
    succeeds("run resize.onnx in.png --input scales=scales.npy -o out.png")
    with Image.open("out.png") as result:
        assert_array_equal(result, levels(20, 30, 3).repeat(3, 0).repeat(3, 1))


@pytest.mark.parametrize("shape", ["1x3x480x640", "x=1,3,480,640", "'(1, 3, 480, 640)'"])
def test_plan_prints_the_library_s_plan(shape):
    machine(cores=8).save("other.json")
    plan = rb.load("same3.onnx").plan((1, 3, 480, 640), 4, "1MiB", "other.json")
    line = f"plan same3.onnx --shape {shape} --threads 4 --memory-limit 1MiB --machine other.json"
    assert succeeds(line) == f"{plan}\n"
    assert json.loads(succeeds(f"{line} --json")) == plan.to_dict()


def test_plan_draws():
    succeeds(f"{PLAN} --svg plan.svg")
    assert ElementTree.parse("plan.svg").getroot().tag.endswith("svg")


def test_a_saved_machine_and_saved_prices_are_planned_with():
    assert "cores" in succeeds("machine -o here.json --json")
    succeeds("calibrate --seconds 0.2 -o costs.json")
    profile = {**json.loads(Path("here.json").read_text()), "cores": 48, "memory_bytes": 64e9}
    Path("there.json").write_text(json.dumps(profile, indent=1), "utf-16", newline="\r\n")
    plan = json.loads(succeeds(f"{PLAN} --machine there.json --costs costs.json --json"))
    assert plan["machine"] == profile
    fails(f"{PLAN} --machine costs.json", "machine")
    fails(f"{PLAN} --costs absent.json", "absent.json")


def test_a_long_plan_folds_unless_it_is_asked_for_in_full():
    nodes = [make_node("Conv", [f"x{n}", "w"], [f"x{n + 1}"], pads=[1] * 4) for n in range(90)]
    save_model("deep.onnx", nodes, {"x0": [1, 8, 64, 64]}, ["x90"], w=noise(8, 8, 3, 3))
    folded, full = succeeds("plan deep.onnx"), succeeds("plan deep.onnx --full")
    assert len(folded.splitlines()) < 45 and "--full" in folded and "more" in folded
    assert all(f" x{n} " in full for n in range(1, 91))
    assert full == rb.load("deep.onnx").plan((1, 8, 64, 64)).report(full=True) + "\n"
