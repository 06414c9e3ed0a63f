"""Four programs as they are published, on rowband.ort and on ONNX Runtime.

Each runs in a process of its own, on a stream of inputs that all differ, after one to warm up.
They need: pip install rapidocr-onnxruntime ddddocr silero-vad piper-tts
"""

import argparse
import io
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from measuring import milliseconds, print_heading, print_row, verdict

# A function from an input to an answer, and the inputs.
Program = tuple[Callable[[Any], Any], list[Any]]

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
TEXT = (
    "the river runs past seven mills before it meets the sea and every morning small boats carry "
    "bread fruit and letters to the islands where people wait on the stone steps for news of town"
)
WORDS = TEXT.split()


def phrases(count: int, least: int, most: int, seed: int = 0) -> Iterator[str]:
    random = np.random.default_rng(seed)
    for _ in range(count):
        yield " ".join(random.choice(WORDS, random.integers(least, most + 1)))


def written(lines: list[str], size: int, margin: int) -> Any:
    from PIL import Image, ImageDraw, ImageFont

    font, text = ImageFont.load_default(size), "\n".join(lines)
    width = int(max(map(font.getlength, lines)))
    picture = Image.new("RGB", (width + 2 * margin, len(lines) * size * 2 + margin), "white")
    ImageDraw.Draw(picture).multiline_text((margin, margin), text, "black", font, spacing=size)
    return picture


def rapidocr() -> Program:
    from rapidocr_onnxruntime import RapidOCR

    engine = RapidOCR()
    pages = [written(list(phrases(9 + n % 5, 2, 7, n)), 22 + n, 30) for n in range(7)]
    return lambda page: [line[1] for line in engine(page)[0]], list(map(np.array, pages))


def ddddocr() -> Program:
    from ddddocr import DdddOcr

    files = []
    for number, phrase in enumerate(phrases(101, 1, 2)):
        written([phrase.replace(" ", "")], 24 + number % 9, 8).save(file := io.BytesIO(), "PNG")
        files.append(file.getvalue())
    return DdddOcr(show_ad=False).classification, files


def voice() -> Any:
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice

    paths = [hf_hub_download("rhasspy/piper-voices", VOICE + end) for end in ("", ".json")]
    return PiperVoice.load(*paths)


def spoken(speaker: Any, text: str) -> np.ndarray:
    """Without noise, so that the two runtimes can be compared. Its operators still run."""
    from piper import SynthesisConfig

    chunks = speaker.synthesize(text, SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0))
    return np.concatenate([chunk.audio_float_array for chunk in chunks])


def piper() -> Program:
    speaker = voice()
    return lambda text: spoken(speaker, text), [f"{phrase}." for phrase in phrases(25, 4, 18)]


def silero() -> Program:
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, random, clips = load_silero_vad(onnx=True), np.random.default_rng(0), []
    for seconds in range(10, 41, 3):
        # Bursts of a buzz with the pitch and the formants of a vowel.
        t = np.arange(16000 * seconds) / 16000
        phase = np.cumsum(120 + 30 * np.sin(3 * t + seconds)) * 2 * np.pi / 16000
        formants = np.array([600, 1200, 2500])[:, None] * (1 + 0.3 * np.sin([9 * t, 7 * t, 5 * t]))
        gains = (np.exp(-(((120 * n - formants) / 150) ** 2)).sum(0) for n in range(1, 26))
        buzz = sum(gain * np.sin(n * phase) for n, gain in enumerate(gains, 1))
        clip = 0.1 * buzz * (np.sin(1.3 * t) > 0) + 0.002 * random.standard_normal(t.size)
        clips.append(torch.tensor(clip, dtype=torch.float32))
    return lambda clip: get_speech_timestamps(clip, model), clips


PROGRAMS = {
    "rapidocr-onnxruntime": rapidocr,
    "ddddocr": ddddocr,
    "silero-vad": silero,
    "piper-tts": piper,
}


def measure(name: str, engine: str, path: str) -> None:
    if engine == "rowband":
        import rowband.ort

        rowband.ort.install()
    function, (first, *inputs) = PROGRAMS[name]()
    start = time.perf_counter()
    answers = [function(first)]
    warm = time.perf_counter()
    answers += map(function, inputs)
    with open(path, "wb") as file:
        pickle.dump((warm - start, (time.perf_counter() - warm) / len(inputs), answers), file)


def measured(name: str, engine: str) -> Any:
    with tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, __file__, "--measure", name, engine, file.name]
        subprocess.run(command, check=True, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"})
        return pickle.load(file)


def same(ours: Any, theirs: Any) -> bool:
    """Sound may differ by a thousandth of its range."""
    if isinstance(ours, np.ndarray):
        return ours.shape == theirs.shape and bool(abs(ours - theirs).max() < 2e-3)
    return bool(ours == theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the programs with this in their name")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(*options.measure)
    times = ["rowband (ms)", "ONNX Runtime (ms)", "speed", "first input (ms)"]
    print_heading("each new input", ["program", *times, "same answers", "target 1.0x"])
    for name in (name for name in PROGRAMS if options.only in name):
        ours, theirs = (measured(name, engine) for engine in ("rowband", "onnxruntime"))
        alike, count = sum(map(same, ours[2], theirs[2])), len(ours[2])
        first = f"{milliseconds(ours[0])} against {milliseconds(theirs[0])}"
        cells = milliseconds(ours[1]), milliseconds(theirs[1]), f"{theirs[1] / ours[1]:.2f}x", first
        met = verdict(ours[1] <= theirs[1] and alike == count)
        print_row([name, *cells, f"{alike} of {count}", met])


if __name__ == "__main__":
    main()
