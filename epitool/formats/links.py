"""Output tables of scored links: epitool's TSV, BEDPE, UCSC interact, ENCODE-rE2G and IGVF."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epitool import __version__
from epitool.formats.tables.writer import attach_header_text, build_coordinate_columns
from epitool.genome import Array, BoolArray, FloatArray, StringArray
from epitool.genome.assemblies import get_assembly, normalize_contig_name
from epitool.genome.genes import VERSIONED_ID_PATTERN
from epitool.genome.intervals import GlobalCoordinates, Intervals
from epitool.genome.pairs import Pairs

# The other styles have a column for the class, or a fixed layout.
_TSV_ONLY_COLUMNS = ("element_class", "expression_probability")
# The e2g column and the IGVF header key of a ModelTag. The CRISPR benchmark's reader of e2g files
# accepts further columns but no comments, and its reader of IGVF files skips all comments.
MODEL_KEY = "Model"


@dataclass(frozen=True)
class ModelTag:
    """A model's name and digest, which are written as "name@digest"."""

    name: str
    digest: str

    def __str__(self) -> str:
        return f"{self.name}@{self.digest}"

    @classmethod
    def from_text(cls, text: str) -> Self | None:
        match = re.fullmatch(r"(.+)@([0-9a-f]{16})", text.strip())
        return cls(match[1], match[2]) if match else None


@dataclass(frozen=True)
class ScoredLinks:
    """Columns with one value per link. Strings are Arrow arrays, with null for unknown values."""

    enhancers: Intervals
    promoters: Intervals  # their midpoints are the start sites
    score: FloatArray
    enhancer_name: pa.Array
    element_class: pa.Array
    gene: pa.Array
    gene_id: pa.Array
    strand: pa.Array  # of the gene: "+", "-" or "."
    extra_columns: Mapping[str, Any] = field(default_factory=dict)  # appended if the style allows

    def __len__(self) -> int:
        return len(self.score)

    @classmethod
    def from_pairs(cls, pairs: Pairs, score: FloatArray, **extra_columns: Array) -> Self:
        """Build links. An enhancer without a name is named "chrom:start-end"."""
        enhancers = pairs.enhancer.pair_intervals
        promoters = pairs.promoter.pair_intervals
        names = {
            name: build_string_column(values, len(pairs)) for name, values in pairs.names.items()
        }
        nulls = build_string_column(None, len(pairs))
        gene_id = names.get("gene_id", nulls)
        return cls(
            enhancers,
            promoters,
            score,
            enhancer_name=pc.coalesce(
                names.get("enhancer_name", nulls), _format_regions(enhancers)
            ),
            element_class=build_string_column("enhancer", len(pairs)),
            gene=names.get("promoter_name") or _format_regions(promoters),
            gene_id=pc.replace_substring_regex(gene_id, VERSIONED_ID_PATTERN, r"\1"),
            strand=build_string_column(".", len(pairs)),
            extra_columns=extra_columns,
        )

    def is_interchromosomal(self) -> BoolArray:
        coordinates = GlobalCoordinates()
        return coordinates.get_offsets(self.enhancers) != coordinates.get_offsets(self.promoters)

    def compute_distances(self) -> pa.Array:
        return pa.array(
            abs(self.enhancers.midpoint - self.promoters.midpoint), mask=self.is_interchromosomal()
        )


@dataclass(frozen=True)
class LinkMetadata:
    """The values in the header of a file of links."""

    model: str
    cell: str | StringArray | None = None  # one name, or a name per link
    assembly: str | None = None
    threshold: float | None = None  # the minimum score of the listed links
    model_digest: str | None = None
    samples: tuple[str, ...] = ()  # of the whole file, if it has the tables of many

    def format_model_tag(self) -> str | None:
        """Format the model's tag, without the directory of a model file."""
        return self.model_digest and str(ModelTag(Path(self.model).name, self.model_digest))


