"""The input files of a sample, and the function that reads and validates them."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from epitool.errors import UserError, require
from epitool.formats.files import get_display_name, spool_to_file
from epitool.formats.genes import parse_gene_format, read_genes
from epitool.formats.genomes import open_genome
from epitool.formats.meme import read_motifs
from epitool.formats.peaks import read_sites
from epitool.formats.tables.overrides import FormatOverride
from epitool.formats.tables.source import to_table_path
from epitool.formats.tracks import TrackManifest, TracksInput, parse_signal_format, read_manifest
from epitool.genome.assemblies import infer_assembly_from_filename, resolve_assembly
from epitool.genome.genes import Genes
from epitool.genome.intervals import MotifSites
from epitool.genome.sequence import Genome, NullGenome
from epitool.runtime import parallel
from epitool.runtime.progress import log_info, log_warning
from epitool.sample.assays import SignalFile, build_track, read_signal_file, to_peak_file
from epitool.sample.optional_inputs import INPUT_SPECS
from epitool.sample.sample import (
    ACCESSIBILITY,
    Reference,
    Sample,
    find_accessibility_assay,
    get_track_role,
)
from epitool.sample.start_sites import assign_builtin_symbols, locate_start_sites
from epitool.sample.tracks import ArrayCache, Track, compute_uncached
from epitool.sample.validation.assembly_consistency import (
    validate_assembly_consistency,
    validate_shared_contigs,
)
from epitool.sample.validation.inputs import ELEMENTS, SITES, InputProfile, validate_peak_widths

type _FilesByAssay = dict[str, list[SignalFile]]

# The fields of SampleFiles that hold one file. The order is part of cache keys.
FILE_KEYWORDS = ("peaks", "ctcf_sites", "motifs", "genome", "genes")
FORMAT_KEYWORDS = {"peaks_format": "peaks", "genes_format": "genes"}  # option: its file


@dataclass(frozen=True)
class SampleFiles:
    """A sample's inputs, under their keywords. Every path can be read more than once."""

    tracks: TrackManifest | None = None
    peaks: Path | None = None
    ctcf_sites: Path | None = None
    motifs: Path | None = None
    genome: Path | None = None
    genes: Path | None = None
    optional_files: Mapping[str, Path] = field(default_factory=dict)  # by InputSpec.name
    options: Mapping[str, str] = field(default_factory=dict)  # also FORMAT_KEYWORDS
    null_genome: int | None = None  # the seed of random DNA that replaces the genome
    assembly: str | None = None  # as the user declared it
    # Inputs that many samples share, and that are in memory already.
    reference: Reference | None = None  # replaces `ctcf_sites`, `motifs`, `genome` and `genes`
    consensus_peaks: SignalFile | None = None  # replaces `peaks`

    @property
    def peaks_format(self) -> FormatOverride:
        return parse_signal_format(self.options.get("peaks_format"), "`peaks_format`")

    def get_paths(self) -> dict[str, Path]:
        """Return every file but the tracks, by keyword."""
        paths = {name: path for name in FILE_KEYWORDS if (path := getattr(self, name))}
        return {**paths, **self.optional_files}

    def get_input_names(self) -> set[str]:
        names = set(self.get_paths())
        if self.tracks:
            names.add("tracks")
        if self.null_genome is not None:
            names.add("genome")
        return names

    def get_manifest_assemblies(self) -> dict[str, str | None]:
        """Return, by path, the assemblies that the manifest declares and the file names do not."""
        assemblies = self.tracks.assemblies if self.tracks else {}
        return {
            path: assembly
            for path, assembly in assemblies.items()
            if assembly != infer_assembly_from_filename(path)
        }


@contextmanager
def open_sample_files(
    *, tracks: TracksInput | None = None, assembly: str | None = None, **inputs: Any
) -> Iterator[SampleFiles]:
    """Parse the manifest, and spool any pipe or in-memory table to a file.

    `inputs` are the file fields of SampleFiles, FORMAT_KEYWORDS, and the names and options in
    INPUT_SPECS.
    """
    input_by_option = FORMAT_KEYWORDS | {
        option: spec.name for spec in INPUT_SPECS.values() for option in spec.options
    }
    file_keywords = [*FILE_KEYWORDS, *INPUT_SPECS]
    if unknown := [name for name in inputs if name not in (*file_keywords, *input_by_option)]:
        raise UserError(f"Unknown keyword `{unknown[0]}`.", code="unknown_keyword")
    with ExitStack() as stack:
        paths = {
            name: stack.enter_context(spool_to_file(path))
            for name in file_keywords
            if inputs.get(name) is not None and (path := to_table_path(inputs[name], name))
        }
        options = {
            name: str(inputs[name]) for name in input_by_option if inputs.get(name) is not None
        }
        for option in options:
            name = input_by_option[option]
            require(name in paths, f"`{option}` requires `{name}`.", code="missing_input")
        yield SampleFiles(
            tracks=None if tracks is None else read_manifest(tracks),
            peaks=paths.get("peaks"),
            ctcf_sites=paths.get("ctcf_sites"),
            motifs=paths.get("motifs"),
            genome=paths.get("genome"),
            genes=paths.get("genes"),
            optional_files={name: paths[name] for name in INPUT_SPECS if name in paths},
            options=options,
            assembly=assembly,
        )


