"""Prediction tables: scored links from elements to genes, or any scored table of pairs."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epitool.errors import UserError, require
from epitool.formats.fold_columns import find_role_columns
from epitool.formats.links import MODEL_KEY, ModelTag
from epitool.formats.pair_tables import drop_invalid_rows, is_label_derived
from epitool.formats.tables.known_schemas import BEDPE, PAIRS
from epitool.formats.tables.reader import stream_table
from epitool.formats.tables.regions import expand_region, find_region_columns
from epitool.formats.tables.schema import (
    TableSchema,
    find_column_name,
    is_value,
    normalize_column_name,
    strip_column_name,
)
from epitool.formats.tables.source import TableSource
from epitool.formats.tables.table import TextTable, parse_label
from epitool.genome import BoolArray, StringArray
from epitool.genome.intervals import Intervals

_LINK_FIELDS = ("enhancer_chrom", "enhancer_start", "enhancer_end", "promoter_name")
_GENE_ID_COLUMNS = (
    "targetgeneensemblid|geneensemblid|measuredgeneensemblid|gene_id|ensembl_gene_id|ensembl_id"
)
_GENE_COLUMNS = f"gene|gene_name|gene_symbol|targetgene|target|symbol|{_GENE_ID_COLUMNS}"
_ELEMENT_COLUMNS = "peak*|region*|element*|enhancer*|cre|ccre|ocr|locus|coordinates"
_CELL_COLUMNS = "cell_type|cell|cell_line|samplesummaryshort|predictioncelltype|biosample*|tissue*"
_OPTIONAL_LINK_FIELDS = {"gene_id": _GENE_ID_COLUMNS, "start_site": "targetgenetss|genetss"}
_LINK_HEADERS = {
    "predictions in the layout of ABC and ENCODE-rE2G": "chr|chrom start end targetgene",
    "predictions in IGVF's layout": "elementchr elementstart elementend genesymbol",
    "scores of a CRISPR benchmark": "chrom chromstart chromend measuredgenesymbol",
    "links from elements to genes": (
        f"chr|chrom|chromosome|seqnames start|chromstart end|chromend|stop {_GENE_COLUMNS}"
    ),
}
# Its start and end span the link, from the element's midpoint to the start site.
_SIGNAC_LINKS = TableSchema.from_header(
    "Signac's links", {"element": "peak", "promoter_name": "gene"}, marker_columns=("seqnames",)
)
_REGION_LINKS = TableSchema.from_header(
    "links from regions to genes",
    {"promoter_name": _GENE_COLUMNS},
    _OPTIONAL_LINK_FIELDS,
    marker_columns=(_ELEMENT_COLUMNS,),
)
_PEAK_CONNECTIONS = TableSchema.from_header(
    "connections between peaks", {"element": "peak1", "other_element": "peak2"}
)
_ARCHR_INDICES = TableSchema("ArchR's peak-to-gene links", ("idxATAC", "idxRNA"))
_COORDINATE_LINKS = [
    TableSchema.from_header(name, dict(zip(_LINK_FIELDS, header.split())), _OPTIONAL_LINK_FIELDS)
    for name, header in _LINK_HEADERS.items()
]
_LINK_SCHEMAS = [_SIGNAC_LINKS, *_COORDINATE_LINKS, _REGION_LINKS, _PEAK_CONNECTIONS]
_NAMED_PAIRS = TableSchema("a table of named pairs", ("enhancer_name", "promoter_name"))
PREDICTIONS = replace(
    PAIRS,
    description="a table of pairs or of predictions",
    schemas=[
        _PEAK_CONNECTIONS,
        *PAIRS.schemas,
        _SIGNAC_LINKS,
        *_COORDINATE_LINKS,
        _NAMED_PAIRS,
        _REGION_LINKS,
        _ARCHR_INDICES,
    ],
    header_hint=f"{PAIRS.header_hint}; or chr, start, end, gene; or region, gene; "
    "or enhancer_name, promoter_name",
    reads_all_columns=False,
)

# In order of preference: a method's output often includes the scores that it builds on.
_SCORE_COLUMNS = (
    "score",
    "encode-re2g_extended.score",
    "e2g.score.qnorm",
    "encode-re2g.score.qnorm",
    "encode-re2g.score",
    "e2g.score",
    "abc.score",
    "powerlaw.score",
    "coaccess",  # Cicero
    "correlation",  # ArchR
    "importance_x_rho",  # SCENIC+
    "importance",
)
_BEDPE_NAME_INDEX = 6
_BEDPE_SCORE_INDEX = 7
_BEDPE_HELD_OUT_INDEX = 10  # `predict` appends it to BEDPE's ten columns
_BEDPE_LINKAGE_TYPE_INDEX = 12  # of Cell Ranger ARC
_LINKAGE_TYPES = {"peak-gene", "gene-peak", "peak-peak"}
_SAMPLE_COMMENT_PATTERN = re.compile(r"(?im)^#\s*(?:\w*SampleTermName|BiosampleString):(.+)$")
_MODEL_COMMENT_PATTERN = re.compile(rf"(?m)^#\s*{MODEL_KEY}:(.+)$")
_OUTCOME_PATTERN = re.compile(
    r"label|regulated|significant|(powerat)?effectsize.*|pvalueadjusted|(in)?direct(vsindirect|rate).*"
)
_PREVIEW_CHARS = 20_000
_MAX_CELL_TYPES = 1000  # distinct values to inspect in a column


def is_same_cell_line(cell_name: str, source_name: str) -> bool:
    """Test whether a file's name denotes a cell line, as K-562 and K562_ID_2644 denote K562."""
    words = re.findall(r"[^\W_]+", source_name.casefold())
    return "".join(re.findall(r"[^\W_]+", cell_name.casefold())) in itertools.accumulate(words)


