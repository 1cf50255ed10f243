"""Finding the fields of peaks, genes and pairs by their columns' values."""

import re
from dataclasses import replace

from epitool.formats.tables.columns import TableSample, find_intervals, find_position, find_regions
from epitool.formats.tables.schema import Fields

TRANSCRIPT_ID_PATTERN = r"(ENS[A-Z]*T\d+|[NX][MR]_\d+|uc\d{3}[a-z]{3}|FBtr\d+)([._].*)?"
_GENE_ID_PATTERN = r"ENS[A-Z]*G\d+\S*"
_GENE_TYPE_PATTERN = r"protein.coding|\w*(RNA|pseudogene)|antisense|TEC"
_LIST_PATTERN = r"(\d+,)+\d*"
_SYMBOL_PATTERN = r"(?!(in)?cmpl$|unk$|chr)(?=.*[A-Za-z])[^\s,;]+"
_PROTEIN_ID_PATTERN = (
    r"([OPQ]\d[A-Z\d]{3}\d|[A-NR-Z]\d([A-Z][A-Z\d]{2}\d){1,2}|ENS[A-Z]*P\d+)([-.]\d+)?"
)
_PROMOTER_NAME = re.compile(r"prom|tss|bait|gene|target")


def find_peak_fields(sample: TableSample) -> Fields | None:
    """Find a row's first interval. Without a header, a text column before it is the name."""
    fields = next(iter(find_intervals(sample)), None)
    if not fields or sample.header is not None:
        return fields
    if fields.get("chrom") == 0:
        return None  # BED, whose other columns have fixed positions
    return fields | {"name": 0} if fields.get("chrom") == 1 else fields


def _find_strand_column(sample: TableSample, used: set[int]) -> int | None:
    signs = sample.find_columns(r"'?[-+]")
    numbers = [
        index
        for index in sample.find_columns(r"-?1(\.0)?")
        if {cell[0] for cell in sample.get_values(index)} == {"-", "1"}
    ]
    return next((index for index in signs + numbers if index not in used), None)


def _find_gene_labels(sample: TableSample, fields: Fields) -> Fields:
    """Find the columns of a gene's ID, type and name, and of a transcript's exons."""
    labels: Fields = {}

    def find_unused(pattern: str) -> list[int]:
        used = {*fields.values(), *labels.values()}
        return [index for index in sample.find_columns(pattern) if index not in used]

    for field, pattern in (("gene_id", _GENE_ID_PATTERN), ("gene_type", _GENE_TYPE_PATTERN)):
        if indices := find_unused(pattern):
            labels[field] = indices[0]
    lists = find_unused(_LIST_PATTERN)
    if first_list := next((index for index in lists[:0:-1] if index - 1 in lists), None):
        # BED12 has a color before its two lists, and genePred has frames after them.
        first_list = first_list - 1 if fields.get("chrom") == 0 else lists[0]
        labels |= {"first_list": first_list, "second_list": first_list + 1}
    transcripts = find_unused(TRANSCRIPT_ID_PATTERN)
    if "first_list" in labels and fields.get("chrom"):
        transcripts.insert(0, fields["chrom"] - 1)  # genePred's first column
    proteins = find_unused(_PROTEIN_ID_PATTERN) if transcripts else []
    symbols = [
        index
        for index in find_unused(_SYMBOL_PATTERN)
        if index not in transcripts + proteins
        # Beyond BED's name, a column of few values is a class or a source.
        and (
            index <= 3
            or 10 * len(set(sample.get_values(index))) > len(sample.rows)
            or "first_list" in labels
        )
    ]
    if symbols:
        return labels | {"name": symbols[0]}
    if "gene_id" in labels:
        return labels
    # An Entrez ID is a number.
    names = transcripts or [index for index in (0, 3) if index not in fields.values()]
    return labels | {"name": names[0]} if names and names[0] < sample.width else labels


def find_gene_fields(sample: TableSample) -> Fields | None:
    """Find a gene's interval, or else "pos", its start site. Without a header it needs a strand."""
    named_fields = {name: index for name, index in sample.named_fields.items() if name != "site"}
    sample = replace(sample, named_fields=named_fields)
    fields = next(iter(find_intervals(sample)), None)
    if not fields and "start" not in sample.names:
        fields = find_position(sample)
    if not fields:
        return None
    fields = fields | named_fields
    if "strand" not in fields:
        strand = _find_strand_column(sample, set(fields.values()))
        if strand is not None:
            fields["strand"] = strand
        elif sample.header is None and "region" not in fields:
            return None
    if not sample.header and (fields.get("chrom"), fields.get("strand"), sample.width) == (0, 5, 6):
        return None  # BED6
    has_name = "name" in fields or "gene_id" in fields
    return fields if has_name else _find_gene_labels(sample, fields) | fields


def find_anchor_fields(sample: TableSample) -> Fields | None:
    """Find two intervals. The first is the enhancer, unless only it is named like a promoter."""
    anchors = find_intervals(sample)
    regions = find_regions(sample)
    if len(anchors) == 1 and regions[:1] == [{"region": anchors[0].get("end", 0) + 1}]:
        anchors.append(regions[0])  # WashU's longrange
    # Without a header, six columns of coordinates must be in BEDPE's order.
    if len(anchors) != 2 or (sample.header is None and "region" not in anchors[1]):
        return None
    if sample.header is not None:
        # Names that differ only in a last character, as "chr2" and "chr1" do, give the order.
        first, second = (sample.names[next(iter(anchor.values()))] for anchor in anchors)
        if first[:-1] == second[:-1] and first > second:
            anchors.reverse()
        are_promoters = [
            any(_PROMOTER_NAME.search(sample.names[index]) for index in anchor.values())
            for anchor in anchors
        ]
        if are_promoters == [True, False]:
            anchors.reverse()
    return {
        f"{anchor_name}_{field}": index
        for anchor_name, anchor in zip(("enhancer", "promoter"), anchors)
        for field, index in anchor.items()
    }
