"""The provenance of a store entry's input files, and reconstruction of its sample."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from epitool import registry
from epitool.errors import UserError, require
from epitool.genome.assemblies import infer_assembly_from_filename
from epitool.registry import FeatureSpec
from epitool.runtime.progress import log_info
from epitool.sample.optional_inputs import INPUT_SPECS
from epitool.sample.sample import Sample
from epitool.sample.tracks import compute_uncached
from epitool.store.entry import Entry
from epitool.store.feature_sets import read_stored_inputs, read_stored_sample
from epitool.store.records import FeatureRecord, InputFile, Provenance
from epitool.store.results import FileResultCache
from epitool.store.store import Store

# The readers are slow to import, and a sample that is stored as arrays does not need them.
if TYPE_CHECKING:
    from epitool.sample.inputs import SampleFiles


def to_stored_use(keyword: str) -> str:
    """Spell a keyword as InputFile.input_name. Provenance and cache keys store this form."""
    return "--" + keyword.replace("_", "-")


def describe_input_file(store: Store, use: str, path: Path) -> InputFile:
    return InputFile(use, str(path.absolute()), store.input_digests.get_digest(path))


def build_provenance(store: Store, files: "SampleFiles") -> Provenance:
    """Describe each file with its use. Equal uses, digests and options give an equal sample."""
    paths_by_track = files.tracks.files if files.tracks else {}
    columns = files.tracks.signal_columns if files.tracks else {}
    formats = files.tracks.formats if files.tracks else {}
    assemblies = files.get_manifest_assemblies()
    track_files = [(name, path) for name, paths in paths_by_track.items() for path in paths]
    uses = [
        *track_files,
        *((f"{name}, column {column}", path) for (name, path), column in columns.items()),
        *((f"{name}, format {text}", path) for (name, path), text in formats.items()),
        *(
            (f"{name}, assembly {assembly}", path)
            for name, path in track_files
            if (assembly := assemblies.get(str(path)))
        ),
        *((to_stored_use(keyword), path) for keyword, path in files.get_paths().items()),
    ]
    manifest_path = files.tracks.path if files.tracks else None
    manifest_rows = tuple(
        {
            "name": name,
            "filename": str(path.absolute()),
            "assembly": assemblies.get(str(path)) or "",
            "signal": columns.get((name, path), ""),
            "format": formats.get((name, path), ""),
        }
        for name, path in track_files
    )
    return Provenance(
        inputs=tuple(describe_input_file(store, use, path) for use, path in uses),
        manifest=str(manifest_path.absolute()) if manifest_path else None,
        manifest_rows=() if manifest_path else manifest_rows,
        options=dict(files.options),
        null_genome_seed=files.null_genome,
    )


def get_provenance_digests(provenance: Provenance) -> list[Any]:
    """Return the inputs' part of a cache key: uses, digests and options, but not paths."""
    digests = [(file.input_name, file.digest) for file in provenance.inputs]
    return [provenance.null_genome_seed, *digests, *sorted(provenance.options.items())]


def infer_provenance_assemblies(provenance: Provenance) -> list[str | None]:
    """Return the assemblies in the inputs' file names, which their digests do not cover."""
    paths = [provenance.manifest or "", *(file.path for file in provenance.inputs)]
    return [infer_assembly_from_filename(path) for path in paths]


def _find_files(entry: Entry[Any], keywords: Iterable[str]) -> dict[str, InputFile]:
    file_by_use = {file.input_name: file for file in entry.provenance.inputs}
    return {
        keyword: file for keyword in keywords if (file := file_by_use.get(to_stored_use(keyword)))
    }


def _is_unchanged(store: Store, file: InputFile) -> bool:
    return Path(file.path).is_file() and store.input_digests.get_digest(file.path) == file.digest


def _require_unchanged(is_unchanged: bool, entry: Entry[Any], path: str | None) -> None:
    require(
        is_unchanged,
        f"{path}, which {entry.name} was computed from, has moved or changed. Pass the inputs "
        "again, or run `compute_features()` with their current paths.",
        code="input_changed",
    )


