"""Real models against ONNX Runtime, on real pictures. `make test-peers` runs these."""

import os

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from reference import assert_close
from scaffold import ROOT
from scipy import signal

import rowband as rb

pytestmark = pytest.mark.peers

SIZES = {
    "resnet18": [(1, 224, 224), (3, 160, 200)],
    "resnet50": [(1, 224, 224)],
    "srvgg": [(1, 45, 67)],
    "rrdb": [(2, 24, 32)],
    "unet": [(1, 64, 96), (2, 75, 101)],
    "bilinear unet": [(1, 75, 101)],
    "mobilenet": [(1, 224, 224), (2, 97, 130)],
    "crnn": [(1, 32, 256)],
}


class Pair:
    def __init__(self, path):
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        self.ours, self.theirs = rb.load(path), onnxruntime.InferenceSession(path)
        for side in ("get_inputs", "get_outputs"):
            ours, theirs = (getattr(each, side)() for each in (self.ours, self.theirs))
            assert [(p.name, p.type) for p in ours] == [(p.name, p.type) for p in theirs]

    def run(self, feed, their_feed=None):
        results = self.ours.run(None, feed), self.theirs.run(None, their_feed or feed)
        for ours, theirs in zip(*results, strict=True):
            assert_close(ours, theirs, 1e-3)
        return results


def as_batch(pictures):
    return np.float32([np.asarray(each) for each in pictures]).transpose(0, 3, 1, 2) / 127.5 - 1


def photograph(images, height, width):
    with Image.open(ROOT / "examples/astronaut.jpg") as picture:
        return as_batch(picture.rotate(20 * i).resize((width, height)) for i in range(images))


def writing(height, width, turned=False):
    picture = Image.new("RGB", (width, height), "white")
    for top in range(4, height - 40, 80):
        font = ImageFont.load_default(32)
        ImageDraw.Draw(picture).text((6, top), "Bands of 16 rows", "black", font)
    return picture.rotate(180 * turned)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", SIZES)
def test_torch_exports(name, dynamo):
    from zoo import exported

    pair = Pair(exported(name, dynamo))
    for size in SIZES[name]:
        x = photograph(*size)[:, : 1 if name == "crnn" else 3].copy()
        pair.run({"x": x})
    stages = pair.ours.plan(x.shape).to_dict()["stages"]
    assert name == "crnn" or not any("whole" in stage for stage in stages)


def published(name):
    import zoo

    return Pair(zoo.published(name))


def test_ocr_detection():
    pair = published("ocr detection")
    for size in ((320, 480), (96, 320)):
        (text,), _ = pair.run({"x": as_batch([writing(*size)])})
        assert 0.02 < (text > 0.5).mean() < 0.5


def test_ocr_recognition():
    pair = published("ocr recognition")
    letters = ["", *pair.theirs.get_modelmeta().custom_metadata_map["character"].splitlines(), " "]
    for images, width in ((1, 320), (3, 277)):
        (scores,), _ = pair.run({"x": as_batch([writing(48, width)] * images)})
        best = scores[-1].argmax(1)
        assert (
            "".join(letters[i] for i in best[np.diff(best, prepend=0) != 0]) == "Bands of 16 rows"
        )


def test_ocr_classifier():
    x = as_batch(writing(48, 192, turned) for turned in (False, True))
    (scores,), _ = published("ocr classifier").run({"x": x})
    assert scores.argmax(1).tolist() == [0, 1]


def voice(rate):
    """Synthetic: a second of near silence, and then vowels with a falling pitch."""
    sound = [np.zeros(rate)]
    for formants in [(730, 1090, 2440), (270, 2290, 3010), (570, 840, 2410), (530, 1840, 2480)] * 2:
        cycles = np.cumsum(np.linspace(150, 105, rate // 4)) / rate
        vowel = signal.lfilter([1], [1, -0.95], np.diff(np.floor(cycles), prepend=0))
        for formant in formants:
            pole = np.exp((-250 + 2j * np.pi * formant) / rate)
            vowel = signal.lfilter([1], [1, -2 * pole.real, abs(pole) ** 2], vowel)
        vowel = np.diff(vowel, prepend=0)
        sound.append(0.5 * vowel / abs(vowel).max() * np.hanning(len(vowel)) ** 0.5)
    sound = np.concatenate(sound)
    return np.float32(sound + np.random.default_rng(0).normal(0, 1e-3, len(sound)))


def chunks(rate):
    return np.lib.stride_tricks.sliding_window_view(voice(rate), rate * 36 // 1000)[
        :: rate * 32 // 1000
    ]


@pytest.mark.parametrize("images", [1, 2])
@pytest.mark.parametrize(
    ("name", "rate"), [("silero", 16000), ("silero", 8000), ("silero 16k", 16000)]
)
def test_silero_streamed(name, rate, images):
    pair, speech = published(name), []
    ours = theirs = np.zeros((2, images, 128), np.float32)
    for chunk in chunks(rate):
        feed = {"input": np.stack([chunk, chunk / 3][:images]), "sr": np.array(rate)}
        (chance, ours), (_, theirs) = pair.run(feed | {"state": ours}, feed | {"state": theirs})
        speech.append(chance[0, 0])
    assert max(speech[:25]) < 0.2 and max(speech[35:]) > 0.5


def test_silero_sequence():
    state = np.zeros((1, 1, 128), np.float32)
    published("silero sequence").run({"input": chunks(16000).copy(), "h": state, "c": state})
