"""The posteriors, traits and credible sets in a table of variants."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from epitool.errors import require
from epitool.formats.tables.schema import find_column_name, strip_column_name
from epitool.formats.tables.table import TextTable, format_count
from epitool.formats.variants import Variants
from epitool.genome import BoolArray, FloatArray, IndexArray, IntArray, StringArray
from epitool.genome.intervals import GlobalCoordinates, Intervals, factorize_keys, hash_integers
from epitool.runtime.progress import log_info, log_warning

_ALIASES = {
    "posterior": (
        "pip|pp|posterior|posterior_prob*|posterior_inclusion_prob*|variable_prob|susie_pip"
        "|pip_susie|susie_prob|cs_pip|snp_pp*|snp_prob|post_prob|ppa|prob|probability"
    ),
    "set": (
        "credible_set|credible_set_id|credset|credset_id|cs_id|cs|cs_name|cs_index|susie_cs"
        "|study_locus_id|set_id|set"
    ),
    "locus": "region|region_id|locus|locus_id|locus_name",
    "trait": (
        "trait|trait_id|trait_name|phenotype|phenotype_id|pheno|molecular_trait_id|disease"
        "|disease/trait|study_id"
    ),
}
_POSTERIOR_TOLERANCE = 1e-3  # above 1, from rounding
_CYTOBAND_PATTERN = r"^(\d+|[XY])[pq]\d"  # the GWAS Catalog's "REGION"
_SET_MASS_RANGE = (0.8, 1.2)  # of the sum of a credible set's posteriors
MAX_SET_GAP = 5_000_000  # bp; variants of one label with a larger gap are different sets


@dataclass(frozen=True)
class FineMapping:
    """One row per trait, credible set and distinct variant, in file order."""

    intervals: Intervals
    names: StringArray
    variant_ids: IndexArray  # equal for the rows of one variant; the first such row of the file
    posteriors: FloatArray
    trait_indices: IndexArray  # into `trait_names`
    set_indices: IndexArray  # into `set_names`; -1 for a variant that is in no set
    trait_names: pa.Array  # one null, if the file has no trait column
    set_names: pa.Array
    has_posteriors: bool  # otherwise a set's variants have equal shares of 1

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, rows: IndexArray | BoolArray) -> Self:
        return replace(
            self,
            intervals=self.intervals[rows],
            names=self.names[rows],
            variant_ids=self.variant_ids[rows],
            posteriors=self.posteriors[rows],
            trait_indices=self.trait_indices[rows],
            set_indices=self.set_indices[rows],
        )


def bind_optional_fields(table: TextTable, aliases: dict[str, str]) -> TextTable:
    """Bind each field to the first of its aliases ("a|b") that names a column of `table`."""
    names = [strip_column_name(name) for name in table.header] if table.has_header else []
    fields = {
        field: names.index(name)
        for field in aliases
        if (name := find_column_name(aliases[field], names))
    }
    return replace(table, fields=table.fields | fields)


def _combine_keys(*keys: IntArray) -> tuple[IndexArray, IndexArray]:
    """Return the first row of each distinct combination of `keys`, and each row's combination."""
    hashes: IntArray = np.zeros(len(keys[0]), np.uint64)
    for key in keys:
        hashes = hash_integers(hashes + key.astype(np.uint64))
    return factorize_keys(hashes)


def find_variant_ids(variants: Variants) -> IndexArray:
    """Return, for each row, the first row that has the same interval and name."""
    name_codes = np.asarray(pa.array(variants.name, pa.string()).dictionary_encode().indices)
    first_rows, indices = _combine_keys(variants.intervals.compute_hashes(), name_codes)
    return first_rows[indices]


