"""A sample's contact map, normalized as ABC does: balanced, with rows that sum to about 1."""

import threading
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from epitool.errors import require
from epitool.formats.contact_maps import ContactFile
from epitool.genome import BoolArray, FloatArray, IndexArray, IntArray
from epitool.genome.assemblies import (
    infer_assembly_from_lengths,
    normalize_contig_name,
    resolve_assembly,
)
from epitool.genome.intervals import Intervals
from epitool.runtime.progress import log_info, log_warning
from epitool.sample.sample import Sample
from epitool.sample.validation.assembly_consistency import validate_shared_contigs

RESOLUTION = 5000  # of the maps that ABC's constants were fitted to
MAX_CONTACT_DISTANCE = 5_000_000
_MAX_RESOLUTION = 25_000
_MAX_UNMAPPED_FRACTION = 0.01  # of the peaks, without a warning
_MIN_READS_PER_BIN = 20  # in a sparser map, a single read is a strong contact
# Iterative correction (Imakaev et al. 2012), for a map without weights.
_MIN_RELATIVE_COVERAGE = 0.1  # of a bin, relative to the median; a lower one is masked
_BALANCE_TOLERANCE = 1e-3
_MAX_BALANCE_ITERATIONS = 200


@dataclass(frozen=True)
class _ContactBand:
    """The contacts of one chromosome near the diagonal."""

    values: FloatArray  # (bins, offsets): of bin i with bin i + offset; float32
    is_measured: BoolArray  # per bin


def _sum_rows(
    rows: IndexArray, columns: IndexArray, values: FloatArray, bin_count: int
) -> FloatArray:
    """Sum the rows of a symmetric matrix from its upper triangle."""
    mirrored = np.bincount(columns, values * (rows != columns), bin_count)
    return np.bincount(rows, values, bin_count) + mirrored


def compute_balancing_weights(band: FloatArray) -> FloatArray:
    """Return divisors that equalize the row sums of a band of counts, or NaN for a masked bin."""
    rows, offsets = np.nonzero(band)
    counts = band[rows, offsets]
    columns = rows + offsets
    coverage = _sum_rows(rows, columns, counts, len(band))
    is_valid = coverage >= _MIN_RELATIVE_COVERAGE * np.median(coverage[coverage > 0])
    factors = is_valid.astype(float)
    for _ in range(_MAX_BALANCE_ITERATIONS):
        sums = _sum_rows(rows, columns, counts * factors[rows] * factors[columns], len(band))
        is_valid = sums > 0
        if not is_valid.any():
            break
        errors = sums[is_valid] / sums[is_valid].mean()
        factors[is_valid] /= np.sqrt(errors)
        if errors.std() < _BALANCE_TOLERANCE:
            break
    return 1 / np.where(is_valid, factors, np.nan)


