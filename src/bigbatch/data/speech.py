"""Frame classification datasets: TIMIT phones, and spoken digits as a freely available substitute.

Frames are 25 ms long with a 10 ms hop. Each has 40 standardized log mel energies, spliced with those of four frames
on each side: 360 features. Adjacent frames overlap, so the validation split consists of whole recordings.
"""

import io
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from bigbatch.core.datasets import TensorData
from bigbatch.core.errors import BigbatchError
from bigbatch.data.checks import wrap_read_errors
from bigbatch.data.download import DataUnavailable
from bigbatch.data.splits import Splits, make_class_names, split_train_test
from bigbatch.runtime.progress import show_progress

type Recording = tuple[Tensor, Tensor]  # frame features and frame labels

MEL_BANDS, CONTEXT_FRAMES = 40, 4
WINDOW_SECONDS, HOP_SECONDS = 0.025, 0.010
_PHONES = (
    "aa ae ah ao aw ax ax-h axr ay b bcl ch d dcl dh dx eh el em en eng epi er ey f g gcl h# hh hv ih ix iy jh k kcl "
    "l m n ng nx ow oy p pau pcl q r s sh t tcl th uh uw ux v w y z zh"
)
PHONES = tuple(_PHONES.split())
_DIGIT_FILE = re.compile(r"(\d)_.+_(\d+)\.wav")


def load_timit(directory: Path, download: bool) -> Splits:
    for name in "TIMIT", "timit":
        if (directory / name).is_dir():
            return read_timit(directory / name)
    raise DataUnavailable(
        f"{directory / 'TIMIT'} is missing, and TIMIT is licensed, so it cannot be downloaded. Put its TRAIN and TEST "
        'directories there, or use data = "spoken-digits" instead.'
    )


def read_timit(root: Path) -> Splits:
    """Read `{TRAIN,TEST}/DR*/SPEAKER/*.{WAV,PHN}` in either case, except the SA sentences common to all speakers."""
    files = {path.relative_to(root).as_posix().lower(): path for path in root.glob("*/*/*/[sS][iIxX]*")}
    wav_paths = {path: files.get(f"{key[:-4]}.wav") for key, path in sorted(files.items()) if key.endswith(".phn")}
    split_paths = {name: [path for path in wav_paths if path.parts[-4].lower() == name] for name in ("train", "test")}
    if not all(split_paths.values()):
        raise BigbatchError(f"{root} is not TIMIT. Expected TRAIN and TEST, with files like DR1/SPEAKER/SX1.PHN.")
    speakers = list(dict.fromkeys(path.parent for path in split_paths["train"]))
    if len(speakers) >= 20:
        held_out = {speakers[index] for index in split_train_test(root, len(speakers), 0.05, seed=0)["test"]}
        split_paths["validation"] = [path for path in split_paths["train"] if path.parent in held_out]
        split_paths["train"] = [path for path in split_paths["train"] if path.parent not in held_out]

    def read_recording(path: Path) -> Recording:
        if (wav_path := wav_paths[path]) is None:
            raise BigbatchError(f"{path} has no matching .WAV file. Restore the recording or remove this file.")
        samples, sample_rate = read_audio(wav_path)
        features = compute_log_mel(samples, sample_rate)
        return features, _read_phone_labels(path, len(features), len(samples), sample_rate)

    return _build_frame_splits(split_paths, read_recording, PHONES)


def _read_phone_labels(path: Path, frame_count: int, sample_count: int, sample_rate: int) -> Tensor:
    """Return the phone at each frame's center, from lines of `start end phone`; -1 where no line covers it."""
    window, hop = _get_window_and_hop(sample_rate)
    centers, labels = torch.arange(frame_count) * hop + window // 2, torch.full((frame_count,), -1)
    with wrap_read_errors(path, "TIMIT phones"):
        for line_number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1):
            if not line.strip():
                continue
            match = re.fullmatch(r"\s*([0-9]+)\s+([0-9]+)\s+(\S+)\s*", line.lower())
            if not match or match[3] not in PHONES or (start := int(match[1])) > (end := int(match[2])):
                raise ValueError(f"line {line_number}: expected 'start end phone', got {line!r}")
            if end > sample_count + window:
                raise ValueError(f"line {line_number} ends at sample {end}, but the .WAV file has only {sample_count}")
            labels[(centers >= start) & (centers < end)] = PHONES.index(match[3])
        if 2 * (labels >= 0).sum() < frame_count:
            raise ValueError("the labels cover less than half of the frames")
    return labels


