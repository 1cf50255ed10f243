"""Matching the rows of a user's table to a benchmark's pairs, independently of row order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from epitool.formats.tables.table import MISSING_VALUES
from epitool.genome import Array, BoolArray, FloatArray, IndexArray, IntArray, StringArray
from epitool.genome.genes import strip_id_version
from epitool.genome.intervals import CONTIG_BITS, GlobalCoordinates, Intervals, iter_overlaps
from epitool.genome.pairs import Pairs

# The shift, in bases, of the control that estimates how many pairs match by chance.
CONTROL_SHIFT = 25_000

# Integer codes for a table's rows and for the stored pairs, in one numbering.
type _Codes = tuple[IntArray, IntArray]


@dataclass(frozen=True)
class JoinKeys:
    """The coordinates and names that identify each row of a table, if it has them."""

    enhancers: Intervals | None
    promoters: Intervals | None
    names: Mapping[str, StringArray]  # enhancer_name, promoter_name (the gene symbol) and gene_id

    @classmethod
    def from_pairs(cls, pairs: Pairs) -> Self:
        if not pairs.has_coordinates:
            return cls(None, None, pairs.names)
        return cls(pairs.enhancer.pair_intervals, pairs.promoter.pair_intervals, pairs.names)

    def to_shifted_control(self) -> Self:
        if (enhancers := self.enhancers) is None:
            return self
        start = enhancers.start + CONTROL_SHIFT
        end = enhancers.end + CONTROL_SHIFT
        return replace(self, enhancers=replace(enhancers, start=start, end=end))

    def get_gene_keys(self, field: str) -> StringArray:
        """Return gene symbols unchanged, or gene ids without their version."""
        if field == "gene_id":
            return np.array([strip_id_version(gene_id) for gene_id in self.names[field]], object)
        return self.names[field]


def resolve_genes(candidates: Sequence[StringArray], pairs: Pairs) -> StringArray:
    """Spell the rows' genes as `pairs` does, from the candidate that names most of its genes.

    A symbol matches in any case, and so does a gene id. The exact spelling has precedence, because
    the fly's dl and Dl are two genes.
    """
    symbols = pairs.names.get("promoter_name", ())
    symbol_by_key = {symbol.casefold(): symbol for symbol in sorted(set(symbols))}
    for gene_id, symbol in sorted(set(zip(pairs.names.get("gene_id", ()), symbols))):
        if gene_id.lower() not in MISSING_VALUES:
            symbol_by_key.setdefault(strip_id_version(gene_id).casefold(), symbol)
    stored = set(symbols)
    spellings = [
        {
            name: name
            if name in stored
            else symbol_by_key.get(strip_id_version(name).casefold(), name)
            for name in set(names)
        }
        for names in candidates
    ]
    best = int(np.argmax([len(stored.intersection(spelling.values())) for spelling in spellings]))
    return np.array([spellings[best][name] for name in candidates[best]], object)


@dataclass(frozen=True)
class RowMatches:
    """A many-to-many join: row `row_index[i]` matches each pair of group `row_group[i]`."""

    row_index: IndexArray
    row_group: IntArray
    pair_group: IntArray  # (pairs,)

    def _count_per_group(self, group: IntArray) -> IntArray:
        group_count = int(max(self.row_group.max(initial=0), self.pair_group.max())) + 1
        return np.bincount(group, minlength=group_count)

    @property
    def rows_per_pair(self) -> IntArray:
        return self._count_per_group(self.row_group)[self.pair_group]

    @property
    def is_matched(self) -> BoolArray:
        """The mask of the pairs that have a row."""
        return self.rows_per_pair > 0

    @property
    def matched_rows(self) -> IndexArray:
        """The distinct indices of the rows that match a pair."""
        return np.unique(self.row_index[np.isin(self.row_group, self.pair_group)])

    def count_matched_rows(self) -> int:
        return len(self.matched_rows)

    def count_duplicate_rows(self) -> int:
        """Count the rows in excess of the pairs that they match."""
        pair_counts = self._count_per_group(self.pair_group)
        excess = self._count_per_group(self.row_group) - pair_counts
        return int(excess.clip(0)[pair_counts > 0].sum())

    def aggregate(self, values: FloatArray, method: str) -> FloatArray:
        """Reduce each pair's row values by "sum", "mean", "min" or "max". NaN if it has none."""
        values = values[self.row_index]
        has_value = ~np.isnan(values)
        group = self.row_group[has_value]
        values = values[has_value]
        counts = self._count_per_group(group)
        # Sorting by value makes the rounding of a sum independent of the row order.
        values = values[np.lexsort((values, group))]
        ufunc = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}[method]
        result = np.full(len(counts), np.nan)
        result[counts > 0] = ufunc.reduceat(values, (counts.cumsum() - counts)[counts > 0])
        return (result / np.maximum(counts, 1) if method == "mean" else result)[self.pair_group]

    def sum_distinct(self, values: FloatArray, element_hashes: IntArray) -> FloatArray:
        """Sum each pair's row values over distinct elements, averaging an element's duplicates."""
        keys = np.column_stack([self.row_group, element_hashes[self.row_index].view(np.int64)])
        keys, inverse = np.unique(keys, axis=0, return_inverse=True)
        key_index = np.arange(len(keys))
        means = RowMatches(self.row_index, inverse, key_index).aggregate(values, "mean")
        return RowMatches(key_index, keys[:, 0], self.pair_group).aggregate(means, "sum")

    def assign_one_to_one(self, values: FloatArray) -> FloatArray:
        """Give each pair the value of one row, in groups with as many rows as pairs.

        Other pairs get NaN. Duplicates of a pair are indistinguishable, so they get the group's
        values in ascending order.
        """
        is_even = self._count_per_group(self.row_group) == self._count_per_group(self.pair_group)
        row_mask = is_even[self.row_group]
        values = values[self.row_index[row_mask]]
        pair_index = np.flatnonzero(is_even[self.pair_group])
        pair_index = pair_index[np.argsort(self.pair_group[pair_index], kind="stable")]
        result = np.full(len(self.pair_group), np.nan)
        result[pair_index] = values[np.lexsort((values, self.row_group[row_mask]))]
        return result


