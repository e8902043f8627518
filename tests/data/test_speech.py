import numpy as np
import pytest
import soundfile
import torch

from bigbatch import BigbatchError
from bigbatch.data import speech


def make_tone(frequency, sample_count, sample_rate=16_000):
    noise = np.random.default_rng(frequency).normal(size=sample_count)
    return 0.3 * np.sin(2 * np.pi * frequency * np.arange(sample_count) / sample_rate) + 0.01 * noise


def encode_sphere(samples):
    """Encode a SPHERE file with TIMIT's header, independently of the library that reads it."""
    header = (
        f"NIST_1A\n   1024\ndatabase_id -s5 TIMIT\nchannel_count -i 1\nsample_count -i {len(samples)}\n"
        "sample_rate -i 16000\nsample_n_bytes -i 2\nsample_byte_format -s2 01\nsample_sig_bits -i 16\nend_head\n"
    )
    return header.encode().ljust(1024) + (samples * 32767).astype("<i2").tobytes()


def write_timit(root, convert_case=str.upper, speaker_count=1):
    for speaker in "test/dr2/mabc0", *(f"train/dr1/f{index}" for index in range(speaker_count)):
        (root / convert_case(speaker)).mkdir(parents=True)
        for sentence in "sa1", "sx12":
            (root / convert_case(f"{speaker}/{sentence}.wav")).write_bytes(
                encode_sphere(np.append(make_tone(300, 1600), make_tone(3000, 1600)))
            )
            (root / convert_case(f"{speaker}/{sentence}.phn")).write_text("0 1600 h#\n1600 3200 sh\n")
    return root


def test_timit_frames_are_labeled_by_center_and_spliced(load_data, assert_same_splits, tmp_path):
    write_timit(tmp_path / "TIMIT")
    splits = load_data("timit", data_dir=str(tmp_path))
    x, y = splits.train.data
    assert (x.shape, len(splits.classes)) == ((18, 360), 61)  # 1 + (3200 - 400) // 160 frames, and no SA sentence
    assert [splits.classes[label] for label in y] == ["h#"] * 9 + ["sh"] * 9
    x = x.view(18, 9, 40)
    assert torch.equal(x[10, :, 0], x[6:15, 4, 0])
    assert torch.equal(x[0, 0], x[0, 4])
    torch.testing.assert_close(x[:, 4].mean(0), torch.zeros(40), atol=1e-4, rtol=0)
    assert_same_splits(splits, load_data(write_timit(tmp_path / "lower", str.lower)))


def test_timit_validates_on_whole_speakers(load_data, tmp_path):
    splits = load_data(write_timit(tmp_path, speaker_count=20))
    assert (splits.train.size, splits.validation.size) == (19 * 18, 18)


def test_log_mel_matches_numpy_reference():
    samples = make_tone(1000, 800)
    frame = (samples[160:560] - 0.97 * samples[159:559]) * np.hamming(400)
    power = np.abs(np.fft.rfft(frame, 512)) ** 2
    mels = 2595 * np.log10(1 + np.linspace(0, 8000, 257) / 700)
    edges = np.linspace(0, mels[-1], 42)
    expected = [np.log(power @ np.interp(mels, edges[band : band + 3], [0, 1, 0])) for band in range(40)]
    np.testing.assert_allclose(speech.compute_log_mel(torch.tensor(samples).float(), 16_000)[1], expected, atol=2e-3)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("SX12.PHN", b"0 1600 h#\n1600 3200 xx\n", "SX12.PHN.*line 2"),
        ("SX12.WAV", encode_sphere(make_tone(300, 3200))[:3000], "SX12.PHN.*WAV file has only"),
        ("SX12.WAV", b"not audio", "SX12.WAV cannot be read as audio"),
    ],
    ids=["phone", "truncated", "not_audio"],
)
def test_corrupt_recording_raises(load_data, tmp_path, name, content, message):
    (write_timit(tmp_path) / "TRAIN/DR1/F0" / name).write_bytes(content)
    with pytest.raises(BigbatchError, match=message):
        load_data(tmp_path)


@pytest.mark.parametrize("name", ["SX12.PHN", "SX12.WAV"])
def test_fuzzed_timit(load_data, fuzz_file, tmp_path, name):
    fuzz_file(write_timit(tmp_path) / "TRAIN/DR1/F0" / name, lambda: load_data(tmp_path), iterations=80)


def test_spoken_digits_split_by_take(fuzz_file, tmp_path):
    (recordings := tmp_path / "fsdd" / "recordings").mkdir(parents=True)
    for digit, take in (1, 4), (2, 5), (3, 10), (4, 49):
        soundfile.write(recordings / f"{digit}_ann_{take}.wav", make_tone(200 * digit, 800, 8000), 8000)
    splits = speech.load_spoken_digits(tmp_path, False)
    labels = [split.data[1].unique().tolist() for split in (splits.test, splits.validation, splits.train)]
    assert (labels, splits.train.data[0].shape) == ([[1], [2], [3, 4]], (16, 360))
    fuzz_file(recordings / "3_ann_10.wav", lambda: speech.load_spoken_digits(tmp_path, False), iterations=60)