def load_spoken_digits(directory: Path, download: bool) -> Splits:
    """Load the Free Spoken Digit Dataset. Takes 0 to 4 are the test split, and 5 to 9 the validation split."""
    recordings = directory / "fsdd" / "recordings"
    split_paths: dict[str, list[Path]] = {}
    for path in sorted(recordings.glob("*.wav")):
        if match := _DIGIT_FILE.fullmatch(path.name):
            split_paths.setdefault({0: "test", 1: "validation"}.get(int(match[2]) // 5, "train"), []).append(path)
    if not {"train", "test"} <= split_paths.keys():
        raise DataUnavailable(
            f"{recordings} is missing or incomplete. Get it with: "
            f"git clone https://github.com/Jakobovski/free-spoken-digit-dataset {recordings.parent}"
        )

    def read_recording(path: Path) -> Recording:
        features = compute_log_mel(*read_audio(path))
        return features, torch.full((len(features),), int(path.name[0]))

    return _build_frame_splits(split_paths, read_recording, make_class_names(10))


def _build_frame_splits(
    split_paths: Mapping[str, Sequence[Path]], read_recording: Callable[[Path], Recording], classes: tuple[str, ...]
) -> Splits:
    by_split: dict[str, list[Recording]] = {name: [] for name in split_paths}
    with show_progress("Reading speech", sum(map(len, split_paths.values()))) as advance:
        for name, paths in split_paths.items():
            for path in paths:
                by_split[name].append(read_recording(path))
                advance(1)
    std, mean = torch.std_mean(torch.cat([features for features, _ in by_split["train"]]), dim=0, correction=0)

    def splice_frames(recordings: list[Recording]) -> TensorData:
        features, labels = (torch.cat(tensors) for tensors in zip(*recordings, strict=True))
        indices = _get_context_indices(torch.tensor([len(tensors) for tensors, _ in recordings]))[labels >= 0]
        return TensorData((((features - mean) / std.clamp(min=1e-6))[indices].flatten(1), labels[labels >= 0]))

    return Splits.from_mapping(
        {name: splice_frames(recordings) for name, recordings in by_split.items()}, classes=classes
    )


def _get_context_indices(lengths: Tensor) -> Tensor:
    """Return each frame's context indices into the concatenated recordings, clamped to its own recording."""
    ends = lengths.cumsum(0)
    first, last = (edge.repeat_interleave(lengths)[:, None] for edge in (ends - lengths, ends - 1))
    return (torch.arange(len(first))[:, None] + torch.arange(-CONTEXT_FRAMES, CONTEXT_FRAMES + 1)).clamp(first, last)


def read_audio(path: Path) -> tuple[Tensor, int]:
    """Return the mono samples and the sample rate of a SPHERE or WAV file."""
    import soundfile

    with wrap_read_errors(path, "audio"):
        content = path.read_bytes()
        # libsndfile silently accepts truncated files.
        if content.startswith(b"RIFF") and int.from_bytes(content[4:8], "little") > len(content):
            raise ValueError("the file is shorter than its header declares")
        try:
            samples, sample_rate = soundfile.read(io.BytesIO(content), dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise ValueError(error.error_string) from None
        if not 4000 <= sample_rate <= 192_000 or len(samples) < _get_window_and_hop(sample_rate)[0]:
            raise ValueError(f"expected at least 25 ms at 4 to 192 kHz, got {len(samples)} samples at {sample_rate} Hz")
    return torch.from_numpy(samples).mean(1), sample_rate


def _get_window_and_hop(sample_rate: int) -> tuple[int, int]:
    return round(sample_rate * WINDOW_SECONDS), round(sample_rate * HOP_SECONDS)


def compute_log_mel(samples: Tensor, sample_rate: int) -> Tensor:
    """Return (frames, 40) log energies: pre-emphasis of 0.97, a Hamming window, then triangular mel filters."""
    window, hop = _get_window_and_hop(sample_rate)
    fft_size = max(512, 1 << (window - 1).bit_length())
    emphasized = torch.cat([samples[:1], samples[1:] - 0.97 * samples[:-1]])
    frames = emphasized.unfold(0, window, hop) * torch.hamming_window(window, periodic=False)
    spectrum = torch.fft.rfft(frames, fft_size)
    power = spectrum.real.square() + spectrum.imag.square()
    return (power @ _build_mel_filters(sample_rate, fft_size)).clamp(min=1e-10).log()


@cache
def _build_mel_filters(sample_rate: int, fft_size: int) -> Tensor:
    mels = 1127 * torch.log1p(torch.fft.rfftfreq(fft_size, 1 / sample_rate) / 700)
    spacing = mels[-1] / (MEL_BANDS + 1)
    return (1 - (mels[:, None] / spacing - torch.arange(1, MEL_BANDS + 1)).abs()).clamp(min=0)
