"""CTCF sites: selection of the motif, the genome scan, and correction of reversed strands."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import xxhash

from epitool.errors import require
from epitool.formats.genomes import stream_genome
from epitool.formats.meme import read_motifs
from epitool.formats.peaks import is_ctcf_name
from epitool.genome import Array, DnaArray, FloatArray, IntArray
from epitool.genome.intervals import GlobalCoordinates, Intervals, MotifSites, Peaks
from epitool.genome.motifs import (
    KMER_LENGTH,
    Motif,
    MotifScoreMatrix,
    build_kmer_table,
    encode_kmers,
)
from epitool.runtime import parallel
from epitool.runtime.jit import kernel
from epitool.runtime.progress import Progress, log_info, log_warning
from epitool.sample.sample import ACCESSIBILITY, COHESIN, CTCF, Sample
from epitool.sample.tracks import ArrayCache

# MA0139.1 of JASPAR (https://jaspar.elixir.no, CC BY 4.0). The rows are A, C, G and T.
_COUNTS = np.array(
    [
        [87, 167, 281, 56, 8, 744, 40, 107, 851, 5, 333, 54, 12, 56, 104, 372, 82, 117, 402],
        [291, 145, 49, 800, 903, 13, 528, 433, 11, 0, 3, 12, 0, 8, 733, 13, 482, 322, 181],
        [76, 414, 449, 21, 0, 65, 334, 48, 32, 903, 566, 504, 890, 775, 5, 507, 307, 73, 266],
        [459, 187, 134, 36, 2, 91, 11, 324, 18, 3, 9, 341, 8, 71, 67, 17, 37, 396, 59],
    ]
)
BUILTIN_CTCF_MOTIF = Motif("MA0139.1", "CTCF", (_COUNTS / _COUNTS.sum(0)).T, site_count=913)
# Among JASPAR's vertebrate motifs, CTCF's have a similarity above 0.95, and other families' 0.6.
_MIN_SIMILARITY = 0.65
_MIN_SIMILARITY_WITHOUT_NAME = 0.9

# This gives about as many sites as the JASPAR list that the shipped models were trained with.
SCAN_P_VALUE = 5e-6
_SCAN_VERSION = 1
_SCAN_CHUNK_LENGTH = 2**18  # bases, so that a chunk's k-mers fit in the CPU cache
_CHUNKS_PER_BATCH = 64

_MAX_SUMMIT_DISTANCE = 100  # bases from a bound site
_MIN_SITE_GAP = 1_000
_MAX_SITE_GAP = 50_000
_TOP_SITE_FRACTION = 0.4  # of the sites by score, used where no peaks identify the bound ones
_MIN_Z_SCORE = 4.5
_MAX_DIVERGENCE_BIAS = 0.5  # genomes have 0.1 to 0.3, so a larger bias has another cause


def _compute_cosine_similarity(motif: Motif) -> float:
    """Return the cosine similarity with the built-in motif, at the best alignment."""
    query = motif.probabilities - 0.25
    reference = BUILTIN_CTCF_MOTIF.probabilities - 0.25
    products = np.sum(
        [np.correlate(query[:, base], reference[:, base], "full") for base in range(4)], axis=0
    )
    # Positions of a longer motif that lie outside the alignment do not count towards its norm.
    squared_norms = np.correlate((query**2).sum(1), np.ones(len(reference)), "full")
    return float(np.max(products / np.sqrt(np.maximum(squared_norms, 1e-9) * (reference**2).sum())))


def _compute_unstranded_similarity(motif: Motif) -> float:
    return max(map(_compute_cosine_similarity, (motif, motif.reverse_complement())))


def _read_ctcf_motifs(path: Path) -> list[Motif]:
    motifs = read_motifs(path)
    if len(motifs) == 1:
        return motifs
    matches = [motif for motif in motifs if is_ctcf_name(f"{motif.identifier} {motif.name}")]
    # Motif discovery tools and some databases number their motifs instead of naming them.
    matches = matches or [
        motif
        for motif in motifs
        if _compute_unstranded_similarity(motif) > _MIN_SIMILARITY_WITHOUT_NAME
    ]
    require(
        matches,
        f"{path} has no motif that is named CTCF or is similar to it. "
        "Omit `motifs` to use the built-in CTCF motif.",
        code="missing_ctcf_motif",
    )
    return matches


def load_ctcf_motif(path: Path | None) -> Motif:
    """Return the built-in motif, or a MEME file's most similar motif in the same orientation."""
    if path is None:
        return BUILTIN_CTCF_MOTIF
    motif = max(_read_ctcf_motifs(path), key=_compute_unstranded_similarity)
    if MotifScoreMatrix.from_motif(motif).tail_probabilities[-1] >= SCAN_P_VALUE:
        log_warning(
            f"{path}: motif {motif.identifier} is too short or too degenerate to reach the p-value "
            f"{SCAN_P_VALUE:g}; the built-in CTCF motif is used instead.",
            code="uninformative_motif",
        )
        return BUILTIN_CTCF_MOTIF
    similarity = _compute_unstranded_similarity(motif)
    if similarity < _MIN_SIMILARITY:
        log_warning(
            f"{path}: motif {motif.identifier} is unlike the CTCF motif (cosine similarity "
            f"{similarity:.2f}); it is used unchanged.",
            code="dissimilar_motif",
        )
    elif similarity > _compute_cosine_similarity(motif):
        log_info(
            f"{path}: motif {motif.identifier} is the reverse complement of "
            f"{BUILTIN_CTCF_MOTIF.identifier}; it was reverse-complemented.",
            code="motif_reversed",
        )
        return motif.reverse_complement()
    return motif


