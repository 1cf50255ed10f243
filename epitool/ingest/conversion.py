"""Reading and validating a user's files of pairs, as cell lines that are ready to be stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from epitool import settings
from epitool.errors import require
from epitool.features.base import FeatureColumn, Features
from epitool.formats import onehot, pair_tables
from epitool.formats.chains import LiftoverChain
from epitool.formats.files import get_display_name, read_magic_bytes
from epitool.formats.genomes import open_genome
from epitool.formats.pair_tables import parse_anchors, parse_features
from epitool.formats.tables.known_schemas import CRISPR
from epitool.formats.tables.table import TextTable
from epitool.genome.assemblies import resolve_assembly
from epitool.genome.intervals import GlobalCoordinates, Intervals
from epitool.genome.sequence import Genome, NullGenome
from epitool.registry import Target
from epitool.runtime.progress import log_warning
from epitool.sample.validation.inputs import ELEMENTS, InputProfile
from epitool.sample.validation.pairs import validate_contig_bounds
from epitool.store.cells import write_pairs, write_sequence_pairs
from epitool.store.entry import StagedEntry
from epitool.store.names import check_name
from epitool.store.records import CellRecord

# Writes a cell line that has already been validated.
type CellWriter = Callable[[StagedEntry[CellRecord]], CellRecord]
type CellWriters = dict[str, CellWriter]  # by the cell line's name


@dataclass(frozen=True)
class ConversionOptions:
    """What determines the stored data, besides the inputs' content.

    The fields' names and values are part of the cache key.
    """

    cells: tuple[str, ...]
    file_name: str | None  # up to the first dot
    assembly: str | None  # stated by the user
    named_assembly: str | None  # inferred from the file name
    target: Target | None
    chromosomes: tuple[str, ...]
    lengths: tuple[int | None, int | None]
    channel_order: str | None
    channel_check: bool
    label_column: str | None
    feature_columns: tuple[str, ...]


@dataclass(frozen=True)
class Conversion:
    """One input: a table, an HDF5 file, a set of .npy files, or paired FASTA and its labels."""

    files: Sequence[Path]
    options: ConversionOptions
    is_paired_fasta: bool = False

    @property
    def display_name(self) -> str:
        return get_display_name(self.files[0])

    @property
    def is_table(self) -> bool:
        one_hot_prefixes = (onehot.HDF5_MAGIC_BYTES, onehot.NPY_MAGIC_BYTES)
        is_one_hot = read_magic_bytes(self.files[0]).startswith(one_hot_prefixes)
        return not self.is_paired_fasta and not is_one_hot


@dataclass(frozen=True)
class _CellTable:
    """The rows of one cell line in a pair table."""

    name: str
    table: TextTable
    options: ConversionOptions
    assembly: str | None


def _resolve_names(
    conversion: Conversion, file_cells: Sequence[str | None]
) -> dict[str, str | None]:
    """Map each name to store to its cell line among `file_cells`, where None is an unnamed one."""
    cells = conversion.options.cells
    if len(file_cells) > 1:
        missing_names = [name for name in cells if name not in file_cells]
        require(
            not missing_names,
            f"{conversion.display_name} has no cell line {', '.join(missing_names)}. "
            f"Choose `cells` from: {', '.join(map(str, file_cells))}.",
            code="unknown_cell",
        )
        return {check_name("cell line", str(name)): name for name in cells or file_cells}
    require(
        len(cells) < 2,
        f"{conversion.display_name} has one cell line, but `cells` has {len(cells)} names.",
        code="cell_count_mismatch",
    )
    name = cells[0] if cells else file_cells[0] or conversion.options.file_name
    require(name is not None, "Name the cell line with `cells`.", code="missing_cell_name")
    return {check_name("cell line", str(name)): file_cells[0]}


def _infer_assembly(
    table: TextTable, options: ConversionOptions, chain: LiftoverChain | None
) -> str | None:
    """Get the table's assembly before liftover: as stated, else by content, else by file name."""
    # With a chain, the stated assembly may be the liftover's target.
    if options.assembly and not (chain and options.assembly == chain.target_assembly):
        return options.assembly
    intervals = Intervals.concatenate(parse_anchors(table))
    content_assembly = InputProfile(table.display_name, ELEMENTS, intervals).content_assembly
    if content_assembly and options.named_assembly not in (None, content_assembly):
        log_warning(
            f"The name of {table.display_name} indicates {options.named_assembly}, but its "
            f"coordinates fit only {content_assembly}.",
            code="filename_assembly_mismatch",
        )
    return content_assembly or options.named_assembly


