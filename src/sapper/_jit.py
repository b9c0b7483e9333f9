"""Compile with numba, keeping the machine code on disk between runs."""

from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import Any

from numba import njit


def cached(*sources: str, **options: Any) -> Callable[[Any], Any]:
    """Like `njit`, for a function that calls compiled code in other files: `sources` are glob patterns for them.

    numba checks only a function's own file, and would go on running old code after the others had changed.
    """
    files = sorted(path for pattern in sources for path in Path(__file__).parent.glob(pattern))
    digest = sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]

    def compile_(function: Any) -> Any:
        function.__qualname__ += f"_{digest}"  # names the cache file
        return njit(cache=True, nogil=True, error_model="numpy", **options)(function)

    return compile_
