"""Joining a user's table to stored pairs: exactly, or by gene and overlap."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from epitool.errors import UserError, require
from epitool.formats import pair_tables, predictions
from epitool.formats.files import FilePath, get_display_name, spool_to_file
from epitool.formats.fold_columns import find_fold_columns
from epitool.formats.links import ModelTag
from epitool.formats.tables.table import MISSING_VALUES, TextTable
from epitool.genome import BoolArray
from epitool.genome.assemblies import (
    infer_assembly_from_extents,
    infer_assembly_from_filename,
    resolve_assembly,
)
from epitool.genome.intervals import GlobalCoordinates, Intervals, Spans, has_overlap
from epitool.genome.pairs import Pairs
from epitool.ingest.matching import (
    CONTROL_SHIFT,
    JoinKeys,
    RowMatches,
    match_by_overlap,
    match_exactly,
    resolve_genes,
)
from epitool.runtime.progress import Progress, log_info
from epitool.sample.validation.assembly_consistency import warn_filename_assembly_ignored
from epitool.store.cells import CellLine, read_pairs
from epitool.store.records import CELLS
from epitool.store.store import Store

# A join must match this fraction of a cell line's pairs.
_MIN_MATCHED_FRACTION = 0.01
# A table of pairs is joined by overlap if that scores this further fraction of the pairs.
_MIN_RECOVERED_FRACTION = 0.01


@dataclass(frozen=True)
class TableJoin:
    """A table's rows for one cell line, matched to its stored pairs."""

    cell: CellLine
    pairs: Pairs
    table: TextTable  # only the rows that can match
    row_count: int  # all of the file's rows for this cell line
    matches: RowMatches
    is_overlap_join: bool
    is_link_list: bool  # the table omits the pairs that its method predicts to be negative
    row_keys: JoinKeys
    fold_table: TextTable | None = None  # every row, if the file has a fold or train/test column
    source_cell_name: str | None = None  # the cell line's name in a file of several
    model_tags: tuple[ModelTag, ...] = ()  # of epitool's own output

    def get_column_name(self, field: str) -> str:
        return self.table.get_column_name(field)

    def get_cell_mask(self, table: TextTable) -> BoolArray:
        if not self.source_cell_name:
            return np.ones(len(table), bool)
        return pair_tables.find_cell_masks(table)[self.source_cell_name]


@dataclass(frozen=True)
class _ScanResult:
    """The rows and statistics that one pass over a file retains."""

    table: TextTable  # the rows whose element overlaps a stored or a control element
    fold_table: TextTable | None
    row_count: int
    cell_row_counts: dict[str, int]
    extents: dict[str, int]  # the largest end coordinate on each contig


def _parse_keys(table: TextTable, pairs: Pairs) -> JoinKeys:
    fields = (*pair_tables.NAME_FIELDS, "link_name")
    names = {field: table.parse_strings(field) for field in fields if field in table}
    if gene_candidates := predictions.parse_gene_candidates(table):
        names["promoter_name"] = resolve_genes(gene_candidates, pairs)
    if "enhancer_start" not in table:
        return JoinKeys(None, None, names)
    return JoinKeys(table.parse_intervals("enhancer_"), predictions.parse_promoters(table), names)


def _build_pair_keys(pairs: Pairs, table: TextTable) -> JoinKeys:
    keys = JoinKeys.from_pairs(pairs)
    if "link_name" not in table:
        return keys
    names = pairs.get_text_column("enhancer_name") + "|" + pairs.get_text_column("promoter_name")
    return replace(keys, names={**keys.names, "link_name": names})


def _match_rows(
    table: TextTable, row_keys: JoinKeys, pair_keys: JoinKeys, method: str | None
) -> tuple[RowMatches | None, bool]:
    """Return the matches, and whether they are by overlap (the default if the elements differ)."""
    if method == "overlap":
        return match_by_overlap(row_keys, pair_keys), True
    if "enhancer_start" in table and "promoter_start" not in table:
        exact = match_by_overlap(row_keys, pair_keys, identical=True)
    else:
        exact = match_exactly(row_keys, pair_keys)
    if method == "exact" or (exact and exact.is_matched.all()):
        return exact, False
    overlapping = match_by_overlap(row_keys, pair_keys)
    if not exact or not overlapping:
        return exact or overlapping, bool(overlapping)
    # Only a row without an identical pair shows that the elements differ.
    is_inexact = np.ones(len(table))
    is_inexact[exact.matched_rows] = 0
    is_recovered = ~exact.is_matched & (overlapping.aggregate(is_inexact, "max") == 1)
    min_fraction = 0 if predictions.has_method_elements(table) else _MIN_RECOVERED_FRACTION
    if is_recovered.mean() <= min_fraction or (min_fraction and find_fold_columns(table)):
        return exact, False
    return overlapping, True


