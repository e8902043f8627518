"""The configuration keys that select a dataset and its reader options."""

from typing import Literal

from pydantic import Field

from bigbatch.core.spec import Names, Spec


class DataSpec(Spec):
    """The data keys of a `[task]` table."""

    data: str | None = Field(None, min_length=1)
    data_dir: str | None = None
    data_seed: int = 0
    train_size: int | None = Field(None, ge=1)
    test_size: int | None = Field(None, ge=1)

    # Keyword arguments of the readers. None selects the reader's default.
    test_data: str | None = None
    test_share: float | None = Field(None, gt=0, lt=1)
    kind: Literal["classification", "regression"] | None = None
    label: str | None = None
    ignore: Names | None = None
    categorical: Names | None = None
    standardize: bool | None = None
    drop_missing: bool | None = None
    decimal: Literal[".", ","] | None = None
    context: int | None = Field(None, ge=1)
    image_size: int | None = Field(None, ge=1, le=4096)
    workers: int | None = Field(None, ge=0, le=256)