def _parse_posteriors(table: TextTable) -> FloatArray:
    posteriors = table.parse_floats("posterior")
    table.reject_rows(
        (posteriors < 0) | (posteriors > 1 + _POSTERIOR_TOLERANCE),
        "posterior",
        "but a posterior probability must be between 0 and 1",
    )
    if missing_count := int(np.isnan(posteriors).sum()):
        log_warning(
            f"{table.display_name}: {table.get_column_name('posterior')} is missing in "
            f"{format_count(missing_count, 'row')}, which get no weight.",
            code="missing_posterior",
        )
    return np.minimum(np.nan_to_num(posteriors), 1)


def _is_outside_sets(
    table: TextTable, field: str, groups: IndexArray, posteriors: FloatArray | None
) -> BoolArray:
    """Test for the labels of variants in no set: missing, -1 in susieR, or 0 in PolyFun.

    PolyFun's aggregated results prefix each label with its region, as in "chr1:1-3000001:0".
    Other tools number their sets from 0. There, the posteriors of set 0 sum to about 1.
    """
    is_outside = table.is_missing(field) | table.match_pattern(field, r"^\s*'?-(1(\.0)?)?\s*$")
    is_zero = table.match_pattern(field, r"^\s*(chr\w+:\d+-\d+:)?0(\.0)?\s*$")
    if field != "set" or posteriors is None or is_outside.any() or not is_zero.any():
        return is_outside
    mass = np.median(np.bincount(groups, posteriors)[np.unique(groups[is_zero])])
    is_polyfun = {"CREDIBLE_SET", "BETA_MEAN"} <= set(table.header)
    return is_zero & (is_polyfun or not _SET_MASS_RANGE[0] <= mass <= _SET_MASS_RANGE[1])


def _format_spans(intervals: Intervals, set_indices: IndexArray, rows: IndexArray) -> StringArray:
    """Return the 1-based span, such as chr1:100-200, of the set of each of `rows`."""
    start = np.full(len(intervals), np.iinfo(np.int64).max)
    end = np.zeros(len(intervals), np.int64)
    np.minimum.at(start, set_indices, intervals.start + 1)
    np.maximum.at(end, set_indices, intervals.end)
    spans = zip(intervals[rows].chrom, start[set_indices[rows]], end[set_indices[rows]])
    return np.array([f"{chrom}:{first}-{last}" for chrom, first, last in spans], object)


def _is_repeated(names: StringArray, trait_indices: IndexArray) -> BoolArray:
    codes = np.asarray(pa.array(names, pa.string()).dictionary_encode().indices)
    _, indices = _combine_keys(trait_indices, codes)
    return np.bincount(indices)[indices] > 1


def _parse_sets(
    table: TextTable, intervals: Intervals, trait_indices: IndexArray, posteriors: FloatArray | None
) -> tuple[IndexArray, StringArray]:
    """Return each row's set, or -1, and each set's name.

    A fine-mapper numbers the sets of each region from 1, so a repeated label gets its locus as a
    prefix: that of the locus column, or else the set's span.
    """
    fields = [field for field in ("set", "locus") if field in table]
    _, groups = _combine_keys(trait_indices, *(table.factorize(field)[1] for field in fields))
    positions = GlobalCoordinates().get_midpoints(intervals)
    order = np.lexsort((positions, groups))
    is_first = (np.diff(groups[order]) != 0) | (np.diff(positions[order]) > MAX_SET_GAP)
    clusters = np.zeros(len(table), np.int64)
    clusters[order[1:]] = np.cumsum(is_first)

    is_member = ~_is_outside_sets(table, fields[0], clusters, posteriors)
    require(
        is_member.any(),
        f"{table.display_name}: no variant is in a credible set, by the column "
        f"{table.get_column_name(fields[0])!r}. Remove it to use every variant.",
        code="no_usable_rows",
    )
    member_rows = np.flatnonzero(is_member)
    first_members, member_sets = factorize_keys(clusters[member_rows])
    first_rows = member_rows[first_members]
    names = table.parse_strings(fields[0])[first_rows]
    traits = trait_indices[first_rows]
    if len(fields) == 2 and _is_repeated(names, traits).any():
        names = table.parse_strings("locus")[first_rows] + ":" + names
    if (is_repeated := _is_repeated(names, traits)).any():
        spans = _format_spans(intervals[member_rows], member_sets, first_members[is_repeated])
        names[is_repeated] = spans + ":" + names[is_repeated]
        log_warning(
            f"{table.display_name}: {table.get_column_name(fields[0])!r} has equal labels on "
            f"different chromosomes or over {MAX_SET_GAP // 10**6} Mb apart. They are read as "
            f"{is_repeated.sum():,} sets, such as {names[is_repeated][0]!r}. To separate closer "
            "loci too, add a column 'region'.",
            code="repeated_set_label",
        )
    set_indices = np.full(len(table), -1)
    set_indices[member_rows] = member_sets
    return set_indices, names


