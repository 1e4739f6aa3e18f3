"""Timings against other libraries."""

import platform
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from cleanrl_utils.base.jobs import available_cores


def processor() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{name[1] if name else platform.machine()}, {available_cores()} cores"


def median_and_range(ratios: Sequence[float]) -> str:
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
