"""Measures the time and the memory that a live run's steps take, on the main rank."""

import mmap
import sys
from dataclasses import replace
from pathlib import Path

from grpo_guard.records import StepMetrics

_BYTES_A_GB = 2**30
_BETWEEN_STEPS = "other"  # the phase that holds evaluations and saves
_PROCESS_MEMORY = Path("/proc/self/statm")


class ResourceMeter:
    """Measures a step from counters that are kept anyway. It resets none, and never waits for the accelerator."""

    def measured(self, row: StepMetrics) -> StepMetrics:
        """The row with its time and memory. Memory that a loop of the user's own has given is kept."""
        seconds = row.step_seconds
        if row.seconds and (seconds is None or _BETWEEN_STEPS in row.seconds):
            seconds = round(sum(spent for phase, spent in row.seconds.items() if phase != _BETWEEN_STEPS), 6)
        return replace(
            row,
            step_seconds=seconds,
            memory_gb=_accelerator_gb() if row.memory_gb is None else row.memory_gb,
            host_memory_gb=_host_gb() if row.host_memory_gb is None else row.host_memory_gb,
        )


def _accelerator_gb() -> float | None:
    """What tensors hold between two steps. Unlike the allocator's cache, that stays level unless something leaks."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return None
    # torch.cuda.memory_allocated() would first flatten and sort all of these statistics.
    allocated = cuda.memory_stats_as_nested_dict().get("allocated_bytes", {}).get("all", {}).get("current")
    if not allocated:
        return None
    return round(float(allocated) / _BYTES_A_GB, 3)


def _host_gb() -> float | None:
    """This process's own resident memory. Mapped files are left out: a dataset's pages pile up as it is read."""
    try:
        with _PROCESS_MEMORY.open("rb", buffering=0) as file:
            _, resident, mapped, *_ = file.read(256).split()
    except OSError:  # only Linux has it
        return None
    return round((int(resident) - int(mapped)) * mmap.PAGESIZE / _BYTES_A_GB, 3)