def _bind_fine_mapping_fields(table: TextTable) -> TextTable:
    table = bind_optional_fields(table, _ALIASES)
    has_plain_locus = "locus" in table and "posterior" not in table
    if has_plain_locus and table.match_pattern("locus", _CYTOBAND_PATTERN).mean() > 0.5:
        del table.fields["locus"]
    return table


def find_distinct_rows(variants: Variants) -> tuple[IndexArray, IndexArray]:
    """Group rows by variant, trait, set and posterior. Return first rows and each row's group."""
    assert variants.table is not None
    table = _bind_fine_mapping_fields(variants.table)
    codes = [table.factorize(field)[1] for field in _ALIASES if field in table]
    return _combine_keys(find_variant_ids(variants), *codes)


def _log_columns(table: TextTable) -> None:
    roles = {"posterior": "the posterior", "set": "the credible set", "trait": "the trait"}
    roles["locus"] = "the locus" if "set" in table else roles["set"]
    used = [
        f"{table.get_column_name(field)!r} as {roles[field]}" for field in roles if field in table
    ]
    notes = [f"read {', '.join(used)}"] if used else []
    if "set" not in table and "locus" not in table:
        notes.append("each variant is its own set")
    elif "posterior" not in table:
        notes.append("there is no column such as 'pip', so a set's variants count equally")
    log_info(f"{table.display_name}: {'; '.join(notes)}.", code="fine_mapping_columns")


def parse_fine_mapping(variants: Variants) -> FineMapping:
    """Parse `variants.table`. A variant that a set lists twice keeps its highest posterior."""
    assert variants.table is not None
    table = _bind_fine_mapping_fields(variants.table)
    _log_columns(table)
    variant_ids = find_variant_ids(variants)
    posteriors = _parse_posteriors(table) if "posterior" in table else None
    trait_names = pa.nulls(1, pa.string())
    trait_indices: IndexArray = np.zeros(len(table), np.int64)
    if "trait" in table:
        texts, trait_indices = table.factorize("trait")
        trait_names = pa.array(texts, pa.string())
    if "set" in table or "locus" in table:
        set_indices, set_names = _parse_sets(table, variants.intervals, trait_indices, posteriors)
    else:
        first_rows, set_indices = _combine_keys(trait_indices, variant_ids)
        set_names = variants.name[first_rows]

    rows, row_indices = _combine_keys(trait_indices, set_indices, variant_ids)
    set_indices = set_indices[rows]
    if posteriors is None:
        weights = (set_indices >= 0) / np.bincount(set_indices + 1)[set_indices + 1]
    else:
        weights = np.zeros(len(rows))
        np.maximum.at(weights, row_indices, posteriors)
    return FineMapping(
        intervals=variants.intervals[rows],
        names=variants.name[rows],
        variant_ids=variant_ids[rows],
        posteriors=weights,
        trait_indices=trait_indices[rows],
        set_indices=set_indices,
        trait_names=trait_names,
        set_names=pa.array(set_names, pa.string()),
        has_posteriors=posteriors is not None,
    )