def _filter_chromosomes(table: TextTable, chromosomes: Sequence[str]) -> TextTable:
    enhancers, promoters = parse_anchors(table)
    mask = enhancers.is_on_chromosomes(chromosomes) & promoters.is_on_chromosomes(chromosomes)
    require(
        mask.any(),
        f"{table.display_name} has no pair on {', '.join(chromosomes)}. Check `chromosomes`.",
        code="no_usable_rows",
    )
    return table[mask]


def _warn_overlapping_anchors(table: TextTable) -> None:
    spans = map(GlobalCoordinates().get_spans, parse_anchors(table))
    (enhancer_start, enhancer_end), (promoter_start, promoter_end) = spans
    if count := np.count_nonzero((enhancer_start < promoter_end) & (promoter_start < enhancer_end)):
        log_warning(
            f"{table.display_name}: in {count:,} of {len(table):,} pairs the enhancer overlaps "
            "the promoter, so the two share sequence and signal.",
            code="overlapping_anchors",
        )


def _read_cell_tables(conversion: Conversion, chain: LiftoverChain | None) -> list[_CellTable]:
    path = conversion.files[0]
    options = conversion.options
    require(
        not read_magic_bytes(path).startswith(b">"),
        f"{conversion.display_name} is FASTA. Pass it as `enhancers`, `promoters` or `genome`.",
        code="wrong_file_type",
    )
    table = pair_tables.bind_label_column(pair_tables.read_pair_table(path), options.label_column)
    assembly = _infer_assembly(table, options, chain)
    if chain:
        chain_source = f"the source of {chain.display_name}"
        resolve_assembly({table.display_name: assembly, chain_source: chain.source_assembly})
        validate_contig_bounds(chain.source_assembly, parse_anchors(table), table.display_name)
        table = chain.lift_pairs(table)
        assembly = chain.target_assembly
    if options.chromosomes:
        table = _filter_chromosomes(table, options.chromosomes)
    _warn_overlapping_anchors(table)
    cell_masks = pair_tables.find_cell_masks(table)
    return [
        _CellTable(name, table[cell_masks[file_cell]] if file_cell else table, options, assembly)
        for name, file_cell in _resolve_names(conversion, [*cell_masks] or [None]).items()
    ]


def _parse_cell_features(cell: _CellTable) -> Features:
    names, regions, values = parse_features(cell.table, cell.options.feature_columns)
    if empty_names := [name for name, column in zip(names, values.T) if np.isnan(column).all()]:
        log_warning(
            f"{cell.table.display_name}: no pair of {cell.name} has a value for "
            f"{', '.join(empty_names)}.",
            code="empty_feature",
        )
    return Features(tuple(map(FeatureColumn.from_header, names, regions)), values)


def _prepare_table_writer(cell: _CellTable, genome: Genome | None) -> CellWriter:
    table = cell.table
    lengths = (
        cell.options.lengths[0] or settings.ENHANCER_LENGTH,
        cell.options.lengths[1] or settings.PROMOTER_LENGTH,
    )
    distinct_contigs = genome.get_ambiguous_contigs() if genome else ()
    pairs = pair_tables.parse_pairs(table, lengths, distinct_contigs)
    features = _parse_cell_features(cell)
    assembly = cell.assembly
    if genome:
        assembly = resolve_assembly({table.display_name: assembly, genome.name: genome.assembly})
        pairs = genome.attach_sequences(pairs)
    intervals = (anchor.required_intervals for anchor in pairs.anchors)
    validate_contig_bounds(assembly, intervals, table.display_name)
    target = cell.options.target or ("regulation" if table.schema is CRISPR else "contact")
    return partial(write_pairs, pairs=pairs, target=target, assembly=assembly, features=features)


