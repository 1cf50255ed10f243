"""Checks that reject a join whose metrics would describe the join instead of the method."""

import numpy as np

from epitool.errors import require
from epitool.genome import BoolArray, FloatArray
from epitool.genome.intervals import GlobalCoordinates, has_overlap
from epitool.genome.pairs import Pairs
from epitool.ingest.joins import TableJoin

# A thresholded list may omit most pairs, but then it retains many of the positives.
_MAX_FILLED_FRACTION = 0.9
# Of the pairs, those whose element is in the file while their gene is in none of its rows.
_MAX_UNKNOWN_GENE_FRACTION = 0.5
# Of the matched rows, those that repeat an element and a gene with another score.
_MAX_CONFLICTING_FRACTION = 0.05
_EXAMPLE_COUNT = 3
_FILL_REMEDY = "If the method does predict that these pairs are negative, set `fill`."


def _format_examples(names: set[str]) -> str:
    return ", ".join(map(repr, sorted(names)[:_EXAMPLE_COUNT]))


def _check_gene_names(join: TableJoin, is_missing: BoolArray, evaluated_count: int) -> None:
    keys = join.row_keys
    pairs = join.pairs
    has_genes = "promoter_name" in keys.names and "promoter_name" in pairs.names
    if not (has_genes and keys.enhancers and pairs.has_coordinates):
        return
    get_spans = GlobalCoordinates().get_spans
    genes = pairs.names["promoter_name"]
    row_genes = set(keys.names["promoter_name"])
    is_unknown = (
        is_missing
        & has_overlap(get_spans(pairs.enhancer.pair_intervals), get_spans(keys.enhancers))
        & np.array([gene not in row_genes for gene in genes])
    )
    require(
        is_unknown.sum() <= _MAX_UNKNOWN_GENE_FRACTION * evaluated_count,
        f"For {is_unknown.sum():,} of {evaluated_count:,} pairs of cell line {join.cell.name!r}, "
        f"{join.table.display_name} has the element but never names the gene. The pairs have "
        f"{_format_examples(set(genes[is_unknown]))}; the file has "
        f"{_format_examples(row_genes - set(genes) or row_genes)}. Use the same symbols or "
        f"Ensembl ids. {_FILL_REMEDY}",
        code="implausible_join",
    )


def check_filled_pairs(join: TableJoin, is_evaluated: BoolArray, is_missing: BoolArray) -> None:
    """Reject a join that leaves an implausible share of the evaluated pairs without a score."""
    _check_gene_names(join, is_missing, int(is_evaluated.sum()))
    is_positive = is_evaluated & (join.pairs.labels == 1)
    missing_positive_count = (is_missing & is_positive).sum()
    require(
        is_missing.sum() <= _MAX_FILLED_FRACTION * is_evaluated.sum()
        or missing_positive_count <= _MAX_FILLED_FRACTION * is_positive.sum(),
        f"{join.table.display_name} has no score for {is_missing.sum():,} of "
        f"{is_evaluated.sum():,} pairs of cell line {join.cell.name!r}, including "
        f"{missing_positive_count:,} of {is_positive.sum():,} positives. Check the cell line, the "
        f"assembly and the gene names. {_FILL_REMEDY}",
        code="implausible_join",
    )


def check_repeated_rows(join: TableJoin, values: FloatArray) -> None:
    """Reject rows that give one link several scores, as those of several cell types do."""
    keys = join.row_keys
    rows = join.matches.matched_rows
    rows = rows[~np.isnan(values[rows])]
    columns = [
        keys.names[field][rows] for field in ("promoter_name", "gene_id") if field in keys.names
    ]
    if keys.enhancers:
        anchors = Pairs.from_intervals(keys.enhancers, keys.promoters or keys.enhancers)
        columns.append(anchors.compute_hashes()[rows])
    else:
        columns.append(keys.names["enhancer_name"][rows])
    link_count = len(set(zip(*columns)))
    # Two genes with one start site repeat a link, but they are also two stored pairs.
    conflict_count = min(
        len(set(zip(*columns, values[rows]))) - link_count, join.matches.count_duplicate_rows()
    )
    require(
        conflict_count <= max(1, _MAX_CONFLICTING_FRACTION * len(rows)),
        f"In {join.table.display_name}, {conflict_count:,} of {len(rows):,} matched rows repeat an "
        "element and a gene with another score. If they are of several cell types or samples, "
        "name that column 'cell'. If they are replicates, set `aggregate`.",
        code="conflicting_scores",
    )
