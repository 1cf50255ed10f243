"""Hi-C and Micro-C contact maps in .cool, .mcool and .hic files, read with hictkpy."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from epitool.errors import UserError, import_extra, require
from epitool.formats.files import SpooledFile, get_display_name
from epitool.genome import FloatArray, IndexArray

# In order of preference: ABC's choice, cooler's, the other matrix balancings, and coverage.
_NORMALIZATIONS = ("SCALE", "weight", "KR", "ICE", "VC", "VC_SQRT")
_QUERY_ROW_COUNT = 2000  # bins per query, which bounds the memory


class Pixels(NamedTuple):
    """Entries of a chromosome's upper triangle. Bins count from the chromosome's start."""

    rows: IndexArray
    columns: IndexArray
    counts: FloatArray


class ContactFile:
    """One resolution of a contact map. It is not thread-safe."""

    def __init__(self, path: Path, preferred_resolution: int) -> None:
        """Open the resolution that has the smallest ratio to `preferred_resolution`, in bases."""
        self.display_name = get_display_name(path)
        require(
            path.is_file() and not isinstance(path, SpooledFile),
            f"`contacts` must be a .cool, .mcool or .hic file, but {self.display_name} is not a "
            "regular file. Check the path.",
            code="file_not_found",
        )
        hictkpy = import_extra("hictkpy", "hic")
        with self._translate_errors():
            is_multiresolution = hictkpy.is_hic(path) or hictkpy.is_mcool_file(path)
            require(
                is_multiresolution or hictkpy.is_cooler(path),
                f"{self.display_name} is not a .cool, .mcool or .hic file, as `contacts` requires.",
                code="wrong_file_type",
            )
            resolution = None
            if is_multiresolution:
                resolutions = hictkpy.MultiResFile(path).resolutions()
                ratios = abs(np.log(resolutions / preferred_resolution))
                resolution = int(resolutions[np.argmin(ratios)])
            self._file: Any = hictkpy.File(path, resolution)
            self.resolution: int = self._file.resolution()
            self.lengths: dict[str, int] = self._file.chromosomes()
        require(
            self.resolution,
            f"{self.display_name} has bins of variable size. Provide a map with fixed bins.",
            code="unsupported_resolution",
        )
        bin_counts = [-(-length // self.resolution) for length in self.lengths.values()]
        ends = np.cumsum(bin_counts).tolist()
        self._bin_ranges = dict(zip(self.lengths, map(range, [0, *ends], ends)))
        self._weights: dict[str, FloatArray] = {}

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise UserError(
                f"Cannot read the contact map {self.display_name}: {error}", code="corrupt_file"
            ) from None

    def get_bin_count(self, contig: str) -> int:
        return len(self._bin_ranges[contig])

    def read_weights(self, contig: str) -> FloatArray | None:
        """Return the divisor of each bin's counts, NaN for a masked bin, or None if unbalanced."""
        bins = self._bin_ranges[contig]
        with self._translate_errors():
            for name in filter(self._file.has_normalization, _NORMALIZATIONS):
                if name not in self._weights:
                    self._weights[name] = self._file.weights(name, divisive=True)
                weights = self._weights[name][bins.start : bins.stop]
                # A balancing can fail to converge on single chromosomes.
                if (is_valid := np.isfinite(weights) & (weights > 0)).any():
                    return np.where(is_valid, weights, np.nan)
        return None

    def iter_pixels(self, contig: str) -> Iterator[Pixels]:
        """Yield each unbalanced count within the contig once, in batches."""
        length = self.lengths[contig]
        offset = self._bin_ranges[contig].start
        step = _QUERY_ROW_COUNT * self.resolution
        for start in range(0, length, step):
            with self._translate_errors():
                table = self._file.fetch(
                    f"{contig}\t{start}\t{min(start + step, length)}",
                    f"{contig}\t{start}\t{length}",
                    count_type="float",
                    query_type="BED",
                ).to_arrow()
            rows, columns, counts = (column.to_numpy() for column in table.columns)
            yield Pixels(rows.astype(np.int64) - offset, columns.astype(np.int64) - offset, counts)