def _bind_cell_column(table: TextTable, cell_names: Collection[str]) -> TextTable:
    """Bind "cell" to the column that names one of `cell_names`, or else has a usual header."""
    stripped_names = list(map(strip_column_name, table.header))
    usual_name = find_column_name(_CELL_COLUMNS, stripped_names)
    indices = [stripped_names.index(usual_name)] if usual_name else []
    bound_indices = set(table.fields.values())
    for index in [*indices, *sorted(table.columns.keys() - bound_indices)]:
        values = table.columns[index].unique()
        is_named = len(values) <= max(1, len(table) // 2) and any(
            not is_value(value) and is_same_cell_line(name, value)
            for value in values[:_MAX_CELL_TYPES].to_pylist()
            for name in cell_names
        )
        is_name_column = table.schema is BEDPE and index == _BEDPE_NAME_INDEX
        if is_named and not is_name_column and not _has_many_suffixes(values, cell_names):
            indices = [index]
            break
    return replace(table, fields=table.fields | {"cell": indices[0]}) if indices else table


def _has_many_suffixes(values: pa.Array, cell_names: Collection[str]) -> bool:
    """Test for identifiers that only start with a cell line's name, such as K562_peak_17."""
    texts = values[:_MAX_CELL_TYPES].to_pylist()
    return any(
        name not in texts and sum(is_same_cell_line(name, text) for text in texts) > 1
        for name in cell_names
    )


def _bind_element_column(table: TextTable) -> TextTable:
    """Bind "element" to the column of regions, in a schema that leaves its header open."""
    if table.schema is _ARCHR_INDICES:
        raise UserError(
            f"{table.display_name} has only indices into ArchR's peakSet and geneSet. Add the "
            "columns 'peak' (as chr1:100-200) and 'gene' from the metadata of the links.",
            code="missing_column",
        )
    if table.schema is not _REGION_LINKS:
        return table
    indices = find_region_columns(table)
    stripped_names = list(map(strip_column_name, table.header))
    if len(indices) > 1:
        indices = [i for i in indices if find_column_name(_ELEMENT_COLUMNS, [stripped_names[i]])]
    require(
        len(indices) == 1,
        f"{table.display_name} must have exactly one column of elements such as chr1:100-200, "
        "or the columns chr, start and end.",
        code="missing_column",
    )
    return replace(table, fields=table.fields | {"element": indices[0]})


def read_first_block(path: Path, cell_names: Collection[str]) -> TextTable:
    """Read the first block of rows, and bind the fields that are identified by their values."""
    table = next(stream_table(path, replace(PREDICTIONS, reads_all_columns=True)))
    table = _bind_cell_column(_bind_element_column(table), cell_names)
    if MODEL_KEY in table.header:
        table = replace(table, fields=table.fields | {"model": table.header.index(MODEL_KEY)})
    return table