@dataclass(frozen=True)
class _SequenceChunk:
    contig_index: int
    start: int
    codes: DnaArray


@kernel
def _score_positions(kmers: IntArray, table: IntArray, scores: IntArray) -> None:
    """Write the motif's score at each position to `scores`. `table` is (segments, k-mers)."""
    scores[:] = 0
    for segment in range(len(table)):
        kmer_scores = table[segment]
        shifted_kmers = kmers[KMER_LENGTH * segment :]
        for position in range(len(scores)):
            scores[position] += kmer_scores[shifted_kmers[position]]


class _SiteFinder:
    def __init__(self, score_matrix: MotifScoreMatrix, p_value: float) -> None:
        self._width = len(score_matrix.matrix)
        self._threshold = score_matrix.get_score_threshold(p_value)
        table = build_kmer_table(score_matrix.strand_matrices, 2)
        self._strand_tables = np.ascontiguousarray(table.transpose(2, 0, 1))

    def find_sites(self, chunk: _SequenceChunk) -> IntArray:
        """Return (sites, 4) rows of contig index, start, strand and score, sorted by start."""
        kmers = encode_kmers(np.pad(chunk.codes, (0, KMER_LENGTH)))
        scores = np.empty((2, len(chunk.codes) - self._width + 1), np.int32)
        for table, strand_scores in zip(self._strand_tables, scores):
            _score_positions(kmers, table, strand_scores)
        is_reverse, offsets = np.divmod(np.flatnonzero(scores >= self._threshold), scores.shape[1])
        contig = np.full(len(offsets), chunk.contig_index)
        columns = [contig, chunk.start + offsets, 1 - 2 * is_reverse, scores[is_reverse, offsets]]
        return np.column_stack(columns)[np.argsort(offsets, kind="stable")]


def _iter_chunks(path: Path, width: int, lengths: dict[str, int]) -> Iterator[_SequenceChunk]:
    """Yield chunks such that each run of `width` bases is in exactly one. Fills `lengths`."""
    for record in stream_genome(path):
        if isinstance(record, str):
            contig = record
            lengths[contig] = 0
            codes = np.empty(0, np.uint8)
            continue
        codes = np.concatenate([codes[max(len(codes) - width + 1, 0) :], record])
        lengths[contig] += len(record)
        offset = lengths[contig] - len(codes)
        for starts in parallel.split_range(len(codes) - width + 1, _SCAN_CHUNK_LENGTH):
            bases = codes[starts.start : starts.stop + width - 1]
            yield _SequenceChunk(len(lengths) - 1, offset + starts.start, bases)


def scan_genome(path: Path, motif: Motif, p_value: float) -> dict[str, Array]:
    """Find a motif's sites in one pass and bounded memory.

    Returns the genome's `contigs` and `lengths`, and each site's `contig`, `start`, `strand` and
    `score`, which is -log10 of the p-value against a uniform background.
    """
    log_info(
        f"Scanning {path} for CTCF sites with the motif {motif.identifier}.", code="genome_scan"
    )
    score_matrix = MotifScoreMatrix.from_motif(motif)
    finder = _SiteFinder(score_matrix, p_value)
    lengths: dict[str, int] = {}
    chunks = _iter_chunks(path, len(score_matrix.matrix), lengths)
    progress = Progress("Scanning", None, "bases")
    site_blocks: list[IntArray] = [np.empty((0, 4), np.int64)]
    has_bases = False
    while batch := list(islice(chunks, _CHUNKS_PER_BATCH)):
        has_bases = has_bases or any(chunk.codes.any() for chunk in batch)
        site_blocks += parallel.map_parallel(finder.find_sites, batch)
        progress.advance(sum(len(chunk.codes) for chunk in batch))
    require(has_bases, f"{path} contains only N. Use an unmasked genome.", code="masked_genome")
    contig, start, strand, score = np.concatenate(site_blocks).T
    return {
        "contigs": np.array(list(lengths), object),
        "lengths": np.array(list(lengths.values()), np.int64),
        "contig": contig.astype(np.int32),
        "start": np.ascontiguousarray(start),
        "strand": strand.astype(np.int8),
        "score": -np.log10(score_matrix.get_p_values(score)),
    }


