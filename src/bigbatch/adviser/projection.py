"""Projecting the measured time of two runs to more devices."""

from collections.abc import Iterator

from bigbatch.core.record import Record

_DEVICE_COUNTS = (2, 4, 8, 16, 32, 64)
_SECONDS_PER_HOUR = 3600


class RunTime(Record):
    """One run's time and cost on `devices` devices. Seconds are None where a device would get no example."""

    devices: int
    is_projection: bool
    baseline_seconds: float | None
    advised_seconds: float | None
    baseline_cost: float | None
    advised_cost: float | None


def project_run_times(
    batch_sizes: tuple[int, int], seconds: tuple[float, float], *, device_count: int, price_per_hour: float | None
) -> Iterator[RunTime]:
    """Yield the measurement on `device_count` devices, and then projections. Pairs are the baseline's and the advice's.

    A run's time is a fixed cost for each step plus a cost for each example, which the two runs together determine.
    Devices divide the second, and communication is free.
    """
    ratio = batch_sizes[1] / batch_sizes[0]
    step_seconds = (seconds[0] - seconds[1]) / (1 - 1 / ratio) if ratio != 1 else 0
    example_seconds = min(max(0, seconds[0] - step_seconds), *seconds)
    for devices in (device_count, *(count for count in _DEVICE_COUNTS if count > device_count)):
        times = [
            total - example_seconds * (1 - device_count / devices) if batch_size >= devices else None
            for batch_size, total in zip(batch_sizes, seconds, strict=True)
        ]
        costs = [time and price_per_hour and time / _SECONDS_PER_HOUR * devices * price_per_hour for time in times]
        yield RunTime(
            devices=devices,
            is_projection=devices != device_count,
            baseline_seconds=times[0],
            advised_seconds=times[1],
            baseline_cost=costs[0],
            advised_cost=costs[1],
        )