def has_coordinates(table: TextTable) -> bool:
    """Test whether the blocks that `stream_predictions` yields have their elements' coordinates."""
    return "enhancer_start" in table or "element" in table


def _find_score_column(table: TextTable) -> str:
    if not table.has_header and len(table.header) > _BEDPE_SCORE_INDEX:
        return str(_BEDPE_SCORE_INDEX + 1)
    columns = {normalize_column_name(name): name for name in table.header}
    known_names = [name for name in _SCORE_COLUMNS if name in columns]
    suffixed_names = [name for name in columns if name.endswith(".score")]
    require(
        known_names or len(suffixed_names) == 1,
        f"{table.display_name} has no column named 'score'. "
        f"Set `score_column` to one of: {', '.join(table.header[:30])}.",
        code="missing_column",
    )
    return columns[(known_names or suffixed_names)[0]]


def _reject_label_derived_score(table: TextTable) -> None:
    """Reject an experiment's outcome as a score. P-values are allowed if there are no labels."""
    has_outcomes = "label" in table or "significant" in map(normalize_column_name, table.header)
    require(
        not (has_outcomes and is_label_derived(table, table.fields["score"])),
        f"{table.display_name}: the column {table.get_column_name('score')!r} derives from the "
        "labels, so it cannot be a score. Name a column of predictions with `score_column`.",
        code="label_derived_column",
    )


def is_outcome_column(column: str) -> bool:
    """Test for the name of a screen's measurement. A predictor may have a plain p-value too."""
    return _OUTCOME_PATTERN.fullmatch(strip_column_name(column)) is not None


def is_additive_score(column: str) -> bool:
    """Test for ABC's scores, which are fractions of a gene's input and add up over elements."""
    return bool(re.match(r"abc\b|abc_|powerlaw", column.lower()))


def is_positives_only(table: TextTable) -> bool:
    """Test whether, in this schema, a pair without a row is predicted to be negative."""
    names = {normalize_column_name(name) for name in table.header}
    is_link_output = {"gene", "gene_id", "distance", "score"} <= names
    return table.schema in _LINK_SCHEMAS or is_link_output or "linkage_type" in table


def has_method_elements(table: TextTable) -> bool:
    """Test for a method's output, whose elements may differ from the benchmark's."""
    return is_positives_only(table) or "link_name" in table or "held_out" in table.header


def read_sample_name(path: Path) -> str | None:
    """Read the cell type from the comments above an IGVF header."""
    match = _SAMPLE_COMMENT_PATTERN.search(TableSource(path).read_preview(_PREVIEW_CHARS))
    return match[1].strip() if match else None


def read_model_tags(path: Path, table: TextTable) -> list[ModelTag]:
    """Read which of epitool's models made the scores, from a column or from IGVF's comments."""
    if "model" in table:
        texts = table.factorize("model")[0]
    else:
        texts = _MODEL_COMMENT_PATTERN.findall(TableSource(path).read_preview(_PREVIEW_CHARS))
    return [tag for text in texts if (tag := ModelTag.from_text(text))]


def has_unordered_anchors(table: TextTable) -> bool:
    """Test for a schema that does not say which of its two regions is the promoter."""
    is_unordered = table.schema is _PEAK_CONNECTIONS or table.schema.description == "BEDPE"
    return is_unordered and "linkage_type" not in table


def swap_anchors(table: TextTable, is_swapped: BoolArray) -> TextTable:
    """Exchange the enhancer's and the promoter's coordinates in the masked rows."""
    columns = dict(table.columns)
    for name in ("chrom", "start", "end"):
        first = table.fields[f"enhancer_{name}"]
        second = table.fields[f"promoter_{name}"]
        columns[first] = pc.if_else(is_swapped, table.columns[second], table.columns[first])
        columns[second] = pc.if_else(is_swapped, table.columns[first], table.columns[second])
    return replace(table, columns=columns)


