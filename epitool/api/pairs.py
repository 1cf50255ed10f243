"""pairs: candidate pairs from enhancers and promoters, labelled by loops if there are any."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from epitool import settings
from epitool.errors import require, require_choice
from epitool.evaluation import negative_sampling
from epitool.formats.files import FilePath, get_display_name
from epitool.formats.genes import parse_gene_format, read_promoters
from epitool.formats.loops import LoopFilter, read_loops
from epitool.formats.peaks import NamedIntervals, read_elements
from epitool.formats.rows import wrap_table_stream
from epitool.formats.tables.overrides import FormatOverride
from epitool.formats.tables.source import TableInput, to_table_path
from epitool.formats.tables.writer import build_coordinate_columns
from epitool.genome import BoolArray, IndexArray, IntArray
from epitool.genome.assemblies import get_contig_sort_key, infer_assembly_from_filename
from epitool.genome.intervals import GlobalCoordinates, Intervals, iter_range_indices
from epitool.runtime import parallel
from epitool.runtime.progress import log_info, log_warning
from epitool.sample.validation.assembly_consistency import (
    validate_assembly_consistency,
    validate_shared_contigs,
)
from epitool.sample.validation.inputs import ELEMENTS, InputProfile

_BATCH_ROWS = 250_000
_NO_INDICES = np.empty(0, np.int32)
_MAX_LISTED_CONTIGS = 5

type _PairIndices = tuple[IndexArray, IndexArray]  # each pair's enhancer and promoter


def _iter_candidates(
    enhancers: Intervals, promoters: Intervals, min_distance: int, max_distance: int
) -> Iterator[_PairIndices]:
    """Yield, in genomic order, the disjoint pairs whose midpoints are within the distance range."""
    coordinates = GlobalCoordinates()
    enhancer_start, enhancer_end = coordinates.get_spans(enhancers)
    promoter_start, promoter_end = coordinates.get_spans(promoters)
    enhancer_midpoint = coordinates.get_midpoints(enhancers)
    promoter_midpoint = coordinates.get_midpoints(promoters)
    enhancer_order = np.argsort(enhancer_midpoint, kind="stable")
    promoter_order = np.argsort(promoter_midpoint, kind="stable")
    queries = enhancer_midpoint[enhancer_order]
    range_starts = np.searchsorted(promoter_midpoint[promoter_order], queries - max_distance)
    range_ends = np.searchsorted(promoter_midpoint[promoter_order], queries + max_distance, "right")
    for enhancer_rank, promoter_rank in iter_range_indices(range_starts, range_ends, _BATCH_ROWS):
        enhancer = enhancer_order[enhancer_rank]
        promoter = promoter_order[promoter_rank]
        mask = abs(enhancer_midpoint[enhancer] - promoter_midpoint[promoter]) >= min_distance
        mask &= (enhancer_end[enhancer] <= promoter_start[promoter]) | (
            promoter_end[promoter] <= enhancer_start[enhancer]
        )
        yield enhancer[mask], promoter[mask]


def _validate_inputs(inputs: Sequence[tuple[FilePath, Intervals]]) -> None:
    """Check that the inputs, of which the first is the enhancers, share an assembly and contigs."""
    profiles = [
        InputProfile(
            get_display_name(path),
            ELEMENTS,
            intervals,
            filename_assembly=infer_assembly_from_filename(get_display_name(path)),
        )
        for path, intervals in inputs
    ]
    validate_assembly_consistency(profiles, {})
    for profile in profiles[1:]:
        validate_shared_contigs(profile.name, profile.contigs, "the enhancers", profiles[0].contigs)


def _collect_on_loop_chromosomes(
    candidates: Iterator[_PairIndices], enhancers: Intervals, loop_anchors: Sequence[Intervals]
) -> _PairIndices:
    """Collect the candidates on chromosomes with loops. Elsewhere no pair is a known negative."""
    first_anchors, second_anchors = loop_anchors
    coordinates = GlobalCoordinates()
    is_cis = coordinates.get_offsets(first_anchors) == coordinates.get_offsets(second_anchors)
    has_loops = enhancers.is_on_chromosomes(first_anchors[is_cis].get_chromosomes())
    batches = [(_NO_INDICES, _NO_INDICES)]
    retained_count = 0
    dropped_count = 0
    for enhancer, promoter in candidates:
        mask = has_loops[enhancer]
        batches.append((enhancer[mask].astype(np.int32), promoter[mask].astype(np.int32)))
        retained_count += int(mask.sum())
        dropped_count += int((~mask).sum())
        require(
            retained_count <= settings.MAX_ROWS,
            f"There are more than {settings.MAX_ROWS:,} candidates to label. "
            "Lower `max_distance`, or use fewer peaks.",
            code="limit_exceeded",
        )
    if dropped_count:
        contigs = sorted(enhancers[~has_loops].get_used_contigs(), key=get_contig_sort_key)
        suffix = ", ..." if len(contigs) > _MAX_LISTED_CONTIGS else ""
        log_info(
            f"Dropped {dropped_count:,} candidates on chromosomes without any loop: "
            f"{', '.join(contigs[:_MAX_LISTED_CONTIGS])}{suffix}.",
            code="chromosomes_without_loops",
        )
    enhancer, promoter = map(np.concatenate, zip(*batches))
    return enhancer, promoter


def _sample_pairs(
    indices: _PairIndices,
    label: IntArray,
    distance: IntArray,
    negatives: str,
    ratio: int,
    seed: int,
) -> BoolArray:
    """Select the positives, and `ratio` negatives for each by the method `negatives`."""
    rng = np.random.default_rng(seed)
    mask = (label == 1) | (negatives == "all")
    if negatives == "random":
        mask[negative_sampling.sample_uniformly(label, ratio, rng)] = True
    elif negatives == "distance":
        mask[negative_sampling.sample_by_distance(label, distance, ratio, rng)] = True
    elif negatives == "propensity":
        enhancer, promoter = indices
        rows = negative_sampling.sample_by_propensity(label, enhancer, promoter, ratio, rng)
        mask &= np.isin(enhancer, enhancer[rows]) | np.isin(promoter, promoter[rows])
        if dropped_count := int(label.sum() - mask.sum()):
            log_info(
                f"Dropped {dropped_count:,} positives: "
                "no negative balances either of their elements.",
                code="unbalanced_positives",
            )
        mask[rows] = True
    return mask


class _PairTableBuilder:
    """Builds tables of pairs from element indices, converting the names to Arrow only once."""

    def __init__(self, enhancers: NamedIntervals, promoters: NamedIntervals) -> None:
        self._enhancers = enhancers.intervals
        self._promoters = promoters.intervals
        names = {
            "enhancer_name": enhancers.name,
            "promoter_name": promoters.name,
            "gene_id": promoters.gene_id,
        }
        self._names = {
            column: pa.array(values, pa.string())
            for column, values in names.items()
            if values is not None
        }

    def build_table(
        self, enhancer: IndexArray, promoter: IndexArray, **extra_columns: Any
    ) -> pa.Table:
        columns = build_coordinate_columns(self._enhancers[enhancer], self._promoters[promoter])
        columns["promoter_chrom"] = columns["enhancer_chrom"]
        for column, values in self._names.items():
            columns[column] = values.take(enhancer if column == "enhancer_name" else promoter)
        return pa.table(columns | extra_columns)


@wrap_table_stream
def pairs(
    enhancers: TableInput,
    promoters: TableInput,
    *,
    min_distance: int = settings.MIN_DISTANCE,
    max_distance: int = settings.MAX_DISTANCE,
    promoter_flank: int = 0,
    loops: TableInput | None = None,
    loop_fdr: float | None = None,
    loop_score: float | None = None,
    loop_column: str | None = None,
    negatives: str | None = None,
    ratio: int | None = None,
    seed: int = 0,
    enhancers_format: str | None = None,
    promoters_format: str | None = None,
) -> Iterator[pa.Table]:
    """List every candidate pair or, with `loops`, the positives and a sample of the negatives.

    Parameters
    ----------
    enhancers : path or table
        Peaks, as BED, narrowPeak or a similar format.
    promoters : path or table
        Promoters as BED, or genes as GTF, GFF3 or BED.
    min_distance, max_distance : int
        The inclusive range of the distance between midpoints, in bases.
    promoter_flank : int
        The bases on each side of a gene's start site that form its promoter.
    loops : path or table, optional
        Loops that label the pairs, as BEDPE or from a loop caller.
    loop_fdr : float, optional
        A loop's maximum FDR, if the file has one. Default: 0.05.
    loop_score : float, optional
        A loop's minimum score. Default: 5 for CHiCAGO, else none.
    loop_column : str, optional
        The column of that score, or else of the FDR, by name or 1-based number.
    negatives : {"random", "all", "distance", "propensity"}, optional
        How negatives are sampled. Default: "random".
    ratio : int, optional
        The number of negatives per positive. Default: 20.
    seed : int
        The seed of the sampling.
    enhancers_format : str, optional
        The columns or origin of `enhancers`, such as "chrom=2 start=3 end=4 1-based". By default
        they are detected.
    promoters_format : str, optional
        Likewise for `promoters`, and what its rows are: "promoters", "genes" or "exons".

    Returns
    -------
    TableStream
        The pairs' 0-based, half-open coordinates and their names. With `loops`, also "label" and,
        unless the negatives are matched, "negative_rate".
    """
    enhancers = to_table_path(enhancers, "enhancers")
    promoters = to_table_path(promoters, "promoters")
    loops = to_table_path(loops, "loops")
    distances = {"min_distance": min_distance, "max_distance": max_distance}
    settings.check_ranges(
        {**distances, "promoter_flank": promoter_flank, "ratio": ratio, "seed": seed}
    )
    require(
        min_distance <= max_distance,
        f"`min_distance` ({min_distance:,}) exceeds `max_distance` ({max_distance:,}).",
        code="out_of_range",
    )
    loop_options = {
        "ratio": ratio,
        "negatives": negatives,
        "loop_fdr": loop_fdr,
        "loop_score": loop_score,
        "loop_column": loop_column,
    }
    for keyword, value in loop_options.items():
        require(
            loops or value is None,
            f"`{keyword}` requires `loops`, which gives the labels.",
            code="unused_option",
        )
    require(
        negatives != "all" or not ratio,
        '`negatives="all"` and `ratio` are mutually exclusive.',
        code="conflicting_options",
    )
    loop_filter = LoopFilter(loop_fdr, loop_score, loop_column)
    negatives = negatives or "random"
    require_choice("negatives", negatives, settings.NEGATIVE_SAMPLINGS)

    peaks = read_elements(
        enhancers, FormatOverride.parse(enhancers_format, "`enhancers_format`", ["peaks"], ["name"])
    )
    genes = read_promoters(
        promoters,
        promoter_flank,
        parse_gene_format(promoters_format, "promoters_format", has_upstream=False),
    )
    loop_anchors = read_loops(loops, loop_filter) if loops else None
    inputs = [(enhancers, peaks.intervals), (promoters, genes.intervals)]
    if loops and loop_anchors:
        inputs.append((loops, Intervals.concatenate(loop_anchors)))
    _validate_inputs(inputs)
    builder = _PairTableBuilder(peaks, genes)
    candidates = _iter_candidates(peaks.intervals, genes.intervals, min_distance, max_distance)
    if not (loops and loop_anchors):
        yield builder.build_table(_NO_INDICES, _NO_INDICES)
        yield from (builder.build_table(*indices) for indices in candidates)
        return

    enhancer, promoter = _collect_on_loop_chromosomes(candidates, peaks.intervals, loop_anchors)
    positive_ids = negative_sampling.find_pairs_in_loops(
        peaks.intervals, genes.intervals, loop_anchors
    )
    label = np.isin(
        enhancer.astype(np.int64) * len(genes.intervals) + promoter, positive_ids
    ).astype(np.int8)
    require(
        label.any(),
        f"No candidate overlaps both anchors of a loop in {get_display_name(loops)}. "
        "Check the assembly, `min_distance` and `max_distance`.",
        code="no_positives",
    )
    distance = abs(peaks.intervals.midpoint[enhancer] - genes.intervals.midpoint[promoter])
    ratio = ratio or settings.NEGATIVE_RATIO
    rows = np.flatnonzero(
        _sample_pairs((enhancer, promoter), label, distance, negatives, ratio, seed)
    )
    negative_count, positive_count = np.bincount(label[rows], minlength=2)
    require(
        positive_count,
        f"No negative can be matched to any positive by {negatives!r}. Change `negatives`.",
        code="no_matching_negatives",
    )
    log_info(
        f"Of {len(label):,} candidates, kept {positive_count:,} positives "
        f"and {negative_count:,} negatives."
    )
    columns = {"label": label[rows]}
    if negatives in ("distance", "propensity"):
        # Each negative has its own sampling probability, so no single rate corrects for it.
        log_warning(
            "Matched negatives suit a benchmark. For calibrated genome-wide scores, train with "
            '`negatives="random"`.',
            code="matched_negatives",
        )
    else:
        total_count = np.count_nonzero(label == 0)
        rate = negative_count / total_count if total_count else 1.0
        columns["negative_rate"] = np.full(len(rows), rate)
    for batch in parallel.split_range(len(rows), _BATCH_ROWS):
        extra_columns = {name: values[batch] for name, values in columns.items()}
        yield builder.build_table(enhancer[rows[batch]], promoter[rows[batch]], **extra_columns)