def _add_filename_assembly(profile: InputProfile) -> InputProfile:
    return replace(profile, filename_assembly=infer_assembly_from_filename(profile.name))


def _open_manifest_files(manifest: TrackManifest, cache: ArrayCache) -> _FilesByAssay:
    # The first entry is that of the manifest's own name, which is the default for its files.
    default_assembly = next(iter(manifest.assemblies.values()))

    def open_file(entry: tuple[str, Path]) -> SignalFile:
        name, path = entry
        override = manifest.get_format(path, name)
        file = read_signal_file(
            path, get_track_role(name), cache, manifest.signal_columns.get(entry), override
        )
        assembly = manifest.assemblies[str(path)] or default_assembly
        return replace(file, profile=replace(file.profile, filename_assembly=assembly))

    entries = [(name, path) for name, paths in manifest.files.items() for path in paths]
    files = dict(zip(entries, parallel.map_parallel(open_file, entries)))
    return {name: [files[name, path] for path in paths] for name, paths in manifest.files.items()}


def _replace_accessibility_peaks(
    assays: _FilesByAssay, path: Path, override: FormatOverride, cache: ArrayCache
) -> _FilesByAssay:
    """Use `path` instead of the manifest's accessibility peaks, and keep its reads and coverage."""
    other_assays = {
        name: files for name, files in assays.items() if get_track_role(name) != ACCESSIBILITY
    }
    files = [file for name in assays if name not in other_assays for file in assays[name]]
    duplicates = [file for file in files if path.exists() and file.path.samefile(path)]
    if duplicates and override.is_empty:
        peak_file = duplicates[0]
    else:
        peak_file = read_signal_file(path, ACCESSIBILITY, cache, override=override)
        peak_file = replace(peak_file, profile=_add_filename_assembly(peak_file.profile))
    files = [file for file in files if file not in duplicates]
    if replaced := [str(file.path) for file in files if file.is_peak_file]:
        log_info(f"`peaks` replaces the accessibility peaks in {', '.join(replaced)}.")
    streamed_files = [file for file in files if not file.is_peak_file]
    return {ACCESSIBILITY: [to_peak_file(peak_file), *streamed_files], **other_assays}


def _merge_assays_by_role(assays: _FilesByAssay) -> _FilesByAssay:
    """Merge each assay without peaks into the first assay of its role that has peaks."""
    peak_assays = [name for name in assays if any(file.is_peak_file for file in assays[name])]
    target_by_role = {get_track_role(name): name for name in reversed(peak_assays)}
    merged: _FilesByAssay = {}
    for name, files in assays.items():
        target = name if name in peak_assays else target_by_role.get(get_track_role(name), name)
        merged.setdefault(target, []).extend(files)
    return merged


def _read_genes(path: Path, genes_format: str | None, assays: _FilesByAssay) -> Genes:
    """Read genes. The accessibility peaks may locate the start sites of promoter windows."""
    files = [
        file for name in assays if get_track_role(name) == ACCESSIBILITY for file in assays[name]
    ]
    peaks = next((file.track.peaks for file in files if file.track.peaks is not None), None)
    override = parse_gene_format(genes_format, "genes_format")
    genes = read_genes(path, override, partial(locate_start_sites, peaks=peaks))
    return assign_builtin_symbols(genes, get_display_name(path))


def _read_ctcf_sites(
    files: SampleFiles, cache: ArrayCache
) -> tuple[MotifSites | None, InputProfile | None]:
    """Read the list of CTCF sites, or else scan the genome for them."""
    require(
        not (files.ctcf_sites and files.motifs),
        "Pass `ctcf_sites` or `motifs`, not both.",
        code="conflicting_options",
    )
    require(files.genome or not files.motifs, "`motifs` requires `genome`.", code="missing_input")
    if files.ctcf_sites:
        if files.genome:
            log_info("`ctcf_sites` provides the sites, so `genome` is not read.")
        listed_sites = read_sites(files.ctcf_sites)
        return listed_sites, InputProfile.from_sites(
            get_display_name(files.ctcf_sites), listed_sites
        )
    if not files.genome:
        return None, None
    from epitool.sample.ctcf import find_motif_sites, load_ctcf_motif  # imports Numba

    name = get_display_name(files.genome)
    sites, lengths = find_motif_sites(files.genome, load_ctcf_motif(files.motifs), cache)
    profile = InputProfile(name, SITES) if sites is None else InputProfile.from_sites(name, sites)
    return sites, replace(profile, lengths=lengths)