def find_motif_sites(
    genome: Path, motif: Motif, cache: ArrayCache
) -> tuple[MotifSites | None, dict[str, int]]:
    """Return the motif's sites in a genome, and the lengths of that genome's contigs."""
    digest = xxhash.xxh3_64_hexdigest(MotifScoreMatrix.from_motif(motif).matrix.tobytes())
    key = f"sites of motif {digest}, version {_SCAN_VERSION}"
    arrays = cache(key, [genome], lambda: scan_genome(genome, motif, SCAN_P_VALUE))
    contigs = tuple(arrays["contigs"].tolist())
    lengths = dict(zip(contigs, arrays["lengths"].tolist()))
    start = arrays["start"]
    if not len(start):
        log_warning(f"{genome} has no site of motif {motif.identifier}.", code="no_motif_sites")
        return None, lengths
    intervals = Intervals(contigs, arrays["contig"], start, start + len(motif.probabilities))
    return MotifSites(intervals, arrays["strand"], arrays["score"]), lengths


def _compute_summit_offsets(
    coordinates: GlobalCoordinates, positions: IntArray, peaks: Peaks
) -> FloatArray:
    """Return the offset from each site to the first summit within _MAX_SUMMIT_DISTANCE, or NaN."""
    summits = np.sort(coordinates.get_offsets(peaks.intervals) + peaks.summit)
    indices = np.searchsorted(summits, positions - _MAX_SUMMIT_DISTANCE)
    offsets = summits[np.minimum(indices, len(summits) - 1)] - positions
    return np.where(abs(offsets) <= _MAX_SUMMIT_DISTANCE, offsets, np.nan)


def _compute_sign_test(signs: Array) -> float:
    """Return the z-score of a sign test on values of 1, -1 and 0."""
    return float(signs.sum()) / math.sqrt(max(int(np.count_nonzero(signs)), 1))


def _compute_divergence_z_score(positions: IntArray, strands: IntArray) -> float:
    """Test whether adjacent sites on opposite strands are more often divergent than convergent."""
    order = np.argsort(positions, kind="stable")
    gaps = np.diff(positions[order])
    strands = strands[order].astype(int)
    is_informative = (strands[1:] != strands[:-1]) & (gaps > _MIN_SITE_GAP) & (gaps < _MAX_SITE_GAP)
    signs = strands[1:][is_informative]
    is_plausible = abs(signs.sum()) < _MAX_DIVERGENCE_BIAS * len(signs)
    return _compute_sign_test(signs) if is_plausible else 0.0


def _compute_orientation_z_score(sample: Sample, sites: MotifSites) -> float:
    """Return a z-score that is positive for JASPAR's orientation and negative for the reverse.

    Cohesin's summit is about 12 bases from CTCF's, on the side that the motif points to. Failing
    that, close sites on opposite strands are more often divergent than convergent.
    """
    coordinates = GlobalCoordinates()
    positions = coordinates.get_midpoints(sites.intervals)
    offsets = {}
    for role in (CTCF, COHESIN, ACCESSIBILITY):
        track = sample.find_track(role)
        if track is not None and track.peaks is not None:
            offsets[role] = _compute_summit_offsets(coordinates, positions, track.peaks)
    if CTCF in offsets and COHESIN in offsets:
        cohesin_shift = np.nan_to_num(offsets[COHESIN] - offsets[CTCF])
        z_score = _compute_sign_test(np.sign(cohesin_shift) * sites.strand)
        if abs(z_score) > _MIN_Z_SCORE:
            return z_score
    is_top_site = sites.score >= np.quantile(sites.score, 1 - _TOP_SITE_FRACTION)
    masks = [is_top_site, *map(np.isfinite, offsets.values())]
    z_scores = [_compute_divergence_z_score(positions[mask], sites.strand[mask]) for mask in masks]
    return max(z_scores, key=abs)


def correct_site_orientation(sample: Sample, source: str) -> Sample:
    """Swap the strands of CTCF sites that were called with the motif's reverse complement."""
    sites = sample.reference.ctcf_sites
    if sites is None or _compute_orientation_z_score(sample, sites) > -_MIN_Z_SCORE:
        return sample
    log_warning(
        f"The sites in {source} were called with the reverse complement of "
        f"{BUILTIN_CTCF_MOTIF.identifier}; their strands were swapped.",
        code="strands_swapped",
    )
    return sample.replace_reference(ctcf_sites=replace(sites, strand=-sites.strand))
