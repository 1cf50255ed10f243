"""Gene annotations in any supported schema (GTF and GFF3 too), promoters, and gene classes."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epitool.errors import require
from epitool.formats.files import FilePath
from epitool.formats.gff import (
    EXON,
    GENE,
    TRANSCRIPT,
    is_gff_data_frame,
    parse_attribute,
    parse_gene_attributes,
    parse_gene_keys,
    parse_levels,
    select_gene_features,
)
from epitool.formats.peaks import NamedIntervals, build_named_intervals, fill_missing_names
from epitool.formats.tables.columns import is_saf_header
from epitool.formats.tables.finders import TRANSCRIPT_ID_PATTERN
from epitool.formats.tables.known_schemas import GENES
from epitool.formats.tables.overrides import FormatOverride
from epitool.formats.tables.reader import concatenate_blocks, read_table, stream_table
from epitool.formats.tables.schema import TableSchema, strip_column_name
from epitool.formats.tables.table import TextTable, format_count
from epitool.genome import BoolArray, IndexArray, IntArray, StringArray
from epitool.genome.genes import VERSIONED_ID_PATTERN, Genes
from epitool.genome.intervals import (
    CONTIG_BITS,
    GlobalCoordinates,
    Intervals,
    cluster_overlaps,
    factorize_keys,
    hash_integers,
)
from epitool.runtime.progress import log_info, log_warning

# Takes windows, their strands, the file's name and the user's offset. Returns sites and strands.
type SiteLocator = Callable[
    [Intervals, IntArray, str, int | None], tuple[IntArray, IntArray] | None
]

_GENE_CLASSES = TableSchema("a table of gene classes", ("targetgene", "is_ubiquitous_uniform"))
_DATE_PATTERN = r"(?i)^(\d\d?-(mar|sep|oct|dec)|(mar|sep|oct|dec)-\d\d|\d{4}-\d\d-\d\d.*)$"
_MAX_GENE_GAP = 1_000_000  # bp; rows of one name with a larger gap are different genes
_MAX_PROMOTER_WIDTH = 5_000
_MAX_FIXED_WINDOW_WIDTH = 10_001  # of promoters that all have the same width
_MIN_FIXED_WINDOW_COUNT = 20
# Yeast's and Arabidopsis's genes are short too, so a list of this many rows must be narrower.
_MIN_GENOME_ROWS = 1_000
_MAX_GENOME_PROMOTER_WIDTH = 1_000
_MIN_EXON_WIDTH = 50  # the median; CAGE's clusters of start sites are narrower
_STRAND_REMEDY = "Use GTF, GFF3, or BED with + or - in column 6."


def _merge_exon_lists(table: TextTable) -> TextTable:
    """Merge the semicolon-separated exons that featureCounts lists in each cell."""
    if "strand" not in table or not table.match_pattern("strand", ";").any():
        return table
    for field in ("start", "end"):
        is_list = table.match_pattern(field, r"^\d+(;\d+)*$")
        table.reject_rows(~is_list, field, "which is not a list of positions")
    fields = ("chrom", "strand", "start", "end")
    genes = []
    for cells in zip(*map(table.parse_unique_strings, fields)):
        exons = list(zip(*(cell.split(";") for cell in cells)))
        # A gene on both X and Y lists the exons of both.
        _, _, starts, ends = zip(*(exon for exon in exons if exon[:2] == exons[0][:2]))
        genes.append((*exons[0][:2], min(starts, key=int), max(ends, key=int)))
    for field, values in zip(fields, zip(*genes)):
        table = table.add_column(field, values)
    return table


def parse_gene_format(
    text: str | None, parameter: str, has_upstream: bool = True
) -> FormatOverride:
    keys = ["name", "gene_id", "strand"] + ["upstream"] * has_upstream
    return FormatOverride.parse(text, f"`{parameter}`", ("genes", "exons", "promoters"), keys)


def _read_gene_table(path: FilePath, override: FormatOverride) -> TextTable:
    family = override.restrict_family(GENES)
    blocks: Iterator[TextTable] = map(override.apply, stream_table(path, family))
    first_block = next(blocks)
    blocks = itertools.chain([first_block], blocks)
    if is_gff_data_frame(first_block):
        fields = {**first_block.fields, "feature_type": first_block.fields["feature"]}
        return select_gene_features(replace(block, fields=fields) for block in blocks)
    if "feature_type" in first_block:
        return select_gene_features(blocks)
    table = concatenate_blocks(blocks, path)
    if "pos" in table:
        bounds = dict.fromkeys(("start", "end"), table.fields["pos"])
        return replace(table, fields=table.fields | bounds)
    return _merge_exon_lists(table)


def _parse_optional_strings(table: TextTable, field: str) -> StringArray:
    if field not in table:
        return np.full(len(table), "", object)
    return np.where(table.match_pattern(field, r"^\s*(\.|NA)\s*$"), "", table.parse_strings(field))


def _encode_keys(keys: StringArray) -> IntArray:
    """Map equal keys to equal integers. Each empty key gets a unique one."""
    codes = np.asarray(pa.array(keys, pa.string()).dictionary_encode().indices, np.int64)
    return np.where(keys == "", len(keys) + np.arange(len(keys)), codes)


def _group_rows(
    keys: StringArray, intervals: Intervals, strand: IntArray
) -> tuple[IndexArray, IndexArray]:
    """Group nearby rows by key and strand. Return each group's first row, and each row's group."""
    chromosome = GlobalCoordinates().get_offsets(intervals).astype(np.uint64)
    hashes = hash_integers(_encode_keys(keys)) + chromosome + (strand > 0).astype(np.uint64)
    offset = factorize_keys(hashes)[1] << CONTIG_BITS
    clusters = cluster_overlaps(offset + intervals.start, offset + intervals.end + _MAX_GENE_GAP)
    return factorize_keys(clusters)


def _compute_group_spans(
    intervals: Intervals, first_rows: IndexArray, group_indices: IndexArray
) -> Intervals:
    start = intervals.start[first_rows]
    end = intervals.end[first_rows]
    np.minimum.at(start, group_indices, intervals.start)
    np.maximum.at(end, group_indices, intervals.end)
    return replace(intervals[first_rows], start=start, end=end)


def _strip_id_versions(ids: StringArray) -> StringArray:
    stripped = pc.replace_substring_regex(pa.array(ids, pa.string()), VERSIONED_ID_PATTERN, r"\1")
    return np.asarray(stripped)


def _build_genes(
    intervals: Intervals,
    strand: IntArray,
    sites: IntArray | None,
    first_rows: IndexArray,
    gene_indices: IndexArray,
    attributes: Sequence[StringArray],
) -> Genes:
    """Build genes from rows that each give a start site, by default the 5' end.

    `attributes` are per gene.
    """
    symbol, gene_id, gene_type = attributes
    body = _compute_group_spans(intervals, first_rows, gene_indices)
    symbol = _strip_id_versions(symbol)
    gene_id = _strip_id_versions(gene_id)
    is_id = np.asarray(pc.match_substring_regex(pa.array(symbol, pa.string()), r"^ENS[A-Z]*G\d+$"))
    gene_id = np.where(is_id & (gene_id == ""), symbol, gene_id)
    symbol = fill_missing_names(body, np.where(symbol == "", gene_id, symbol))
    if sites is None:
        sites = np.select(
            [strand > 0, strand < 0], [intervals.start, intervals.end - 1], intervals.midpoint
        )
    order = np.lexsort((np.where(strand < 0, -sites, sites), gene_indices))
    order = order[factorize_keys((gene_indices[order] << CONTIG_BITS) + sites[order])[0]]
    is_coding = gene_type == "protein_coding"
    return Genes(
        body,
        symbol,
        gene_id,
        strand[first_rows],
        gene_indices[order],
        sites[order],
        is_coding if is_coding.any() else None,
    )


@dataclass(frozen=True)
class _Features:
    """The rows of an annotation in any schema: genes, transcripts, exons or promoters."""

    table: TextTable
    intervals: Intervals
    strand: IntArray
    gene_keys: StringArray  # equal for the rows of one gene
    is_gene: BoolArray  # the row has its gene's attributes
    is_exon: BoolArray

    @property
    def widths(self) -> IntArray:
        return self.intervals.end - self.intervals.start


def _have_one_width(widths: IntArray) -> bool:
    return bool(np.mean(widths == np.median(widths)) >= 0.9)


def _are_fixed_windows(widths: IntArray) -> bool:
    is_window_width = 1 < np.median(widths) <= _MAX_FIXED_WINDOW_WIDTH
    return bool(
        len(widths) >= _MIN_FIXED_WINDOW_COUNT and is_window_width and _have_one_width(widths)
    )


def _parse_labels(table: TextTable) -> list[StringArray]:
    """Parse each row's gene symbol, gene ID and gene type."""
    if "feature_type" in table:
        return parse_gene_attributes(table)
    symbol, gene_id, gene_type = (
        _parse_optional_strings(table, field) for field in ("name", "gene_id", "gene_type")
    )
    if "name" not in table and is_saf_header(table.header):
        return [gene_id, symbol, gene_type]  # SAF's GeneID is any name
    return [symbol, gene_id, gene_type]


