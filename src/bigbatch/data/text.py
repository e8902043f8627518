"""Plain text for next-character prediction."""

import unicodedata
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bigbatch.core.datasets import TensorData
from bigbatch.core.errors import BigbatchError
from bigbatch.data.checks import wrap_read_errors
from bigbatch.data.download import RemoteFile, fetch_file
from bigbatch.data.splits import Splits

CONTEXT = 64
SHAKESPEARE = RemoteFile(
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
    "sha256:86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
)


def load_shakespeare(directory: Path, download: bool, *, context: int = CONTEXT) -> Splits:
    path = fetch_file(SHAKESPEARE, directory / "tinyshakespeare.txt", download=download)
    return read_text(path, context=context)


def read_text(path: Path, *, test_data: str | None = None, test_share: float = 0.1, context: int = CONTEXT) -> Splits:
    """Cut into disjoint windows of `context` characters. Without `test_data`, the tail is the test split."""
    train = _read_normalized(path)
    if test_data is None:
        split_index = len(train) - round(len(train) * test_share)
        train, test = train[:split_index], train[split_index:]
    else:
        test = _read_normalized(Path(test_data))
    for source, name, text in (path, "train", train), (test_data or path, "test", test):
        if len(text) <= context:
            raise BigbatchError(
                f"{source} has a {name} split of {len(text):,} characters, too few for context = {context}. "
                "Use a longer text or a shorter context."
            )
    code_points = np.frombuffer((train + test).encode("utf-32-le"), "<u4")
    is_present = np.bincount(code_points) > 0
    train_ids, test_ids = torch.from_numpy((is_present.cumsum() - 1)[code_points]).split([len(train), len(test)])
    train_split, test_split = _make_windows(train_ids, context), _make_windows(test_ids, context)
    return Splits(train_split, test_split, kind="language", classes=tuple(map(chr, np.flatnonzero(is_present))))


def _read_normalized(path: Path) -> str:
    with wrap_read_errors(path, "text"):
        text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    if "\0" in text:  # UTF-16 without a byte-order mark decodes as UTF-8 too
        raise BigbatchError(f"{path} contains null bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text


def _make_windows(tokens: Tensor, context: int) -> TensorData:
    length = (len(tokens) - 1) // context * context
    return TensorData((tokens[:length].view(-1, context), tokens[1 : length + 1].view(-1, context)))
