"""convert: store a user's pairs."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import structs

from epitool import settings
from epitool.errors import require, require_choice
from epitool.formats import onehot
from epitool.formats.files import (
    FilePath,
    SpooledFile,
    get_display_name,
    read_magic_bytes,
    spool_to_file,
)
from epitool.formats.rows import ConvertRow, RowList
from epitool.formats.tables.source import TableInput, is_single_table, to_table_path
from epitool.genome.assemblies import (
    infer_assembly_from_filename,
    normalize_contig_name,
    resolve_assembly,
)
from epitool.ingest.cell_lines import describe_cell
from epitool.ingest.conversion import CellWriters, Conversion, ConversionOptions, prepare_writers
from epitool.ingest.samples import (
    describe_input_file,
    get_provenance_digests,
    infer_provenance_assemblies,
    to_stored_use,
)
from epitool.registry import TARGETS, Target
from epitool.runtime.digests import compute_digest
from epitool.runtime.progress import log_info
from epitool.settings import to_tuple
from epitool.store.cells import CellLine
from epitool.store.records import CELLS, InputFile, Provenance
from epitool.store.store import Store, StorePath

_CACHE_VERSION = 2


@dataclass(frozen=True)
class _Input:
    conversion: Conversion
    provenance: Provenance

    @property
    def key(self) -> str:
        return compute_digest(
            _CACHE_VERSION,
            vars(self.conversion.options),
            get_provenance_digests(self.provenance),
            infer_provenance_assemblies(self.provenance),
        )


def _to_paths(tables: Any) -> list[FilePath]:
    if isinstance(tables, Iterable) and not (is_single_table(tables) or isinstance(tables, dict)):
        return [to_table_path(table, f"path[{index}]") for index, table in enumerate(tables)]
    return [] if tables is None else [to_table_path(tables, "path")]


def _open_file_groups(stack: ExitStack, paths: Sequence[FilePath]) -> list[list[Path]]:
    """List the files of each distinct input. Any of a cell line's .npy files selects all three."""
    groups: list[list[Path]] = []
    for path in paths:
        file = stack.enter_context(spool_to_file(path))
        is_npy = read_magic_bytes(file).startswith(onehot.NPY_MAGIC_BYTES)
        group = onehot.find_npy_files(file)[1] if is_npy else [file]
        if group not in groups:
            groups.append(group)
    return groups


def _infer_filename_assembly(files: Sequence[Path]) -> str | None:
    names = map(get_display_name, files)
    return resolve_assembly({name: infer_assembly_from_filename(name) for name in names})


def _get_file_stem(file: Path) -> str | None:
    """Get the file's name up to the first dot, or None for standard input and in-memory tables."""
    name = get_display_name(file)
    is_unnamed = name == get_display_name("-") or (isinstance(file, SpooledFile) and file.is_table)
    return None if is_unnamed else Path(name).name.split(".")[0]


def _find_cached_cells(store: Store, source: _Input) -> list[CellLine]:
    """Find the cell lines that were converted from `source`, if all of them are still stored."""
    key = source.key
    cells = [cell for cell in store.scan_entries(CELLS)[0] if cell.key == key]
    if not cells or len(cells) != cells[0].provenance.cell_count:
        return []
    for cell in cells:
        store.update_provenance(cell, structs.replace(source.provenance, cell_count=len(cells)))
    return cells


def _reject_duplicate_names(inputs: Sequence[_Input], names: Sequence[Iterable[str]]) -> None:
    file_by_cell: dict[str, str] = {}
    for source, cell_names in zip(inputs, names):
        file = source.conversion.display_name
        for name in cell_names:
            require(
                name not in file_by_cell,
                f"{file_by_cell.get(name)} and {file} both have the cell line {name}. "
                "Name each with `cells`, or concatenate them into one table.",
                code="duplicate_cell",
            )
            file_by_cell[name] = file


