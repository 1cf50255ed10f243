"""Completing a gene list: the start sites in promoter windows, and the names of transcripts."""

import re
from dataclasses import replace

import numpy as np

from epitool.formats.tables.finders import TRANSCRIPT_ID_PATTERN
from epitool.genome import IntArray
from epitool.genome.genes import Genes
from epitool.genome.intervals import Intervals, Peaks, find_overlaps
from epitool.runtime.progress import log_info, log_warning
from epitool.sample.builtin import BUILTIN_ASSEMBLIES, read_builtin_genes

_MIN_MATCHED_FRACTION = 0.05  # of the windows, which have a built-in start site at one offset
_SITE_TOLERANCE = 100  # bases between a transcript's start site and that of its built-in gene
_EDGE_MARGIN = 2  # a window that is all upstream may end just before its start site
_ROUND_OFFSET_STEP = 500  # windows extend a round number of bases upstream
_OPEN_RANGE = (-150, 50)  # a promoter's accessibility summit, relative to its start site
_MIN_Z_SCORE = 2.5  # of an offset's summit count over that of any distant offset


def _compute_offsets(windows: Intervals, strand: IntArray, positions: IntArray) -> IntArray:
    """Compute each position's distance from its window's 5' base."""
    return np.where(strand < 0, windows.end - 1 - positions, positions - windows.start)


def _apply_offsets(windows: Intervals, strand: IntArray, offsets: IntArray | int) -> IntArray:
    sites = np.where(strand < 0, windows.end - 1 - offsets, windows.start + offsets)
    # A window at a chromosome's start was clipped there, so measure it from its other end.
    width = int(np.median(windows.end - windows.start))
    is_clipped = (windows.start == 0) & (strand > 0) & (windows.end < width)
    sites = np.where(is_clipped, windows.end - width + offsets, sites)
    return np.where(strand == 0, windows.midpoint, np.maximum(sites, 0))


def _match_builtin_sites(
    windows: Intervals, strand: IntArray, assembly: str
) -> tuple[int, IntArray, IntArray]:
    """Find the offset at which most windows have a built-in start site.

    Return the count of those windows, and each window's offset and strand. A window without a
    strand gets that of its built-in gene.
    """
    genes = read_builtin_genes(assembly)
    rows, gene_rows = find_overlaps(windows.widen(_EDGE_MARGIN), genes.start_sites)
    is_compatible = strand[rows] * genes.strand[gene_rows] >= 0
    rows = rows[is_compatible]
    gene_rows = gene_rows[is_compatible]
    if not len(rows):
        return 0, strand, strand
    gene_strand = genes.strand[gene_rows]
    offsets = _compute_offsets(windows[rows], gene_strand, genes.site[gene_rows])
    # Tools differ by one base between the strands, so find a common mode and then each strand's.
    counts = np.bincount(offsets + _EDGE_MARGIN + 1, minlength=3)
    mode = np.convolve(counts, [1, 2, 1], "same").argmax() - _EDGE_MARGIN - 1
    is_match = abs(offsets - mode) <= 1
    strand = strand.copy()
    strand[rows[is_match]] = gene_strand[is_match]
    window_offsets = np.full(len(windows), mode)
    for sign in (1, -1):
        values, counts = np.unique(offsets[is_match & (gene_strand == sign)], return_counts=True)
        if len(values):
            window_offsets[strand == sign] = values[counts.argmax()]
    return len(np.unique(rows[is_match])), window_offsets, strand