def build_string_column(value: str | StringArray | None, row_count: int) -> pa.Array:
    """Build a column from a constant or from per-row values. Empty strings become null."""
    if isinstance(value, np.ndarray):
        return pa.array(value, pa.string(), mask=value == "")
    return pa.repeat(pa.scalar(value or None, pa.string()), row_count)


def _build_chrom_column(intervals: Intervals) -> pa.Array:
    return pa.array(intervals.contigs, pa.string()).take(intervals.contig)


def _format_regions(intervals: Intervals) -> pa.Array:
    start, end = (pa.array(bound).cast(pa.string()) for bound in (intervals.start, intervals.end))
    return pc.binary_join_element_wise(_build_chrom_column(intervals), ":", start, "-", end, "")


def _join_names(first: pa.Array, second: pa.Array, separator: str) -> pa.Array:
    return pc.binary_join_element_wise(first.fill_null("."), second.fill_null("."), separator)


def _to_ucsc_contigs(intervals: Intervals) -> Intervals:
    """Rename chromosomes to chr1, chrX and chrM. Scaffolds keep their names."""

    def to_ucsc_name(name: str) -> str:
        normalized = normalize_contig_name(name).replace("MT", "M")
        return (
            f"chr{normalized}" if normalized.isdecimal() or normalized in ("X", "Y", "M") else name
        )

    return replace(intervals, contigs=tuple(map(to_ucsc_name, intervals.contigs)))


def _to_header_value(text: str) -> str:
    return " ".join(text.replace('"', "'").split())


def _build_tsv(links: ScoredLinks, metadata: LinkMetadata) -> pa.Table:
    columns = {
        **build_coordinate_columns(links.enhancers, links.promoters),
        "enhancer_name": links.enhancer_name,
        "gene": links.gene,
        "gene_id": links.gene_id,
        "distance": links.compute_distances(),
        "score": links.score,
    }
    return pa.table({**columns, **links.extra_columns})


def _build_bedpe(links: ScoredLinks, metadata: LinkMetadata) -> pa.Table:
    columns = {
        **build_coordinate_columns(links.enhancers, links.promoters),
        "name": _join_names(links.enhancer_name, links.gene, "|"),
        "score": links.score,
        "strand1": build_string_column(".", len(links)),
        "strand2": links.strand,
    }
    return attach_header_text(pa.table({**columns, **links.extra_columns}), "")


def _build_interact(links: ScoredLinks, metadata: LinkMetadata) -> pa.Table:
    """Build UCSC's 18 columns, from the element to the gene. Unscored links are omitted."""

    def to_token(text: pa.Array) -> pa.Array:
        return pc.replace_substring_regex(text.fill_null("."), r"\s", "_")

    source = _to_ucsc_contigs(links.enhancers)
    target = _to_ucsc_contigs(links.promoters)
    is_trans = links.is_interchromosomal()
    has_score = ~np.isnan(links.score)
    columns = {
        "chrom": _build_chrom_column(source),
        "chromStart": np.where(is_trans, source.start, np.minimum(source.start, target.start)),
        "chromEnd": np.where(is_trans, source.end, np.maximum(source.end, target.end)),
        "name": to_token(
            _join_names(links.extra_columns.get("variant", links.enhancer_name), links.gene, "/")
        ),
        "score": np.rint(1000 * np.nan_to_num(links.score).clip(0, 1)).astype(np.int64),
        "value": links.score,
        "exp": to_token(build_string_column(metadata.cell, len(links))),
        "color": build_string_column("0", len(links)),
        "sourceChrom": _build_chrom_column(source),
        "sourceStart": source.start,
        "sourceEnd": source.end,
        "sourceName": to_token(links.enhancer_name),
        "sourceStrand": build_string_column(".", len(links)),
        "targetChrom": _build_chrom_column(target),
        "targetStart": target.start,
        "targetEnd": target.end,
        "targetName": to_token(links.gene),
        "targetStrand": links.strand,
    }
    table = pa.table(columns).filter(has_score)
    if is_trans.any():
        # A link between two chromosomes has a record on each.
        target_span = {
            "chrom": _build_chrom_column(target),
            "chromStart": target.start,
            "chromEnd": target.end,
        }
        table = pa.concat_tables(
            [table, pa.table(columns | target_span).filter(has_score & is_trans)]
        )
    is_named = isinstance(metadata.cell, str) and not metadata.samples
    name = _to_header_value(str(metadata.cell) if is_named else "epitool")
    settings = (
        f'track type=interact name="{name} links"',
        f'description="Links by epitool, model {_to_header_value(metadata.model)}"',
        "interactDirectional=true useScore=on maxHeightPixels=200:100:50 visibility=full",
    )
    return attach_header_text(table, " ".join(settings) + "\n")