def _join_cell(
    cell: CellLine, pairs: Pairs, table: TextTable, row_count: int, method: str | None
) -> TableJoin:
    row_keys = _parse_keys(table, pairs)
    pair_keys = _build_pair_keys(pairs, table)
    matches, is_overlap_join = _match_rows(table, row_keys, pair_keys, method)
    if not matches:
        raise UserError(
            f"Cannot join {table.display_name} to cell line {cell.name!r}: "
            "they have no genes, coordinates or names in common.",
            code="no_join_keys",
        )
    match_count = int(matches.is_matched.sum())
    cause = (
        f"{table.display_name} matches only {match_count:,} of the {len(pairs):,} pairs "
        f"of cell line {cell.name!r}"
    )
    remedy = "Check `cells` and the assembly"
    if not is_overlap_join:
        remedy += ', and that starts are 0-based. If the elements differ, use `join="overlap"`'
    is_sufficient = match_count >= _MIN_MATCHED_FRACTION * len(pairs)
    require(is_sufficient, f"{cause}. {remedy}.", code="too_few_matches")
    if is_overlap_join and 2 * match_count < len(pairs):
        control = match_by_overlap(row_keys, pair_keys.to_shifted_control())
        control_count = int(control.is_matched.sum()) if control else 0
        require(
            match_count > 2 * control_count,
            f"{cause} ({control_count:,} expected by chance). {remedy}.",
            code="matches_at_chance",
        )
    is_link_list = predictions.is_positives_only(table) or (
        is_overlap_join and (method == "overlap" or predictions.has_method_elements(table))
    )
    return TableJoin(
        cell, pairs, table, row_count, matches, is_overlap_join, is_link_list, row_keys
    )


def _check_assembly(cell: CellLine, pairs: Pairs, table: TextTable, assembly: str | None) -> None:
    """Reject a table of another `assembly`, unless it has most stored pairs' exact coordinates."""
    if assembly in (None, cell.record.assembly) or not cell.record.assembly:
        return
    if len(table) and "enhancer_start" in table and pairs.has_coordinates:
        row_keys = _parse_keys(table, pairs)
        pair_keys = JoinKeys.from_pairs(pairs)
        if "promoter_start" in table:
            exact = match_exactly(replace(row_keys, names={}), pair_keys)
        else:
            exact = match_by_overlap(row_keys, pair_keys, identical=True)
        if exact and exact.is_matched.mean() > 0.5:
            reason = f"its coordinates match those of cell line {cell.name!r}"
            warn_filename_assembly_ignored([table.display_name], reason)
            return
    resolve_assembly({table.display_name: assembly, cell.name: cell.record.assembly})


def _get_matchable_spans(cells: Sequence[Pairs], coordinates: GlobalCoordinates) -> Spans:
    """Return the spans of the stored enhancers and of their shifted controls."""
    enhancers = Intervals.concatenate([pairs.enhancer.required_intervals for pairs in cells])
    start, end = coordinates.get_spans(enhancers)
    return np.append(start, start + CONTROL_SHIFT), np.append(end, end + CONTROL_SHIFT)


def _orient_anchors(block: TextTable, cells: Sequence[Pairs]) -> TextTable:
    """Swap the anchors of the rows that list the promoter first.

    A start site of one base is the promoter. Otherwise, the order that fits the stored pairs is.
    """
    coordinates = GlobalCoordinates()
    first, second = map(coordinates.get_spans, pair_tables.parse_anchors(block))
    enhancers, promoters = (
        coordinates.get_spans(
            Intervals.concatenate([anchor.required_intervals for anchor in anchors])
        )
        for anchors in zip(*(pairs.anchors for pairs in cells))
    )
    fits_forward = has_overlap(first, enhancers) & has_overlap(second, promoters)
    fits_reverse = has_overlap(second, enhancers) & has_overlap(first, promoters)
    is_first_site, is_second_site = (end - start == 1 for start, end in (first, second))
    # Stored enhancers of one base, such as variants, are indistinguishable from start sites.
    has_one_site = (is_first_site != is_second_site) & (enhancers[1] - enhancers[0] > 1).all()
    is_swapped = np.where(has_one_site, is_first_site, fits_reverse & ~fits_forward)
    return predictions.swap_anchors(block, is_swapped)


