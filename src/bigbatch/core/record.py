"""The base class of results."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator

from bigbatch.core.errors import BigbatchError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _as_array(value: Any) -> NDArray[Any]:
    return value if isinstance(value, np.ndarray) else np.asarray(value, dtype=float)


type Array = Annotated[NDArray[Any], PlainValidator(_as_array), PlainSerializer(np.ndarray.tolist, when_used="json")]


class Record(BaseModel):
    """An immutable, JSON-serializable result.

    JSON has no NaN or infinity, so they are written as the strings "NaN" and "Infinity".
    """

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON representation as plain Python values."""
        return dict(json.loads(self.model_dump_json()))

    # `report` imports the packages that define records, so these imports are deferred to avoid a cycle.

    def plot(self) -> "Figure":
        """The same as `bigbatch.plot(self)`."""
        from bigbatch.report import plot

        return plot(self)

    def save(self, path: str | Path) -> Path:
        """Write the result as one self-contained HTML page, or its main figure as a .png, .svg or .pdf file."""
        from bigbatch.report import save

        return save(self, path)

    def _repr_html_(self) -> str | None:
        from bigbatch.report import to_html

        try:
            return to_html(self)
        except BigbatchError:  # this record type has no report
            return None