def _build_e2g(links: ScoredLinks, metadata: LinkMetadata) -> pa.Table:
    columns = {
        "chr": _build_chrom_column(_to_ucsc_contigs(links.enhancers)),
        "start": links.enhancers.start,
        "end": links.enhancers.end,
        "name": links.enhancer_name,
        "class": links.element_class,
        "TargetGene": links.gene,
        "TargetGeneEnsemblID": links.gene_id,
        "TargetGeneTSS": links.promoters.midpoint,
        "CellType": build_string_column(metadata.cell, len(links)),
        "Score": links.score,
        "DistanceToTSS": links.compute_distances(),
        **links.extra_columns,
        MODEL_KEY: build_string_column(metadata.format_model_tag(), len(links)),
    }
    return pa.table(columns)


def _build_igvf(links: ScoredLinks, metadata: LinkMetadata) -> pa.Table:
    elements = _to_ucsc_contigs(links.enhancers)
    columns = {
        "ElementChr": _build_chrom_column(elements),
        "ElementStart": elements.start,
        "ElementEnd": elements.end,
        "ElementName": _format_regions(elements),
        "ElementClass": links.element_class,
        "GeneSymbol": links.gene,
        "GeneEnsemblID": links.gene_id,
        "GeneTSS": links.promoters.midpoint,
        "Score": links.score,
        **links.extra_columns,
    }
    cell = metadata.cell
    if isinstance(cell, np.ndarray):
        columns["SampleSummaryShort"] = build_string_column(cell, len(links))
        cell = ", ".join(dict.fromkeys(cell))
    threshold = metadata.threshold
    if metadata.samples:
        cell = ", ".join(metadata.samples)
        threshold = None  # each sample has its own
    header_fields = {
        "Source": f"epitool {metadata.model}",
        "Version": __version__,
        MODEL_KEY: metadata.format_model_tag(),
        "GenomeReference": metadata.assembly and get_assembly(metadata.assembly).official_name,
        "SampleAgnostic": "False",
        # Versions of the format, and of the benchmark that reads it, use different keys.
        **dict.fromkeys(("BiosampleTermName", "SampleTermName", "SampleSummaryShort"), cell),
        "ScoreType": "positive_score",
        "ScoreThreshold": None if threshold is None else f"{threshold:g}",
    }
    lines = [f"# {key}: {_to_header_value(value)}" for key, value in header_fields.items() if value]
    return attach_header_text(pa.table(columns), "\n".join([*lines, "\t".join(columns)]) + "\n")


_TABLE_BUILDERS: dict[str, Callable[[ScoredLinks, LinkMetadata], pa.Table]] = {
    "tsv": _build_tsv,
    "bedpe": _build_bedpe,
    "interact": _build_interact,
    "e2g": _build_e2g,
    "igvf": _build_igvf,
}


def build_link_table(style: str, links: ScoredLinks, metadata: LinkMetadata) -> pa.Table:
    """Build the columns and header text of one of `settings.LINK_STYLES`."""
    if style != "tsv":
        columns = links.extra_columns
        kept_columns = {name: columns[name] for name in columns if name not in _TSV_ONLY_COLUMNS}
        links = replace(links, extra_columns=kept_columns)
    return _TABLE_BUILDERS[style](links, metadata)