def _write_cells(
    store: Store, inputs: Sequence[_Input], writers: Sequence[CellWriters], replace: bool
) -> dict[str, CellLine]:
    """Publish the cell lines, but only once all are written and no name conflicts."""
    existing_cells = {cell.name: cell for cell in store.scan_entries(CELLS)[0]}
    with ExitStack() as stack:
        new_cells = []
        for source, cell_writers in zip(inputs, writers):
            provenance = structs.replace(source.provenance, cell_count=len(cell_writers))
            for name, write_cell in cell_writers.items():
                staged = stack.enter_context(store.stage_entry(CELLS, name))
                record = write_cell(staged)
                existing = existing_cells.get(name)
                # An assembly that was only inferred must not make identical pairs conflict.
                if (
                    existing
                    and existing.array_digests == staged.array_digests
                    and existing.record.assembly is None
                    and not (replace or source.conversion.options.assembly)
                ):
                    record = structs.replace(record, assembly=None)
                new_cells.append(
                    staged.finalize(source.key, record, provenance=provenance, replaces=existing)
                )
        if not replace:
            for cell in new_cells:
                store.check_name_conflict(cell)
        return {cell.name: store.publish(cell, replace=replace) for cell in new_cells}


def _convert_inputs(
    store: Store,
    inputs: Sequence[_Input],
    genome: Path | int | None,
    chain: Path | None,
    replace: bool,
) -> list[CellLine]:
    hits = [_find_cached_cells(store, source) for source in inputs]
    cells = {cell.name: cell for hit in hits for cell in hit}
    if cells:
        log_info(
            f"Cache hit: {', '.join(cells)} already converted from this input.", code="cache_hit"
        )
    misses = [source for source, hit in zip(inputs, hits) if not hit]
    conversions = [source.conversion for source in misses]
    writers = prepare_writers(conversions, genome, chain) if misses else []
    remaining_writers = iter(writers)
    names = [[cell.name for cell in hit] or list(next(remaining_writers)) for hit in hits]
    _reject_duplicate_names(inputs, names)
    if misses:
        cells |= _write_cells(store, misses, writers, replace)
    return [cells[name] for cell_names in names for name in cell_names]


