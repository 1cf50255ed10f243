"""The features and attributes of GTF and GFF3, also when saved with a column per attribute."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epitool.errors import require
from epitool.formats.tables.table import TextTable
from epitool.genome import IntArray, StringArray
from epitool.genome.intervals import GlobalCoordinates, has_overlap

GENE, TRANSCRIPT, EXON, _START_SITE, _OTHER = range(5)
_FEATURE_PATTERNS = {
    GENE: re.compile(r"(\w+_)?(pseudo)?gene"),
    TRANSCRIPT: re.compile(r"\w*(transcript|rna|gene_segment)"),
    EXON: re.compile(r"exon"),
    _START_SITE: re.compile(r"tss|capsite|promoter|transcription_start_site"),
}
_GFF3_ATTRIBUTE = r"(?:^|;) *{}=(?P<value>[^;]*)"
_GTF_ATTRIBUTE = r'(?:^|;)[ \xa0]*{}[ \xa0]+(?P<value>"[^"]*"|[^"; ]+)'
_UNQUOTED_ATTRIBUTE = r"(?:^|[; ]){} +(?P<value>[^; ]+)"  # as in GENCODE's list of start sites
_ATTRIBUTE_FIELDS = {"gene_name": "name"}  # data frame fields that differ from the attribute's key


def is_gff_data_frame(table: TextTable) -> bool:
    """Test for GTF or GFF3 with a column per attribute, and with features other than genes."""
    if "feature" not in table:
        return False
    types = {name.lower() for name in table.factorize("feature")[0]}
    has_transcripts = "gene" in types and ("transcript" in types or "mrna" in types)
    return has_transcripts or "exon" in types or "cds" in types


def _classify_feature(name: str) -> int:
    patterns = _FEATURE_PATTERNS.items()
    return next((level for level, pattern in patterns if pattern.fullmatch(name.lower())), _OTHER)


def parse_levels(table: TextTable) -> IntArray:
    """Classify each row as GENE, TRANSCRIPT, EXON, _START_SITE or _OTHER."""
    names, codes = table.factorize("feature_type")
    return np.array([_classify_feature(name) for name in names], np.int8)[codes]


def _is_gff3(table: TextTable) -> bool:
    if "attributes" not in table:
        return "ID" in table and "Parent" in table
    return bool(table[:20].match_pattern("attributes", r"^\s*\w+=").any())


def _parse_attribute_columns(table: TextTable, keys: Iterable[str]) -> pa.Array:
    values = np.full(len(table), "", object)
    for field in (_ATTRIBUTE_FIELDS.get(key, key) for key in keys):
        if field in table:
            is_missing = table.is_missing(field) | table.match_pattern(field, r"^character\(0\)$")
            values = np.where((values == "") & ~is_missing, table.parse_strings(field), values)
    return pa.array(values, pa.string())


def parse_attribute(table: TextTable, *keys: str) -> pa.Array:
    """Parse each row's value of the first of `keys` that it has, or else an empty string."""
    if "attributes" not in table:
        return _parse_attribute_columns(table, keys)
    is_gff3 = _is_gff3(table)
    is_quoted = table[:20].match_pattern("attributes", '"').any()
    pattern = _GFF3_ATTRIBUTE if is_gff3 else _GTF_ATTRIBUTE if is_quoted else _UNQUOTED_ATTRIBUTE
    attributes = table.get_column("attributes")
    values = pa.repeat("", len(table))
    for key in keys:
        is_empty = pc.equal(values, "")
        matches = pc.extract_regex(attributes.filter(is_empty), pattern.format(key))
        new_values = pc.utf8_trim(pc.fill_null(pc.struct_field(matches, 0), ""), '" ')
        values = pc.replace_with_mask(values, is_empty, new_values)
    if is_gff3 and pc.any(pc.match_substring(values, "%")).as_py():
        return pa.array(map(unquote, values.to_pylist()), pa.string())
    return values


def _drop_redundant_features(table: TextTable) -> TextTable:
    """Drop the rows that give no start site: other features, and exons inside a parent."""
    levels = parse_levels(table)
    start, end = GlobalCoordinates().get_spans(table.parse_intervals())
    is_parent = levels < EXON
    has_parent = (levels == EXON) & has_overlap((start, end), (start[is_parent], end[is_parent]))
    return table[(levels != _OTHER) & ~has_parent]


def select_gene_features(blocks: Iterable[TextTable]) -> TextTable:
    """Select genes, transcripts and orphan exons, or start sites if the file has none of them."""
    table = TextTable.concatenate([_drop_redundant_features(block) for block in blocks])
    table = _drop_redundant_features(table)  # an exon's gene may be in another block
    require(
        len(table),
        f"{table.display_name} has no gene, transcript, exon or TSS feature.",
        code="no_usable_rows",
    )
    # RefSeq lists a few hundred promoters and start sites in addition to its genes.
    is_site = parse_levels(table) == _START_SITE
    return table if is_site.all() else table[~is_site]


def _is_in(values: StringArray, value_set: StringArray) -> pa.Array:
    return pc.is_in(pa.array(values, pa.string()), pa.array(value_set, pa.string()))


def parse_gene_keys(table: TextTable) -> tuple[TextTable, StringArray]:
    """Return the rows that belong to a gene, and a key that is equal for the rows of one gene."""
    if not _is_gff3(table):
        return table, np.asarray(parse_attribute(table, "gene_id", "gene_name", "transcript_id"))
    is_gene = parse_levels(table) == GENE
    keys = np.empty(len(table), object)
    keys[is_gene] = np.asarray(parse_attribute(table[is_gene], "ID", "gene_id", "Name"))
    parents = parse_attribute(table[~is_gene], "Parent", "gene_id", "geneID", "ID", "Name")
    keys[~is_gene] = np.asarray(pc.replace_substring_regex(parents, ",.*", ""))
    if np.asarray(_is_in(keys, keys[is_gene])).all():
        return table, keys
    # A mature miRNA is the child of a transcript, and not a gene.
    ids = np.asarray(parse_attribute(table, "ID"))
    is_transcript_child = np.asarray(_is_in(keys, ids[~is_gene & (ids != keys)])) & (keys != "")
    return table[~is_transcript_child], keys[~is_transcript_child]


def parse_gene_attributes(table: TextTable) -> list[StringArray]:
    """Parse each row's gene symbol, gene ID and gene type."""
    symbol = parse_attribute(table, "gene_name", "gene_symbol", "gene", "Name")
    gene_id = parse_attribute(table, "gene_id", "geneID", "ID")
    gene_id = pc.replace_substring_regex(gene_id, "^gene[:-]", "")
    gene_type = parse_attribute(table, "gene_type", "gene_biotype", "biotype")
    return [np.asarray(column) for column in (symbol, gene_id, gene_type)]