def _prepare_sequence_writers(conversion: Conversion) -> CellWriters:
    options = conversion.options
    path = conversion.files[0]
    channel_order = options.channel_order or settings.CHANNEL_ORDER
    if conversion.is_paired_fasta:
        sources = [onehot.read_fasta_pairs(*conversion.files)]
    elif read_magic_bytes(path).startswith(onehot.HDF5_MAGIC_BYTES):
        sources = onehot.read_hdf5(path, channel_order)
    else:
        sources = [onehot.read_npy(path, channel_order)]
    source_by_cell = {source.cell: source for source in sources}
    writers: CellWriters = {}
    for name, file_cell in _resolve_names(conversion, list(source_by_cell)).items():
        source = source_by_cell[file_cell]
        for windows, length in zip((source.enhancers, source.promoters), options.lengths):
            require(
                length in (None, windows.length),
                f"The windows of {name} have {windows.length} bases, not {length}. "
                "Other lengths require a pair table and `genome`.",
                code="window_length_mismatch",
            )
        if options.channel_check and not conversion.is_paired_fasta:
            onehot.check_channel_order(source.enhancers, channel_order, conversion.display_name)
        writers[name] = partial(
            write_sequence_pairs,
            source=source,
            target=options.target or "contact",
            assembly=options.assembly or options.named_assembly,
        )
    return writers


def _reject_unused_options(conversion: Conversion, needs_coordinates: bool) -> None:
    options = conversion.options
    has_table_options = options.chromosomes or options.feature_columns or options.label_column
    require(
        conversion.is_table or not (needs_coordinates or has_table_options),
        f"{conversion.display_name} has sequence and no coordinates or columns, so `genome`, "
        "`null_genome`, `chain`, `chromosomes`, `label_column` and `feature_columns` do not apply.",
        code="unused_option",
    )
    is_one_hot = not (conversion.is_table or conversion.is_paired_fasta)
    require(
        is_one_hot or (options.channel_order is None and options.channel_check),
        f"{conversion.display_name} is not one-hot, so `channel_order` and `channel_check=False` "
        "do not apply.",
        code="unused_option",
    )


def _open_genome(genome: Path | int | None, cells: Sequence[_CellTable]) -> Genome | None:
    if genome is None:
        return None
    if isinstance(genome, int):
        return NullGenome(genome)
    anchors = [intervals for cell in cells for intervals in parse_anchors(cell.table)]
    return open_genome(genome, set().union(*(anchor.get_chromosomes() for anchor in anchors)))


def prepare_writers(
    conversions: Sequence[Conversion], genome: Path | int | None, chain: Path | None
) -> list[CellWriters]:
    """Read and validate each input's cell lines. `genome` is a file, or the null genome's seed."""
    for conversion in conversions:
        _reject_unused_options(conversion, genome is not None or chain is not None)
    liftover_chain = LiftoverChain(chain) if chain else None
    cell_tables = {
        index: _read_cell_tables(conversion, liftover_chain)
        for index, conversion in enumerate(conversions)
        if conversion.is_table
    }
    # Reading a genome is the slowest step, so all tables share it.
    reference = _open_genome(genome, [cell for cells in cell_tables.values() for cell in cells])
    return [
        {cell.name: _prepare_table_writer(cell, reference) for cell in cell_tables[index]}
        if index in cell_tables
        else _prepare_sequence_writers(conversion)
        for index, conversion in enumerate(conversions)
    ]