def _factorize_jointly(row_values: Array, pair_values: Array) -> _Codes:
    """Encode both arrays as small integers that are equal where the values are."""
    values = np.concatenate([row_values, pair_values])
    if values.dtype == object:
        code_of: dict[str, int] = {}
        codes = np.array([code_of.setdefault(text, len(code_of)) for text in values], np.int64)
    else:
        codes = np.unique(values, return_inverse=True)[1]
    return codes[: len(row_values)], codes[len(row_values) :]


def _refine_groups(groups: _Codes, row_names: StringArray, pair_names: StringArray) -> _Codes:
    """Subdivide each group by the names that occur in both its rows and its pairs."""
    row_codes, pair_codes = _factorize_jointly(row_names, pair_names)
    stride = max(row_codes.max(initial=0), pair_codes.max()) + 2
    row_base, pair_base = (group * stride for group in groups)
    row_keys = row_base + row_codes + 1
    pair_keys = pair_base + pair_codes + 1
    return _factorize_jointly(
        np.where(np.isin(row_keys, pair_keys), row_keys, row_base),
        np.where(np.isin(pair_keys, row_keys), pair_keys, pair_base),
    )


def match_exactly(rows: JoinKeys, pairs: JoinKeys) -> RowMatches | None:
    """Match by both elements' coordinates, or else by their names. None if neither is available.

    Names also distinguish pairs with equal coordinates, such as two genes with one start site.
    """
    shared_fields = [field for field in rows.names if field in pairs.names]
    if rows.enhancers and rows.promoters and pairs.enhancers and pairs.promoters:
        groups = _factorize_jointly(
            Pairs.from_intervals(rows.enhancers, rows.promoters).compute_hashes(),
            Pairs.from_intervals(pairs.enhancers, pairs.promoters).compute_hashes(),
        )
    elif {"enhancer_name", "promoter_name"} <= set(shared_fields):
        groups = _factorize_jointly(
            rows.names["enhancer_name"] + "\t" + rows.names["promoter_name"],
            pairs.names["enhancer_name"] + "\t" + pairs.names["promoter_name"],
        )
    else:
        return None
    for field in shared_fields:
        if np.bincount(groups[1]).max() > 1:
            groups = _refine_groups(groups, rows.names[field], pairs.names[field])
    return RowMatches(np.arange(len(groups[0])), *groups)