def _scan_file(
    path: Path, columns: Mapping[str, str], stored_pairs: Mapping[str, Pairs]
) -> _ScanResult:
    cells = list(stored_pairs.values())
    first_block = predictions.read_first_block(path, stored_pairs.keys())
    coordinates = GlobalCoordinates()
    matchable_spans = None
    if predictions.has_coordinates(first_block) and all(pairs.has_coordinates for pairs in cells):
        matchable_spans = _get_matchable_spans(cells, coordinates)
    blocks = []
    fold_blocks = []
    cell_row_counts: Counter[str] = Counter()
    extents: dict[str, int] = {}
    progress = Progress("Joining", None, "rows")
    for block in predictions.stream_predictions(path, first_block, columns):
        for name, mask in pair_tables.find_cell_masks(block).items():
            cell_row_counts[name] += int(mask.sum())
        progress.advance(len(block))
        if matchable_spans and predictions.has_unordered_anchors(block):
            block = _orient_anchors(block, cells)
        if "score" in columns and find_fold_columns(block):
            fold_blocks.append(block)
        if matchable_spans:
            elements = block.parse_intervals("enhancer_")
            for contig, end in elements.compute_extents().items():
                extents[contig] = max(extents.get(contig, 0), end)
            block = block[has_overlap(coordinates.get_spans(elements), matchable_spans)]
        blocks.append(block)
    row_count = progress.completed
    require(row_count, f"{first_block.display_name} has a header but no rows.", code="empty_input")
    table = TextTable.concatenate(blocks)
    fold_table = TextTable.concatenate(fold_blocks) if fold_blocks else None
    return _ScanResult(table, fold_table, row_count, cell_row_counts, extents)


def _find_source_name(cell_name: str, source_names: Sequence[str]) -> str | None:
    """Find the file's name for a cell line: equal, or the only one like K562_ID_2644 for K562."""
    if cell_name in source_names:
        return cell_name
    candidates = [name for name in source_names if predictions.is_same_cell_line(cell_name, name)]
    return candidates[0] if len(candidates) == 1 else None


def join_table(
    store: Store,
    path: FilePath,
    cells: Sequence[str],
    columns: Mapping[str, str],
    method: str | None = None,
) -> tuple[str, list[TableJoin]]:
    """Join a file to stored pairs, and return its digest and a join per cell line.

    `cells` defaults to the cell lines that the file names, or to the store's only one. `columns`
    maps each field to the column to read; an empty name for "score" selects the default column.
    `method` is "exact", "overlap", or None to choose from the data.
    """
    cell_lines = store.select(CELLS, cells)
    stored_pairs = {cell.name: read_pairs(cell, names=True) for cell in cell_lines}
    with spool_to_file(path) as file:
        digest = store.input_digests.get_digest(file)
        scan = _scan_file(file, columns, stored_pairs)
        model_tags = tuple(predictions.read_model_tags(file, scan.table))
        source_names = [name for name in scan.cell_row_counts if name.lower() not in MISSING_VALUES]
        if not source_names and (sample_name := predictions.read_sample_name(file)):
            source_names = [sample_name]
    display_name = get_display_name(path)
    table = replace(scan.table, display_name=display_name)
    if not cells and len(cell_lines) > 1:
        cell_lines = [cell for cell in cell_lines if _find_source_name(cell.name, source_names)]
        require(
            cell_lines,
            f"{display_name} names none of the store's cell lines. Select one with `cells`.",
            code="ambiguous_cell",
        )
    resolve_assembly({cell.name: cell.record.assembly for cell in cell_lines})
    assembly = infer_assembly_from_extents(scan.extents) or infer_assembly_from_filename(path)
    cell_masks = pair_tables.find_cell_masks(table)
    has_several_cells = len(source_names) > 1
    joins = []
    for cell in cell_lines:
        source_name = _find_source_name(cell.name, source_names)
        require(
            source_name or not has_several_cells,
            f"{display_name} has no rows for cell line {cell.name!r}, "
            f"only for: {', '.join(source_names[:10])}.",
            code="unknown_cell",
        )
        if source_names and not source_name:
            log_info(f"Joining {display_name} (cell line {source_names[0]!r}) to {cell.name!r}.")
        cell_table = table
        if has_several_cells:
            cell_table = table[cell_masks.get(source_name or "", np.zeros(len(table), bool))]
        _check_assembly(cell, stored_pairs[cell.name], cell_table, assembly)
        require(
            len(cell_table),
            f"No row of {display_name} matches a pair of cell line {cell.name!r}. "
            "Check `cells` and the assembly.",
            code="too_few_matches",
        )
        row_count = scan.cell_row_counts.get(source_name or "", scan.row_count)
        join = _join_cell(cell, stored_pairs[cell.name], cell_table, row_count, method)
        source_name = source_name if has_several_cells else None
        joins.append(
            replace(
                join,
                fold_table=scan.fold_table,
                source_cell_name=source_name,
                model_tags=model_tags,
            )
        )
    return digest, joins