def _parse_integer_lists(table: TextTable, field: str) -> tuple[IndexArray, IntArray]:
    """Parse cells such as "1,2,". Return the row of each value, and the values."""
    is_list = table.match_pattern(field, r"^(\d{1,10},)*\d{0,10}$")
    table.reject_rows(~is_list, field, "which is not a list of positions")
    lists = pc.split_pattern(pc.utf8_rtrim(table.get_column(field), ","), ",")
    values = pc.if_else(pc.equal(lists.flatten(), ""), "0", lists.flatten()).cast("int64")
    return np.asarray(lists.value_parent_indices()), np.asarray(values)


def _group_transcripts(table: TextTable, intervals: Intervals, strand: IntArray) -> IndexArray:
    """Return the first row of each transcript's gene. Its transcripts share exon boundaries."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    row_count = len(table)
    rows: IndexArray = np.arange(row_count)
    starts = intervals.start
    ends = intervals.end
    if "first_list" in table and "second_list" in table:
        first_rows, first = _parse_integer_lists(table, "first_list")
        second_rows, second = _parse_integer_lists(table, "second_list")
        if np.array_equal(first_rows, second_rows):
            rows = first_rows
            is_bed12 = second[0] == 0  # sizes and offsets, and not genePred's starts and ends
            starts = intervals.start[rows] + second if is_bed12 else first
            ends = starts + first if is_bed12 else second
    offsets = GlobalCoordinates().get_offsets(intervals)[rows]
    keys = np.concatenate([offsets + starts, offsets + ends - 1]) * np.tile(strand[rows] | 1, 2)
    boundaries = row_count + np.unique(keys, return_inverse=True)[1]
    size = int(boundaries.max()) + 1
    graph = coo_array((np.ones(len(keys), bool), (np.tile(rows, 2), boundaries)), (size, size))
    labels = connected_components(graph, directed=False)[1][:row_count]
    first_rows, gene_indices = factorize_keys(labels.astype(np.int64))
    return first_rows[gene_indices]


def _are_exons(features: _Features) -> bool:
    """Test whether most genes have several rows, none of which spans half of the gene."""
    if _have_one_width(features.widths) and not is_saf_header(features.table.header):
        return False  # windows around several start sites
    if not features.strand.any() or np.median(features.widths) < _MIN_EXON_WIDTH:
        return False
    first_rows, gene_indices = _group_rows(features.gene_keys, features.intervals, features.strand)
    spans = _compute_group_spans(features.intervals, first_rows, gene_indices)
    max_widths = np.zeros(len(first_rows), np.int64)
    np.maximum.at(max_widths, gene_indices, features.widths)
    # Most non-coding genes have one exon, so a quarter of all genes is enough.
    return bool(np.mean(2 * max_widths < spans.end - spans.start) > 0.25)


def _parse_features(table: TextTable, override: FormatOverride) -> _Features:
    if "feature_type" in table:
        table, keys = parse_gene_keys(table)
        levels = parse_levels(table)
    else:
        symbol, gene_id, _ = _parse_labels(table)
        keys = symbol + gene_id
        levels = np.full(len(table), TRANSCRIPT)
    intervals = table.parse_intervals()
    strand = table.parse_strands()
    features = _Features(table, intervals, strand, keys, levels == GENE, levels == EXON)
    if "feature_type" in table:
        return features
    are_exons = override.kind == "exons" if override.kind else _are_exons(features)
    return replace(features, is_exon=np.full(len(table), are_exons))


def _has_windows(features: _Features, override: FormatOverride) -> bool:
    """Test whether the rows are promoter windows, as opposed to genes or their parts."""
    if override.kind or override.upstream is not None:
        return override.kind in (None, "promoters")
    table = features.table
    widths = features.widths
    if features.is_exon.any() or "pos" in table:
        return False
    if _are_fixed_windows(widths):
        return True
    has_gene_model = (
        "feature_type" in table
        or "first_list" in table
        or is_saf_header(table.header)
        or re.match(
            "tx|transcript|gene|startposition", strip_column_name(table.get_column_name("start"))
        )
    )
    if has_gene_model:
        return False
    is_genome = len(widths) >= _MIN_GENOME_ROWS and np.mean(widths == np.median(widths)) < 0.1
    max_width = _MAX_GENOME_PROMOTER_WIDTH if is_genome else _MAX_PROMOTER_WIDTH
    return bool(not features.strand.any() or np.percentile(widths, 75) <= max_width)


def _collapse_features(features: _Features) -> Genes:
    """Collapse exons to transcripts, and transcripts to genes with a start site for each."""
    table = features.table
    intervals = features.intervals
    strand = features.strand
    keys = features.gene_keys
    # Only a transcript's first exon gives a start site, so extend each exon to its transcript.
    exon_rows = np.flatnonzero(features.is_exon)
    if len(exon_rows):
        transcripts = np.asarray(
            parse_attribute(table[features.is_exon], "transcript_id", "Parent")
        )
        transcripts = np.where(transcripts == "", keys[exon_rows], transcripts)
        exons = intervals[exon_rows]
        first_exons, transcript_indices = _group_rows(transcripts, exons, strand[exon_rows])
        spans = _compute_group_spans(exons, first_exons, transcript_indices)[transcript_indices]
        intervals = replace(intervals, start=intervals.start.copy(), end=intervals.end.copy())
        intervals.start[exon_rows] = spans.start
        intervals.end[exon_rows] = spans.end
    is_transcript_id = re.compile(TRANSCRIPT_ID_PATTERN).fullmatch
    if "gene_id" not in table and all(map(is_transcript_id, keys[:20])):
        keys = keys[_group_transcripts(table, intervals, strand)]
        log_info(
            f"{table.display_name} names transcripts but no genes. Transcripts that share an exon "
            "boundary are one gene, which is named after the first.",
            code="genes_from_transcripts",
        )
    first_rows, gene_indices = _group_rows(keys, intervals, strand)
    # Attributes come from the gene's row, even if its transcripts precede it.
    gene_rows = np.flatnonzero(features.is_gene)
    first_rows[gene_indices[gene_rows]] = gene_rows
    # BioMart lists each transcript's start site beside the bounds of its gene.
    has_sites = "site" in table and table.schema.one_based and "pos" not in table
    sites = table.parse_integers("site") - 1 if has_sites else None
    labels = _parse_labels(table.take(first_rows))
    return _build_genes(intervals, strand, sites, first_rows, gene_indices, labels)


def _drop_unstranded_rows(table: TextTable) -> TextTable:
    """Drop the rows without a strand. If no row has one, they must be promoters."""
    strand = table.parse_strands()
    if strand.any():
        is_zero = table.match_pattern("strand", r"^\s*0\s*$")
        require(
            not is_zero.any() or (strand < 0).any(),
            f"{table.display_name}: {table.get_column_name('strand')} has the values 0 and 1, "
            "which are ambiguous: in HOMER's files 1 is the minus strand. Replace them by + and -.",
            code="ambiguous_strand",
        )
        return table.drop_rows(strand == 0, "without a strand")
    intervals = table.parse_intervals()
    widths = intervals.end - intervals.start
    are_short = _are_fixed_windows(widths) or np.percentile(widths, 75) <= _MAX_PROMOTER_WIDTH
    are_peaks = bool(table.schema.positions) and not table.has_header and len(table.header) > 6
    require(
        are_short and not are_peaks,
        f"{table.display_name} has no strands, so start sites are unknown. {_STRAND_REMEDY}",
        code="missing_strand",
    )
    return table


def _parse_genes(features: _Features) -> Genes:
    table = features.table
    genes = _collapse_features(features)
    site_count = format_count(len(genes.site), "start site")
    table.log_summary(f"{format_count(len(genes), 'gene')} with {site_count}")
    symbols = pa.array(genes.symbol, pa.string())
    is_date = np.asarray(pc.match_substring_regex(symbols, _DATE_PATTERN))
    if is_date.any():
        log_warning(
            f"{table.display_name}: a spreadsheet has converted "
            f"{format_count(is_date.sum(), 'gene name')} to dates, such as "
            f"{genes.symbol[is_date][0]!r}. Use the original file.",
            code="gene_name_is_date",
        )
    return genes


def read_genes(
    path: FilePath, override: FormatOverride | None = None, locate_sites: SiteLocator | None = None
) -> Genes:
    """Read genes. A row's start site is its 5' end, or its midpoint if it has no strand.

    `locate_sites` may give other sites, if the rows are promoter windows.
    """
    override = override or FormatOverride()
    features = _parse_features(_drop_unstranded_rows(_read_gene_table(path, override)), override)
    if locate_sites and np.median(features.widths) > 2 and _has_windows(features, override):
        name = features.table.display_name
        if located := locate_sites(features.intervals, features.strand, name, override.upstream):
            sites, strand = located
            intervals = replace(features.intervals, start=sites, end=sites + 1)
            features = replace(features, intervals=intervals, strand=strand)
    return _parse_genes(features)


def _parse_promoters(features: _Features) -> NamedIntervals:
    table = features.table
    symbol, gene_id, _ = _parse_labels(table)
    promoters = build_named_intervals(features.intervals, np.where(symbol == "", gene_id, symbol))
    median_width = np.median(promoters.intervals.end - promoters.intervals.start)
    require(
        median_width <= 2 * _MAX_FIXED_WINDOW_WIDTH,
        f"{table.display_name} seems to hold gene bodies (median width {median_width:,.0f} bp), "
        f"but has no strands, so start sites are unknown. {_STRAND_REMEDY}",
        code="missing_strand",
    )
    table.log_summary(f"{format_count(len(promoters.name), 'promoter')} as they are")
    return promoters


def read_promoters(
    path: FilePath, flank: int, override: FormatOverride | None = None
) -> NamedIntervals:
    """Read promoters unchanged, or from genes each start site with `flank` bp on both sides."""
    override = override or FormatOverride()
    table = _read_gene_table(path, override)
    features = _parse_features(table, override)
    if _has_windows(features, override):
        require(
            not flank,
            f"`promoter_flank={flank}` applies only to genes, but {table.display_name} holds "
            "promoters, which are used unchanged.",
            code="unused_option",
        )
        return _parse_promoters(features)
    if not features.strand.all():
        features = _parse_features(_drop_unstranded_rows(table), override)
    genes = _parse_genes(features)
    sites = genes.start_sites
    gene_indices = genes.site_gene
    if features.is_gene.any():
        first_sites = factorize_keys(gene_indices)[0]
        sites = sites[first_sites]
        gene_indices = gene_indices[first_sites]
    windows = replace(sites, start=np.maximum(sites.start - flank, 0), end=sites.end + flank)
    gene_id = genes.gene_id[gene_indices] if (genes.gene_id != "").any() else None
    return build_named_intervals(windows, genes.symbol[gene_indices], gene_id)


def read_ubiquitous_genes(path: FilePath) -> frozenset[str]:
    """Read the symbols of the genes that are expressed ubiquitously and uniformly."""
    table = read_table(path, _GENE_CLASSES)
    table = table.drop_rows(table.is_missing("is_ubiquitous_uniform"), "without a class")
    table.log_summary()
    is_ubiquitous = table.parse_labels("is_ubiquitous_uniform") == 1
    return frozenset(table.parse_strings("targetgene")[is_ubiquitous])