def _orient_linkages(block: TextTable) -> TextTable:
    """Keep Cell Ranger ARC's rows of a peak and a gene, named "<first><second>", peak first."""
    fields = {"linkage_type": _BEDPE_LINKAGE_TYPE_INDEX, "linkage_name": _BEDPE_NAME_INDEX}
    block = replace(block, fields=block.fields | fields)
    block = block[block.match_pattern("linkage_type", "gene")]
    is_gene_first = block.match_pattern("linkage_type", "gene-peak")
    first, second = (
        pc.replace_substring_regex(block.get_column("linkage_name"), "^<(.*)><(.*)>$", group)
        for group in (r"\1", r"\2")
    )
    genes = pc.if_else(is_gene_first, first, second)
    return swap_anchors(block, is_gene_first).add_column("promoter_name", genes)


def _bind_link_names(block: TextTable) -> TextTable:
    """Bind BEDPE's names of an element and a gene, and the held_out column of epitool's BEDPE."""
    if block.schema is not BEDPE or len(block.header) <= _BEDPE_NAME_INDEX:
        return block
    if len(block.header) > _BEDPE_LINKAGE_TYPE_INDEX:
        types = block.columns[_BEDPE_LINKAGE_TYPE_INDEX].unique().to_pylist()
        if _LINKAGE_TYPES.issuperset(types):
            return _orient_linkages(block)
    names = block.columns[_BEDPE_NAME_INDEX]
    if not pc.all(pc.match_substring(names, "|")).as_py():
        return block
    header = list(block.header)
    if len(header) == _BEDPE_HELD_OUT_INDEX + 1:
        flags = block.columns[_BEDPE_HELD_OUT_INDEX].unique().to_pylist()
        if None not in map(parse_label, flags):
            header[_BEDPE_HELD_OUT_INDEX] = "held_out"
    return replace(
        block, header=tuple(header), fields=block.fields | {"link_name": _BEDPE_NAME_INDEX}
    )


def parse_gene_candidates(table: TextTable) -> list[StringArray]:
    """Parse each reading of the rows' genes. In "a|b", the gene may be either part."""
    if "link_name" not in table:
        return [table.parse_strings("promoter_name")] if "promoter_name" in table else []
    # Older releases of ABC write "GATA1_intergenic|chrX:100-600".
    patterns = (r".*\|", r"(_(promoter|genic|intergenic))?\|.*")
    names = table.get_column("link_name")
    return [
        table.add_column("gene", pc.replace_substring_regex(names, pattern, "")).parse_strings(
            "gene"
        )
        for pattern in patterns
    ]


def _expand_elements(block: TextTable) -> TextTable:
    for field, prefix in (("element", "enhancer_"), ("other_element", "promoter_")):
        if field in block:
            block = expand_region(block, field, prefix)
    return block


def stream_predictions(
    path: Path, first_block: TextTable, requested_columns: Mapping[str, str]
) -> Iterator[TextTable]:
    """Yield blocks of rows with only the required columns.

    `requested_columns` maps fields such as "score" to the user's column. An empty name selects
    the file's default score.
    """
    for field, column in requested_columns.items():
        column = column or _find_score_column(first_block)
        first_block = first_block.bind_field(field, column, f"`{field}_column`")
    if "score" in requested_columns:
        _reject_label_derived_score(first_block)
    bound_fields = (*requested_columns, "cell", "element", "model")
    fields = {field: first_block.fields[field] for field in bound_fields if field in first_block}
    extra_columns = [*fields.values(), *find_role_columns(first_block.header)]
    if first_block.schema is BEDPE:
        indices = (_BEDPE_NAME_INDEX, _BEDPE_HELD_OUT_INDEX, _BEDPE_LINKAGE_TYPE_INDEX)
        extra_columns += [index for index in indices if index < len(first_block.header)]
    for block in stream_table(path, PREDICTIONS, extra_columns):
        block = drop_invalid_rows(replace(block, fields=block.fields | fields))
        yield _bind_link_names(_expand_elements(block))


def parse_promoters(table: TextTable) -> Intervals | None:
    """Parse promoters, or else start sites. A missing site becomes -1, which overlaps nothing."""
    if "promoter_start" in table:
        return table.parse_intervals("promoter_")
    if "start_site" not in table:
        return None
    values = np.nan_to_num(table.parse_floats("start_site"), nan=-1, posinf=-1, neginf=-1)
    sites = values.astype(np.int64)
    return replace(table.parse_intervals("enhancer_"), start=sites, end=sites + 1)
