"""What this CPU can do, beyond what OpenVINO tells."""

import functools
import platform
from pathlib import Path

_INT8_DOT_PRODUCTS = {"avx_vnni", "avx512_vnni", "amx_int8"}


@functools.cache
def features() -> frozenset[str]:
    """Its instruction sets, as Linux names them. Empty on other systems."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return frozenset()
    listed = (line.partition(":")[2] for line in lines if line.startswith(("flags", "Features")))
    return frozenset(next(listed, "").split())


def may_lack_vnni() -> bool:
    """Whether it may be an x86 that sums each pair of int8 products in 16 bits."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return is_x86 and _INT8_DOT_PRODUCTS.isdisjoint(features())


def lacks_vnni() -> bool:
    return may_lack_vnni() and bool(features())
