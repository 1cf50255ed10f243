"""Coding and splice variants, from a variant table's annotation or a gene file's CDS features."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from epitool.formats.files import FilePath
from epitool.formats.fine_mapping import bind_optional_fields
from epitool.formats.gff import parse_gene_attributes
from epitool.formats.tables.known_schemas import GENES
from epitool.formats.tables.reader import stream_table
from epitool.formats.tables.table import MISSING_VALUES, TextTable, parse_label
from epitool.genome.intervals import GlobalCoordinates, Intervals, iter_overlaps

# Sequence Ontology's terms, as in VEP and SnpEff, and ANNOVAR's. Synonymous variants are excluded.
_CODING_PATTERN = (
    "(?i)missense|nonsense$|non_?synonymous|frameshift|in_?frame|stop_?(gain|los)|start_?los"
    "|protein_altering|coding_sequence_variant|transcript_ablation"
)
_SPLICE_PATTERN = r"(?i)splice_(acceptor|donor)(_variant|$|[,;&])|\bsplicing\b"
_SPLICE_SITE_LENGTH = 2
_ALIASES = {
    "consequence": (
        "consequence|most_severe|most_severe_consequence|vep_consequence|exonicfunc*|annotation"
    ),
    "consequence_gene": (
        "gene_most_severe|symbol|gene_symbol|gene_name|gene.refgene|gene|gene_id|mapped_gene"
    ),
    "coding": "coding|is_coding",
    "coding_gene": "coding_variant_gene|coding_gene",
    "splice": "splice_site|is_splice_site",
    "splice_gene": "splice_site_variant_gene|splice_gene",
    "info": "info",
}
# By default, VEP's CSQ and SnpEff's ANN start with allele, consequence, impact, symbol and id.
_INFO_PATTERN = re.compile(r"(?:^|;)(?:CSQ|ANN)=([^;]*)")


class Consequence(NamedTuple):
    row: int  # of the variant
    gene_names: tuple[str, ...]  # symbols or ids; empty for whichever gene contains the variant
    is_splice: bool


def _split_names(text: str) -> tuple[str, ...]:
    names = map(str.strip, re.split("[,;|&]", text))
    return tuple(name for name in names if name.lower() not in (*MISSING_VALUES, "-"))


def _iter_flagged(table: TextTable, flag: str, is_splice: bool) -> Iterator[Consequence]:
    """Read a column of booleans, or else the column of genes that is filled where they are true."""
    gene_field = f"{flag}_gene"
    genes = table.parse_strings(gene_field) if gene_field in table else np.full(len(table), "")
    if flag in table:
        texts, codes = table.factorize(flag)
        is_flagged = np.array([parse_label(text) == 1 for text in texts])[codes]
    else:
        is_flagged = np.array([bool(_split_names(text)) for text in genes])
    for row in np.flatnonzero(is_flagged).tolist():
        yield Consequence(row, _split_names(genes[row]), is_splice)


def _iter_terms(table: TextTable) -> Iterator[Consequence]:
    is_splice = table.match_pattern("consequence", _SPLICE_PATTERN)
    rows = np.flatnonzero(table.match_pattern("consequence", _CODING_PATTERN) | is_splice)
    genes = np.full(len(rows), "")
    if "consequence_gene" in table:
        genes = table.take(rows).parse_strings("consequence_gene")
    for row, text in zip(rows.tolist(), genes):
        yield Consequence(row, _split_names(text), is_splice[row])


def _iter_info_terms(table: TextTable) -> Iterator[Consequence]:
    is_relevant = table.match_pattern("info", _CODING_PATTERN) | table.match_pattern(
        "info", "splice_"
    )
    for row in np.flatnonzero(is_relevant).tolist():
        entries = ",".join(_INFO_PATTERN.findall(table.get_column("info")[row].as_py()))
        for entry in entries.split(","):
            _, terms, _, symbol, gene_id, *_ = (entry + "||||").split("|")
            is_splice = bool(re.search(_SPLICE_PATTERN, terms))
            if is_splice or re.search(_CODING_PATTERN, terms):
                yield Consequence(row, _split_names(f"{symbol},{gene_id}"), is_splice)


def parse_consequences(table: TextTable) -> list[Consequence] | None:
    """List the coding and splice variants of `table`. Return None if it has no such annotation."""
    table = bind_optional_fields(table, _ALIASES)
    sources = [
        _iter_flagged(table, flag, is_splice=flag == "splice")
        for flag in ("coding", "splice")
        if flag in table or f"{flag}_gene" in table
    ]
    if "consequence" in table:
        sources.append(_iter_terms(table))
    if "info" in table and table.match_pattern("info", _INFO_PATTERN.pattern).any():
        sources.append(_iter_info_terms(table))
    return [consequence for source in sources for consequence in source] if sources else None


def read_cds_consequences(gene_path: FilePath, variants: Intervals) -> list[Consequence]:
    """List the variants in a CDS feature of a GTF or GFF3 file, or in a splice site beside one."""
    get_spans = GlobalCoordinates().get_spans
    variant_start, variant_end = get_spans(variants)
    consequences = []
    intronic_rows = set()  # of the variants that are directly beside an exon
    for block in stream_table(gene_path, GENES):
        if "feature_type" not in block:
            break
        features = block[block.match_pattern("feature_type", "(?i)^(cds|exon)$")]
        is_cds = features.match_pattern("feature_type", "(?i)cds")
        start, end = get_spans(features.parse_intervals())
        widened = (start - _SPLICE_SITE_LENGTH, end + _SPLICE_SITE_LENGTH)
        for rows, indices in iter_overlaps((variant_start, variant_end), widened):
            is_beside = (variant_end[rows] <= start[indices]) | (
                variant_start[rows] >= end[indices]
            )
            intronic_rows.update(rows[is_beside & ~is_cds[indices]].tolist())
            symbols, gene_ids, _ = parse_gene_attributes(features.take(indices))
            for index in np.flatnonzero(is_cds[indices]):
                # Ensembl's GFF3 names only a CDS's protein, which identifies no gene.
                has_gene = symbols[index] or re.match(r"ENS[A-Z]*G\d", gene_ids[index])
                names = _split_names(f"{symbols[index]},{gene_ids[index]}") if has_gene else ()
                consequences.append(Consequence(int(rows[index]), names, is_beside[index]))
    return [item for item in consequences if not item.is_splice or item.row in intronic_rows]