def _open_genome(files: SampleFiles, chromosomes: Collection[str] | None) -> Genome | None:
    if files.genome:
        return open_genome(files.genome, None if chromosomes is None else set(chromosomes))
    return None if files.null_genome is None else NullGenome(files.null_genome)


def _warn_missing_signal(tracks: Mapping[str, Track]) -> None:
    names = [name for name, track in tracks.items() if track.peaks and not track.peaks.has_signal]
    if names:
        log_warning(
            f"The peaks of {', '.join(names)} have no signal, so each counts as 1. To quantify "
            "them, list reads or a bigWig under the same name in `tracks`.",
            code="missing_signal",
        )


def read_sample(
    files: SampleFiles,
    *,
    name: str | None = None,
    finds_ctcf_sites: bool = False,
    merges_roles: bool = False,
    chromosomes: Collection[str] | None = None,
    cache: ArrayCache = compute_uncached,
) -> Sample:
    """Read a sample's files, and validate their consistency.

    With `finds_ctcf_sites`, a genome is only scanned for CTCF sites. Otherwise it is opened, and
    `chromosomes` may list those that will be read. With `merges_roles`, peaks are quantified from
    reads or coverage of the same role, and not only of the same name.
    """
    assays = _open_manifest_files(files.tracks, cache) if files.tracks else {}
    if files.peaks:
        assays = _replace_accessibility_peaks(assays, files.peaks, files.peaks_format, cache)
    if files.consensus_peaks:
        assays = {ACCESSIBILITY: [files.consensus_peaks], **assays}
    if merges_roles:
        assays = _merge_assays_by_role(assays)
    profiles = [file.profile for assay in assays.values() for file in assay]

    genes = files.reference.genes if files.reference else None
    if files.genes:
        genes = _read_genes(files.genes, files.options.get("genes_format"), assays)
    if genes is not None:
        gene_name = get_display_name(files.genes or "the gene list")
        gene_profile = InputProfile.from_genes(gene_name, genes)
        if contigs := [contig for profile in profiles for contig in profile.contigs]:
            validate_shared_contigs(gene_profile.name, gene_profile.contigs, "the tracks", contigs)
        profiles.append(_add_filename_assembly(gene_profile))

    sites = genome = genome_profile = None
    if finds_ctcf_sites or files.ctcf_sites:
        sites, genome_profile = _read_ctcf_sites(files, cache)
    elif genome := _open_genome(files, chromosomes):
        genome_profile = InputProfile(genome.name, ELEMENTS, lengths=genome.lengths)
    if genome_profile:
        profiles.append(_add_filename_assembly(genome_profile))

    validate_peak_widths(profiles)
    manifest_assemblies = files.get_manifest_assemblies()
    assembly = validate_assembly_consistency(profiles, manifest_assemblies, files.assembly)
    is_declared = files.assembly or any(manifest_assemblies.values())
    is_from_content = any(profile.content_assembly for profile in profiles)

    tracks = {assay: build_track(assay, assay_files) for assay, assay_files in assays.items()}
    _warn_missing_signal(tracks)
    accessibility_peaks = [
        track.peaks for assay, track in tracks.items() if get_track_role(assay) == ACCESSIBILITY
    ]
    if files.reference:
        resolve_assembly({"the other inputs": files.reference.assembly, profiles[0].name: assembly})
    reference = files.reference or Reference(
        assembly=assembly,
        genes=genes,
        genome=genome,
        ctcf_sites=sites,
        motifs=tuple(read_motifs(files.motifs)) if files.motifs and not finds_ctcf_sites else (),
        is_assembly_from_filename=not (is_declared or is_from_content),
    )
    candidate_peaks = next(filter(None, accessibility_peaks), None)
    sample = Sample(
        name,
        reference,
        tracks,
        candidate_peaks=candidate_peaks,
        accessibility_assay=find_accessibility_assay(files.tracks.files if files.tracks else ()),
    )
    if files.ctcf_sites:
        from epitool.sample.ctcf import correct_site_orientation

        sample = correct_site_orientation(sample, get_display_name(files.ctcf_sites))
    return add_optional_inputs(sample, files.optional_files, files.options)


def add_optional_inputs(
    sample: Sample, paths: Mapping[str, Path], options: Mapping[str, str]
) -> Sample:
    """Read and validate optional inputs, whose files `paths` gives by InputSpec.name."""
    inputs = dict(sample.inputs)
    for name, path in paths.items():
        spec = INPUT_SPECS[name]
        spec_options = {option: options[option] for option in spec.options if option in options}
        inputs[name] = spec.read_input(path, sample, spec_options)
        spec.validate_input(inputs[name], sample)
    return replace(sample, inputs=inputs)
