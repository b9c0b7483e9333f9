"""Type aliases shared by every package."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
#: An array of any library that follows the array API: NumPy's, or a torch tensor.
Tensor: TypeAlias = Any