def _find_overlaps_within_genes(elements: tuple[Intervals, Intervals], genes: _Codes) -> IndexArray:
    """Find the (2, matches) indices of rows and pairs with one gene and overlapping elements."""
    coordinates = GlobalCoordinates()
    # Each combination of chromosome and gene becomes a virtual contig.
    contigs = _factorize_jointly(
        *(coordinates.get_offsets(intervals) + gene for intervals, gene in zip(elements, genes))
    )
    spans = [
        ((contig << CONTIG_BITS) + intervals.start, (contig << CONTIG_BITS) + intervals.end)
        for contig, intervals in zip(contigs, elements)
    ]
    return np.concatenate([np.empty((2, 0), np.int64), *iter_overlaps(*spans)], axis=1)


def _match_by_gene(
    rows: JoinKeys, pairs: JoinKeys, elements: tuple[Intervals, Intervals]
) -> list[IndexArray]:
    """Return (2, matches) index arrays: by gene symbol, then by id for unmatched symbols."""
    batches = []
    is_unresolved = np.ones(len(elements[1]), bool)
    for field in ("promoter_name", "gene_id"):
        if field in rows.names and field in pairs.names:
            pair_genes = pairs.get_gene_keys(field)
            row_codes, pair_codes = _factorize_jointly(rows.get_gene_keys(field), pair_genes)
            has_name = ~np.isin(pair_genes, ("", ".", "NA"))
            is_resolved = is_unresolved & has_name & np.isin(pair_codes, row_codes)
            if is_resolved.any():
                indices = _find_overlaps_within_genes(elements, (row_codes, pair_codes))
                batches.append(indices[:, is_resolved[indices[1]]])
            is_unresolved &= ~is_resolved
    return batches


def _match_by_promoter(
    rows: JoinKeys, pairs: JoinKeys, elements: tuple[Intervals, Intervals]
) -> list[IndexArray]:
    """Return (2, matches) index arrays of the rows and pairs whose promoters also overlap."""
    if not rows.promoters or not pairs.promoters:
        return []
    coordinates = GlobalCoordinates()
    row_start, row_end = coordinates.get_spans(rows.promoters)
    pair_start, pair_end = coordinates.get_spans(pairs.promoters)
    batches: list[IndexArray] = [np.empty((2, 0), np.int64)]
    for row, pair in iter_overlaps(*map(coordinates.get_spans, elements)):
        overlaps = (row_start[row] < pair_end[pair]) & (pair_start[pair] < row_end[row])
        batches.append(np.array([row, pair])[:, overlaps])
    return batches


def match_by_overlap(
    rows: JoinKeys, pairs: JoinKeys, *, identical: bool = False
) -> RowMatches | None:
    """Match rows and pairs of one gene whose elements overlap or, with `identical`, are equal.

    Without gene names in common, the promoters must overlap. Returns None without either.
    """
    if not rows.enhancers or not pairs.enhancers:
        return None
    elements = rows.enhancers, pairs.enhancers
    batches = _match_by_gene(rows, pairs, elements) or _match_by_promoter(rows, pairs, elements)
    if not batches:
        return None
    row, pair = indices = np.concatenate(batches, axis=1)
    if identical:
        is_equal = rows.enhancers.compute_hashes()[row] == pairs.enhancers.compute_hashes()[pair]
        row, pair = indices[:, is_equal]
    return RowMatches(row, pair, np.arange(len(pairs.enhancers)))
