"""Stored runs: one content-addressed directory per run, holding its weights, result and measurements."""

from bigbatch.store.records import CurvePoint, Result, RunHeader
from bigbatch.store.run_directory import RunDirectory

__all__ = ["CurvePoint", "Result", "RunDirectory", "RunHeader"]
