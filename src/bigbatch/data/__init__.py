"""Built-in datasets and readers for user files. No reader executes code from a file."""

from bigbatch.data.download import DataUnavailable, get_data_directory
from bigbatch.data.sources import BUILT_IN, load
from bigbatch.data.spec import DataSpec
from bigbatch.data.splits import Splits

__all__ = ["BUILT_IN", "DataSpec", "DataUnavailable", "Splits", "get_data_directory", "load"]