def inherit_genome(store: Store, entry: Entry[Any], files: "SampleFiles") -> "SampleFiles":
    """Add the genome that `entry` was created with, unless `files` has one."""
    if files.genome:
        return files
    if entry.provenance.null_genome_seed is not None:
        log_info(f"Using the genome of {entry.name}: the null genome.", code="genome_inherited")
        return replace(files, null_genome=entry.provenance.null_genome_seed)
    file = _find_files(entry, ["genome"]).get("genome")
    if file and _is_unchanged(store, file):
        log_info(f"Using the genome of {entry.name}: {file.path}.", code="genome_inherited")
        return replace(files, genome=Path(file.path))
    raise UserError(
        "Genome sequence is required. Pass `genome`, as FASTA or 2bit.", code="missing_genome"
    )


def read_sample_for_features(
    spec: FeatureSpec | None,
    files: "SampleFiles",
    store: Store | None,
    chromosomes: Collection[str] | None = None,
    *,
    name: str | None = None,
) -> Sample:
    """Read a sample as a feature set requires. `store` caches scans and read counts."""
    from epitool.sample.inputs import read_sample
    from epitool.sample.reference_genes import resolve_sample_genes

    sample = read_sample(
        files,
        name=name,
        finds_ctcf_sites=bool(spec and spec.uses_ctcf_sites),
        merges_roles=bool(spec and spec.merges_roles),
        chromosomes=chromosomes,
        cache=FileResultCache(store) if store else compute_uncached,
    )
    return resolve_sample_genes(sample) if spec and "genes" in spec.input_names else sample


def _reread_sample(store: Store, entry: Entry[FeatureRecord], genome: Path | None) -> Sample:
    """Read the tracks and the reference of a feature set from its original files."""
    import pyarrow as pa

    from epitool.sample.inputs import FILE_KEYWORDS, FORMAT_KEYWORDS, open_sample_files

    spec = registry.FEATURE_SETS[entry.record.set_name]
    provenance = entry.provenance
    # A genome that is read as DNA is added afterwards, because the caller may replace it.
    keywords = [name for name in FILE_KEYWORDS if not (spec.reads_dna and name == "genome")]
    reference_files = _find_files(entry, keywords)
    other_files = _find_files(entry, [*FILE_KEYWORDS, *INPUT_SPECS]).values()
    track_files = [file for file in provenance.inputs if file not in other_files]
    for file in (*track_files, *reference_files.values()):
        _require_unchanged(_is_unchanged(store, file), entry, file.path)
    tracks: Any = (
        pa.Table.from_pylist(provenance.manifest_rows) if provenance.manifest_rows else None
    )
    if provenance.manifest:
        tracks = provenance.manifest
        _require_unchanged(Path(tracks).is_file(), entry, tracks)
    paths = {keyword: file.path for keyword, file in reference_files.items()}
    formats = {name: text for name, text in provenance.options.items() if name in FORMAT_KEYWORDS}
    assembly = entry.record.assembly
    with open_sample_files(tracks=tracks, assembly=assembly, **paths, **formats) as files:
        expected = Provenance(inputs=(*track_files, *reference_files.values()), options=formats)
        actual = build_provenance(store, files)
        is_same = get_provenance_digests(actual) == get_provenance_digests(expected)
        _require_unchanged(is_same, entry, provenance.manifest)
        if spec.reads_dna:
            files = inherit_genome(store, entry, replace(files, genome=genome))
        return read_sample_for_features(spec, files, store)


def load_stored_sample(
    store: Store, entry: Entry[FeatureRecord], genome: Path | None = None
) -> Sample:
    """Reconstruct the sample that a feature set was computed from.

    What the entry stores as arrays is read from there, and the rest from the original files,
    which must be unchanged. For a set that reads DNA, `genome` replaces the original genome.
    """
    record = entry.record
    sample = (
        read_stored_sample(entry) if record.has_sample else _reread_sample(store, entry, genome)
    )
    cell_name = entry.name.rpartition("/")[0]
    sample = replace(sample, name=cell_name, inputs=read_stored_inputs(entry))
    input_files = _find_files(entry, [name for name in record.inputs if name not in sample.inputs])
    if not input_files:
        return sample
    from epitool.sample.inputs import add_optional_inputs

    for file in input_files.values():
        _require_unchanged(_is_unchanged(store, file), entry, file.path)
    paths = {name: Path(file.path) for name, file in input_files.items()}
    return add_optional_inputs(sample, paths, entry.provenance.options)
