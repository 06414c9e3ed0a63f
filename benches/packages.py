"""Programs as they are published, each with a stream of inputs that all differ."""

import contextlib
import io
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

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


def vowels(seconds: float) -> np.ndarray:
    """Bursts of a buzz with the pitch and the formants of a vowel, at 16 kHz."""
    t = np.arange(int(16000 * seconds)) / 16000
    phase = np.cumsum(120 + 30 * np.sin(3 * t + seconds)) * 2 * np.pi / 16000
    formants = np.array([600, 1200, 2500])[:, None] * (1 + 0.3 * np.sin([9 * t, 7 * t, 5 * t]))
    gains = (np.exp(-(((120 * n - formants) / 150) ** 2)).sum(0) for n in range(1, 26))
    buzz = sum(gain * np.sin(n * phase) for n, gain in enumerate(gains, 1))
    noise = 0.002 * np.random.default_rng(t.size).standard_normal(t.size)
    return (0.1 * buzz * (np.sin(1.3 * t) > 0) + noise).astype(np.float32)


def silero() -> Program:
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, clips = load_silero_vad(onnx=True), map(vowels, range(10, 41, 3))
    return lambda clip: get_speech_timestamps(clip, model), list(map(torch.tensor, clips))


def faster_whisper() -> Program:
    from faster_whisper.vad import get_speech_timestamps, get_vad_model

    get_vad_model()
    return get_speech_timestamps, list(map(vowels, range(10, 61, 3)))


def swift_f0() -> Program:
    from swift_f0 import SwiftF0

    detector, clips = SwiftF0(), list(map(vowels, np.arange(3, 12, 0.37)))
    return lambda clip: detector.detect(clip, 16000).confidence, clips


def basic_pitch() -> Program:
    logging.disable(logging.WARNING)  # of the runtimes that are not installed
    import soundfile
    from basic_pitch import ICASSP_2022_MODEL_PATH
    from basic_pitch.inference import Model, predict

    model, folder = Model(ICASSP_2022_MODEL_PATH), tempfile.TemporaryDirectory()
    for seconds in range(5, 16):
        soundfile.write(Path(folder.name, f"{seconds:02}.wav"), vowels(seconds), 22050)

    def notes(name: str) -> Any:
        with contextlib.redirect_stdout(io.StringIO()):
            return sorted(note[:3] for note in predict(Path(folder.name, name), model)[2])

    return notes, sorted(os.listdir(folder.name))


def voicefilter() -> Program:
    from voicefilter_lite import StreamingVoiceFilter

    voices = StreamingVoiceFilter()

    def filtered(clip: np.ndarray) -> np.ndarray:
        """Each clip has a speaker to enrol, and then comes hop by hop."""
        voices.set_enrollment(clip)
        hops = clip[: len(clip) - len(clip) % voices.hop_length].reshape(-1, voices.hop_length)
        return np.concatenate(list(map(voices.step, hops)))

    return filtered, list(map(vowels, np.arange(2, 5, 0.5)))


def magika() -> Program:
    from magika import Magika

    identify, files = Magika().identify_bytes, sorted(Path(np.__file__).parent.rglob("*.*"))
    files = [path for path in files if path.is_file() and 2000 < path.stat().st_size < 200_000]
    contents = [path.read_bytes() for path in files if path.suffix != ".pyc"][::5][:101]
    return lambda content: str(identify(content).output.label), contents


def nudenet() -> Program:
    from nudenet import NudeDetector
    from PIL import Image

    detector = NudeDetector()
    picture = np.array(Image.open(Path(__file__).parents[1] / "examples/astronaut.jpg"))[..., ::-1]
    crops = [picture[n : len(picture) - 2 * n, 3 * n :].copy() for n in range(41)]
    return lambda crop: [(found["class"], found["box"]) for found in detector.detect(crop)], crops


PROGRAMS = {
    "rapidocr-onnxruntime": rapidocr,
    "ddddocr": ddddocr,
    "silero-vad": silero,
    "piper-tts": piper,
    "magika": magika,
    "faster-whisper's VAD": faster_whisper,
    "swift-f0": swift_f0,
    "nudenet": nudenet,
    "basic-pitch": basic_pitch,
    "open-voicefilter-lite": voicefilter,
}