def convert(
    path: TableInput | Sequence[TableInput] | None = None,
    *,
    store: StorePath = None,
    cells: Sequence[str] = (),
    enhancers: FilePath | None = None,
    promoters: FilePath | None = None,
    labels: TableInput | None = None,
    genome: FilePath | None = None,
    null_genome: bool = False,
    seed: int = 0,
    chain: FilePath | None = None,
    chromosomes: Sequence[str] = (),
    assembly: str | None = None,
    target: Target | None = None,
    enhancer_length: int | None = None,
    promoter_length: int | None = None,
    channel_order: str | None = None,
    channel_check: bool = True,
    label_column: str | None = None,
    feature_columns: Sequence[str] = (),
    replace: bool = False,
) -> RowList[ConvertRow]:
    """Store cell lines' pairs, and their sequence if there is any.

    Parameters
    ----------
    path : path, table or sequence of them, optional
        Pair tables, BEDPE, SPEID's HDF5 or .npy files. "-" is standard input.
    store : path, optional
        The store. Default: $EPITOOL_STORE, else "epitool.zarr".
    cells : str or sequence of str
        The name of each input's cell line, or those to select from one input of several.
        Default: from the content, else from the file name.
    enhancers, promoters : path, optional
        Instead of `path`: two FASTA files with a record per pair.
    labels : path or table, optional
        The labels of those pairs, in one column.
    genome : path, optional
        FASTA or 2bit, from which the windows' sequence is read.
    null_genome : bool
        Whether to use random DNA at the real coordinates instead.
    seed : int
        The seed of that DNA.
    chain : path, optional
        A UCSC chain that lifts the pairs. `genome` and `chromosomes` refer to its target.
    chromosomes : str or sequence of str
        Keep only the pairs on these. Default: all.
    assembly : str, optional
        The assembly, such as "hg19". Default: from the coordinates, else from the file name.
    target : {"contact", "regulation"}, optional
        What the labels mean. Default: "regulation" for a CRISPR table, else "contact".
    enhancer_length, promoter_length : int, optional
        The window lengths, in bases. Default: 3,000 and 2,000.
    channel_order : str, optional
        The bases of a one-hot file's four channels. Default: "ATCG".
    channel_check : bool
        Whether to reject a channel order that the sequence contradicts.
    label_column : str, optional
        The label column, by name or 1-based number. Default: "label".
    feature_columns : str or sequence of str
        Columns to import as features.
    replace : bool
        Whether to overwrite a different cell line of the same name.

    Returns
    -------
    RowList
        A row per cell line.
    """
    labels = to_table_path(labels, "labels")
    paths = _to_paths(path)
    cells = to_tuple(cells)
    fasta_paths = [file for file in (enhancers, promoters, labels) if file]
    require(
        not fasta_paths if paths else enhancers and promoters,
        "Pass either `path`, or `enhancers` and `promoters` (and `labels`).",
        code="conflicting_options" if paths else "missing_input",
    )
    require(
        not (genome and null_genome),
        "`genome` and `null_genome` are mutually exclusive.",
        code="conflicting_options",
    )
    require_choice("target", target or TARGETS[0], TARGETS)
    settings.check_ranges(
        {"seed": seed, "enhancer_length": enhancer_length, "promoter_length": promoter_length}
    )
    require(
        channel_order is None or sorted(channel_order.upper()) == list("ACGT"),
        f"`channel_order` must be a permutation of ACGT, not {channel_order!r}.",
        code="invalid_channel_order",
    )
    contigs = {"chr" + normalize_contig_name(str(name)) for name in to_tuple(chromosomes)}
    with Store(store, may_create=True) as opened_store, ExitStack() as stack:
        groups = _open_file_groups(stack, paths) or [
            [stack.enter_context(spool_to_file(file)) for file in fasta_paths]
        ]
        require(
            len(groups) == 1 or len(cells) in (0, len(groups)),
            f"There are {len(groups)} inputs, but `cells` has {len(cells)} names. "
            "Name every input, or none.",
            code="cell_count_mismatch",
        )
        chain_file = stack.enter_context(spool_to_file(chain)) if chain else None
        # The store records the use of a file by its flag.
        shared_files = [
            describe_input_file(opened_store, use, Path(file))
            for use, file in (
                (to_stored_use("genome"), genome),
                (to_stored_use("chain"), chain_file),
            )
            if file
        ]
        inputs = []
        for index, files in enumerate(groups):
            options = ConversionOptions(
                cells=tuple(dict.fromkeys(cells if len(groups) == 1 else cells[index : index + 1])),
                file_name=None if cells else _get_file_stem(files[0]),
                assembly=resolve_assembly({"`assembly`": assembly}),
                named_assembly=None if assembly else _infer_filename_assembly(files),
                target=target,
                chromosomes=tuple(sorted(contigs)),
                lengths=(enhancer_length, promoter_length),
                channel_order=channel_order.upper() if channel_order else None,
                channel_check=channel_check,
                label_column=label_column,
                feature_columns=to_tuple(feature_columns),
            )
            digests = opened_store.input_digests
            pair_files = [
                InputFile("pairs", get_display_name(file), digests.get_digest(file))
                for file in files
            ]
            provenance = Provenance(
                inputs=(*pair_files, *shared_files), null_genome_seed=seed if null_genome else None
            )
            inputs.append(_Input(Conversion(files, options, bool(fasta_paths)), provenance))
        reference = Path(genome) if genome else seed if null_genome else None
        entries = _convert_inputs(opened_store, inputs, reference, chain_file, replace)
    return RowList(map(describe_cell, entries))
