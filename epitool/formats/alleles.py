"""Variants with their reference and alternative alleles, from VCF or a table."""

from dataclasses import dataclass, replace

import numpy as np

from epitool.errors import require
from epitool.formats.files import FilePath
from epitool.formats.tables.reader import read_table
from epitool.formats.tables.schema import SchemaFamily, TableSchema
from epitool.formats.tables.table import MISSING_VALUES, format_count
from epitool.genome import StringArray
from epitool.genome.intervals import Intervals
from epitool.runtime.progress import log_warning

# An effect allele, or A1 and A2, does not say which allele is the reference, so neither is read.
_ALLELE_TABLES = SchemaFamily(
    "a VCF, or a table of variants with their alleles",
    [
        TableSchema.from_header(
            "a VCF, or a table of alleles",
            {
                "chrom": "chrom|chr|chromosome|seqnames|contig",
                "pos": "pos|position|bp|base_pair_location",
                "ref": "ref|ref_allele|reference|reference_allele",
                "alt": "alt|alt_allele|alternate|alternate_allele|alternative|alternative_allele",
            },
            {"name": "variant|variant_id|rsid|rs_id|snp|id|name"},
        )
    ],
    header_hint="chrom, pos (1-based), ref and alt",
)


@dataclass(frozen=True)
class Alleles:
    """A row per alternative allele. The letters are uppercase, and of the plus strand."""

    source: str  # for messages
    intervals: Intervals  # of the reference alleles
    name: StringArray
    ref: StringArray
    alt: StringArray

    def __len__(self) -> int:
        return len(self.intervals)


def _is_sequence(allele: str) -> bool:
    return bool(allele) and not allele.strip("ACGT")


def read_alleles(path: FilePath) -> Alleles:
    """Read the alleles that are spelled in A, C, G and T, splitting multiallelic rows.

    A missing name becomes "chrom:pos:ref:alt". A name that has several alleles gets ":alt".
    """
    table = read_table(path, _ALLELE_TABLES)
    fields = table.fields | dict.fromkeys(("start", "end"), table.fields["pos"])
    first_bases = replace(table, fields=fields).parse_intervals(one_based=True)
    names = table.parse_strings("name") if "name" in table else [""] * len(table)
    columns = first_bases.chrom, first_bases.end.tolist(), names
    row_by_allele: dict[tuple[str, int, str, str, str], int] = {}
    skipped_count = 0
    for row, (chrom, position, name, ref, alts) in enumerate(
        zip(*columns, table.parse_strings("ref"), table.parse_strings("alt"))
    ):
        ref = ref.upper()
        for alt in alts.upper().split(","):
            if not (_is_sequence(ref) and _is_sequence(alt)):
                skipped_count += 1
                continue
            is_named = name.lower() not in (*MISSING_VALUES, ".")
            label = name if is_named else f"{chrom}:{position}:{ref}:{alt}"
            row_by_allele.setdefault((chrom, position, ref, alt, label), row)
    require(
        row_by_allele,
        f"{table.display_name} has no variant whose ref and alt are sequences of A, C, G and T.",
        code="no_usable_rows",
    )
    if skipped_count:
        log_warning(
            f"{table.display_name}: left out {format_count(skipped_count, 'allele')} without a "
            "sequence of A, C, G and T, such as '<DEL>', '*' or '-'.",
            code="unsupported_alleles",
        )
    refs, alts, labels = np.array([allele[2:] for allele in row_by_allele], object).T
    _, label_index, label_counts = np.unique(labels, return_inverse=True, return_counts=True)
    labels = np.where(label_counts[label_index] > 1, labels + ":" + alts, labels)
    intervals = first_bases[np.array(list(row_by_allele.values()))]
    intervals = replace(intervals, end=intervals.start + np.array(list(map(len, refs))))
    return Alleles(table.display_name, intervals, labels, refs, alts)