def _infer_offset_from_summits(
    windows: Intervals, strand: IntArray, peaks: Peaks, width: int
) -> int | None:
    """Choose among round offsets the one with the most summits, unless the evidence is weak."""
    summits = replace(peaks.intervals, start=peaks.summit, end=peaks.summit + 1)
    rows, summit_rows = find_overlaps(windows.widen(-_OPEN_RANGE[0]), summits)
    offsets = np.sort(_compute_offsets(windows[rows], strand[rows], summits.start[summit_rows]))
    candidates = np.unique([*range(0, width - 1, _ROUND_OFFSET_STEP), width // 2, width - 1])
    counts = np.diff(np.searchsorted(offsets, candidates[:, None] + _OPEN_RANGE))[:, 0]
    best = counts.argmax()
    # Summits that only avoid the 5' end, as distal peaks do, must not favor another offset.
    is_distant = abs(candidates - candidates[best]) >= min(_ROUND_OFFSET_STEP, width // 2 - 1)
    is_distant[best] = False
    distant_count = counts[is_distant].max(initial=0)
    if counts[best] - distant_count < _MIN_Z_SCORE * np.sqrt(counts[best] + distant_count + 1):
        return None
    return int(candidates[best])


def locate_start_sites(
    windows: Intervals,
    strand: IntArray,
    display_name: str,
    upstream: int | None,
    peaks: Peaks | None = None,
) -> tuple[IntArray, IntArray] | None:
    """Return the start site and strand of each window, or None to use its 5' end or midpoint.

    `upstream` is the user's offset of the sites. `peaks` are those of accessibility.
    """
    if upstream is not None:
        return _apply_offsets(windows, strand, upstream), strand
    widths = windows.end - windows.start
    width = int(np.median(widths))
    match_count, offsets, matched_strand = max(
        (_match_builtin_sites(windows, strand, assembly) for assembly in BUILTIN_ASSEMBLIES),
        key=lambda match: match[0],
    )
    if match_count >= max(2, _MIN_MATCHED_FRACTION * len(windows)):
        evidence = f"the built-in genes, for {match_count:,} of them"
        strand = matched_strand
    elif strand.any() and len(windows) > 1 and np.mean(widths == width) > 0.5:
        evidence = "the peaks' summits"
        offset = _infer_offset_from_summits(windows, strand, peaks, width) if peaks else None
        if offset is None:
            log_warning(
                f"{display_name}: its rows are {width:,} bp wide, as promoter windows would be, "
                "but neither the built-in genes nor the peaks locate their start sites. Using the "
                '5\' ends. For other sites, pass `genes_format="upstream=BASES"`.',
                code="start_sites_unlocated",
            )
            return None
        offsets = np.full(len(windows), offset)
    else:
        return None
    if (offset := int(np.median(offsets))) <= 1:
        return None
    log_info(
        f"{display_name}: read as promoter windows whose start sites are {offset:,} bp from the "
        f"5' end, as shown by {evidence}.",
        code="start_sites_located",
    )
    return _apply_offsets(windows, strand, offsets), strand


def _match_builtin_names(genes: Genes, assembly: str) -> dict[int, str]:
    """Map gene indices to the symbol of the built-in gene with the nearest start site."""
    builtin = read_builtin_genes(assembly)
    site_rows, rows = find_overlaps(genes.start_sites.widen(_SITE_TOLERANCE), builtin.start_sites)
    gene_rows = genes.site_gene[site_rows]
    order = np.argsort(-abs(genes.site[site_rows] - builtin.site[rows]), kind="stable")
    order = order[(genes.strand[gene_rows] == builtin.strand[rows])[order]]
    return dict(zip(gene_rows[order].tolist(), builtin.symbol[rows[order]]))


def assign_builtin_symbols(genes: Genes, display_name: str) -> Genes:
    """Give the built-in symbols to genes that are named by transcript IDs only."""
    is_transcript_id = re.compile(TRANSCRIPT_ID_PATTERN).fullmatch
    if any(genes.gene_id[:20]) or not all(map(is_transcript_id, genes.symbol[:20])):
        return genes
    names = max((_match_builtin_names(genes, name) for name in BUILTIN_ASSEMBLIES), key=len)
    if len(names) < max(2, _MIN_MATCHED_FRACTION * len(genes)):
        return genes
    symbol = genes.symbol.copy()
    symbol[list(names)] = list(names.values())
    log_info(
        f"{display_name}: named {len(names):,} of its {len(genes):,} genes after the built-in "
        "genes that share their start sites.",
        code="genes_named",
    )
    return replace(genes, symbol=symbol)