class ContactMap:
    """Chromosomes are read on first use, and the last two are kept."""

    def __init__(self, path: Path) -> None:
        self._file = ContactFile(path, RESOLUTION)
        resolution = self._file.resolution
        require(
            resolution <= _MAX_RESOLUTION,
            f"{self._file.display_name} has bins of {resolution:,} bases, and `contacts` requires "
            f"at most {_MAX_RESOLUTION:,}. Provide a map with bins of about {RESOLUTION:,}.",
            code="unsupported_resolution",
        )
        self._pool_size = max(RESOLUTION // resolution, 1)  # finer bins are summed
        self.resolution = resolution * self._pool_size
        self._contigs = {normalize_contig_name(name): name for name in self._file.lengths}
        self._lock = threading.Lock()
        self._reported_messages: set[str] = set()
        self._get_band = lru_cache(2)(self._read_band)
        log_info(
            f"{self._file.display_name}: read as a contact map with bins of {resolution:,} bases.",
            code="contact_resolution",
        )

    def validate_sample(self, sample: Sample) -> None:
        """Reject a map that has none of the sample's chromosomes, or another assembly."""
        name = self._file.display_name
        lengths = self._file.lengths
        assembly = infer_assembly_from_lengths(lengths)
        resolve_assembly({name: assembly, "the sample": sample.reference.assembly})
        if sample.candidate_peaks is None:
            return
        validate_shared_contigs(name, list(lengths), "the peaks", sample.candidate_contigs)
        peaks = sample.candidate_peaks.intervals
        unmapped = peaks[~peaks.is_on_chromosomes(lengths)]
        if len(unmapped) > _MAX_UNMAPPED_FRACTION * len(peaks):
            log_warning(
                f"{name} lacks the chromosomes of {len(unmapped):,} of {len(peaks):,} peaks, such "
                f"as {unmapped.chrom[0]}. Their pairs have no contact; ABC uses the power law.",
                code="unmapped_chromosomes",
            )

    def _log_once(self, message: str, code: str, is_warning: bool) -> None:
        if message not in self._reported_messages:
            self._reported_messages.add(message)
            log = log_warning if is_warning else log_info
            log(f"{self._file.display_name} {message}", code=code)

    def _accumulate_pixels(
        self, contig: str, weights: FloatArray | None
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the band, the row sums and the raw row sums. `weights` has the file's bins."""
        bin_count = -(-self._file.get_bin_count(contig) // self._pool_size)
        band = np.zeros((bin_count, MAX_CONTACT_DISTANCE // self.resolution + 2), np.float32)
        sums, raw_sums = np.zeros((2, bin_count))
        for rows, columns, counts in self._file.iter_pixels(contig):
            values = counts if weights is None else counts / weights[rows] / weights[columns]
            values = np.nan_to_num(values)
            rows = rows // self._pool_size
            columns = columns // self._pool_size
            sums += _sum_rows(rows, columns, values, bin_count)
            raw_sums += _sum_rows(rows, columns, counts, bin_count)
            is_near = columns - rows < band.shape[1]
            indices = (rows * band.shape[1] + columns - rows)[is_near]
            np.add.at(band.ravel(), indices, values[is_near].astype(np.float32))
        return band, sums, raw_sums

    def _read_band(self, chromosome: str) -> _ContactBand | None:
        """Return None if the map lacks the chromosome, or has too few reads on it."""
        contig = self._contigs.get(chromosome)
        if contig is None:
            return None
        weights = self._file.read_weights(contig)
        band, sums, raw_sums = self._accumulate_pixels(contig, weights)
        # A map of fractions was normalized before it was written, and does not show its depth.
        are_counts = (raw_sums % 1 == 0).all()
        if are_counts and (
            not raw_sums.any() or np.median(raw_sums[raw_sums > 0]) < _MIN_READS_PER_BIN
        ):
            self._log_once(
                f"has under {_MIN_READS_PER_BIN} reads per bin on {contig}, which is too sparse "
                "to use. Provide a deeper map, or one with larger bins.",
                "sparse_contacts",
                is_warning=True,
            )
            return None
        if weights is None:
            message = "has no balancing weights, so it is balanced by iterative correction."
            self._log_once(message, "contacts_balanced", is_warning=False)
            weights = compute_balancing_weights(band).repeat(self._pool_size)
            band, sums, _ = self._accumulate_pixels(contig, weights)
        if not sums.any():
            return None
        band *= RESOLUTION / self.resolution / sums[sums > 0].mean()
        # The diagonal is dominated by self-ligation, so ABC takes the larger adjacent contact.
        band[:, 0] = np.maximum(band[:, 1], np.append(0, band[:-1, 1]))
        return _ContactBand(band, sums > 0)

    def _look_up_contig(self, contig: str, first: IntArray, second: IntArray) -> FloatArray:
        contacts = np.full(len(first), np.nan)
        with self._lock:
            band = self._get_band(normalize_contig_name(contig))
        if band is None:
            return contacts
        rows = np.minimum(first, second) // self.resolution
        columns = np.maximum(first, second) // self.resolution
        bin_count, offset_count = band.values.shape
        is_measured = (columns < bin_count) & (columns - rows < offset_count)
        is_measured[is_measured] = (
            band.is_measured[rows[is_measured]] & band.is_measured[columns[is_measured]]
        )
        contacts[is_measured] = band.values[rows[is_measured], (columns - rows)[is_measured]]
        return contacts

    def look_up_contacts(self, sites: Intervals, positions: IntArray) -> FloatArray:
        """Return the contact of each site's start with a position on the same chromosome.

        It is NaN for a masked bin, an unusable chromosome, or a distance over 5 Mb.
        """
        contacts = np.full(len(sites), np.nan)
        # In order of appearance, so that the chromosome of the previous call is still cached.
        first_rows = np.sort(np.unique(sites.contig, return_index=True)[1])
        for contig in sites.contig[first_rows]:
            rows = sites.contig == contig
            contacts[rows] = self._look_up_contig(
                sites.contigs[contig], sites.start[rows], positions[rows]
            )
        return contacts
