"""DNA, intervals and pairs. Coordinates are 0-based and half-open everywhere."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]  # for code that is generic in dtype
type BoolArray = NDArray[np.bool_]
type IndexArray = NDArray[np.integer[Any]]  # row indices into another array
type IntArray = NDArray[np.integer[Any]]  # coordinates, counts, labels and folds
type FloatArray = NDArray[np.floating[Any]]
type StringArray = NDArray[Any]  # dtype object, str_ or StringDType
type DnaArray = NDArray[np.uint8]  # a byte per base, as `dna.encode` returns
