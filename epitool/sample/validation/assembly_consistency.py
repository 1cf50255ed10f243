"""Validation that input files have one assembly, by their content first and their names last."""

from collections.abc import Mapping, Sequence

from epitool.errors import UserError, require
from epitool.genome.assemblies import (
    MAX_OVERHANG,
    get_assembly,
    infer_contig_assemblies,
    normalize_contig_name,
    resolve_assembly,
)
from epitool.runtime.progress import log_info, log_warning
from epitool.sample.sample import ACCESSIBILITY, COHESIN, CTCF, H3K4ME3, H3K27AC, POLR2A
from epitool.sample.validation.colocalization import (
    Colocalization,
    ReferencePositions,
    find_pileups,
    measure_colocalization,
    select_densest_windows,
)
from epitool.sample.validation.inputs import GENES, SITES, InputProfile, sort_by_priority
from epitool.settings import MAX_COORDINATE

_MAX_REFERENCES = 5  # that one input is compared with
# Of the genome-wide tracks without a known role, only the first few are compared, and the others
# have only their extents checked. A manifest of every assay would otherwise take longer to
# validate than to use.
_GENOME_WIDE_CONTIG_COUNT = 15
_MAX_UNKNOWN_TRACKS = 4
# Roles that colocalize in every cell type, as do two files of one role.
_COLOCALIZED_ROLES = [
    {CTCF, SITES},
    {COHESIN, SITES},
    {CTCF, COHESIN},
    {ACCESSIBILITY, H3K27AC},
    *({role, GENES} for role in (ACCESSIBILITY, H3K27AC, H3K4ME3, POLR2A)),
]
# Roles that usually colocalize. They are rejected only if their extents disagree too.
_USUALLY_COLOCALIZED_ROLES = [{CTCF, GENES}, {COHESIN, GENES}]
# The fraction of positions that overlap between such roles.
_MIN_OVERLAP_FRACTION = 0.1
_TYPICAL_OVERLAP_FRACTION = 0.25
_REMEDY = "Lift one over, or use files of one assembly."


def _validate_extents(assembly: str | None, profile: InputProfile) -> None:
    lengths = get_assembly(assembly).contig_lengths if assembly else {}
    for contig, end in profile.extents.items():
        length = lengths.get(normalize_contig_name(contig), MAX_COORDINATE)
        require(
            end <= length + MAX_OVERHANG,
            f"{profile.name} extends to {contig}:{end:,}, past that chromosome's end in {assembly} "
            f"(length {length:,}). It is probably from another assembly. {_REMEDY}",
            code="contig_bounds_exceeded",
        )


def _get_query_positions(profile: InputProfile, reference: InputProfile) -> ReferencePositions:
    """Return an input's positions. For reads or coverage, find pileups near the reference's."""
    if not profile.signal:
        return profile.reference_positions
    chromosomes = set(map(normalize_contig_name, profile.signal.contigs))
    counts = {
        window: count
        for window, count in reference.reference_positions.counts.items()
        if window.chromosome in chromosomes
    }
    return find_pileups(profile.signal, select_densest_windows(counts))


def compare_inputs(profile: InputProfile, other: InputProfile) -> Colocalization:
    """Measure colocalization, and reject a constant offset. At least one must have intervals."""
    if other.intervals is None:
        profile, other = other, profile
    result = measure_colocalization(_get_query_positions(profile, other), other.reference_positions)
    if result.is_displaced:
        window, offset, _ = max(result.displaced, key=lambda match: match.log_likelihood_ratio)
        raise UserError(
            f"Assemblies differ: {profile.name} and {other.name} colocalize only after a shift "
            f"of {abs(offset):,} bases near {window}. {_REMEDY}",
            code="assembly_mismatch",
        )
    return result


def build_colocalization_error(
    profile: InputProfile, other: InputProfile, result: Colocalization, other_cause: str
) -> UserError:
    return UserError(
        f"Colocalization check failed for {profile.name} and {other.name}: "
        f"{result.overlap_count:,} of {result.position_count:,} positions overlap "
        f"({result.expected_count:,.0f} expected by chance). They are probably from different "
        f"assemblies or species, or {other_cause}. {_REMEDY}",
        code="colocalization_failed",
    )


def _have_conflicting_extents(profile: InputProfile, other: InputProfile) -> bool:
    """Test whether two inputs mostly extend to the chromosome ends of different assemblies."""
    assemblies = infer_contig_assemblies(profile.extents)
    other_assemblies = infer_contig_assemblies(other.extents)
    chromosomes = assemblies.keys() & other_assemblies.keys()
    conflict_count = sum(assemblies[name] != other_assemblies[name] for name in chromosomes)
    return 2 * conflict_count > len(chromosomes)


def lacks_expected_colocalization(
    profile: InputProfile, other: InputProfile, result: Colocalization
) -> bool:
    roles = {profile.role, other.role}
    are_related = roles in _USUALLY_COLOCALIZED_ROLES + _COLOCALIZED_ROLES
    if are_related and _have_conflicting_extents(profile, other):
        return result.excludes_overlap_fraction(_TYPICAL_OVERLAP_FRACTION)
    # Peaks that were selected for their distance from genes are valid.
    if GENES in roles and (_have_same_content_assembly(profile, other) or result.is_depleted):
        return False
    is_expected = roles in _COLOCALIZED_ROLES or (len(roles) == 1 and profile.has_known_role)
    return is_expected and result.excludes_overlap_fraction(_MIN_OVERLAP_FRACTION)


def _have_same_content_assembly(profile: InputProfile, other: InputProfile) -> bool:
    assembly = profile.content_assembly
    return assembly is not None and assembly == other.content_assembly


def _select_references(
    profile: InputProfile, earlier: Sequence[InputProfile]
) -> list[InputProfile]:
    """Select the inputs to compare `profile` with: its replicates first, then by priority."""
    references = [other for other in earlier if other.intervals is not None]
    references.sort(key=lambda other: other.role != profile.role)
    if profile.has_known_role:
        return references[:_MAX_REFERENCES]
    # Only the assembly of an unknown assay can be validated.
    return [other for other in references[:2] if not _have_same_content_assembly(profile, other)]


def _group_aligned_inputs(
    profiles: Sequence[InputProfile],
) -> dict[InputProfile, set[InputProfile]]:
    """Map each input to all that it aligns with, transitively. Reject clear mismatches."""
    groups = {profile: {profile} for profile in profiles}
    ordered = sort_by_priority([profile for profile in profiles if profile.contigs])
    unknown_tracks = [
        profile
        for profile in ordered
        if not profile.has_known_role and len(profile.contigs) > _GENOME_WIDE_CONTIG_COUNT
    ]
    failures = []
    for index, profile in enumerate(ordered):
        if profile in unknown_tracks[_MAX_UNKNOWN_TRACKS:]:
            continue
        for other in _select_references(profile, ordered[:index]):
            if other in groups[profile]:
                continue
            result = compare_inputs(profile, other)
            if result.is_aligned:
                merged = groups[profile] | groups[other]
                groups |= dict.fromkeys(merged, merged)
            elif lacks_expected_colocalization(profile, other, result):
                failures.append((profile, other, result))
    for profile, other, result in failures:
        if other not in groups[profile]:
            raise build_colocalization_error(profile, other, result, "a track is mislabelled")
    return groups


def warn_filename_assembly_ignored(
    filenames: Sequence[str], reason: str = "the coordinates contradict it"
) -> None:
    if filenames:
        log_warning(
            f"The assembly in the name of {', '.join(filenames)} is ignored, because {reason}.",
            code="filename_assembly_ignored",
        )


def _collect_filename_assemblies(
    groups: Mapping[InputProfile, set[InputProfile]],
) -> dict[str, str | None]:
    """Return the assemblies in file names, except those that aligned inputs contradict."""
    assemblies = {}
    contradicted = []
    for profile, group in groups.items():
        evidence = {other.content_assembly for other in group} - {None}
        evidence = evidence or {other.filename_assembly for other in group} - {None}
        if evidence <= {profile.filename_assembly}:
            assemblies[f"{profile.name}, by its name,"] = profile.filename_assembly
        elif profile.filename_assembly:
            contradicted.append(profile.name)
    warn_filename_assembly_ignored(contradicted)
    return assemblies


def validate_assembly_consistency(
    profiles: Sequence[InputProfile],
    manifest_assemblies: Mapping[str, str | None],
    assembly: str | None = None,
) -> str | None:
    """Return the common assembly of the inputs, or raise if they have none.

    The user declares an assembly for single files in `manifest_assemblies`, and for all with
    `assembly`. Content takes precedence over a declaration, and a declaration over a file name.
    """
    evidence = {
        "`assembly`": assembly,
        **manifest_assemblies,
        **{
            f"{profile.name}, by its coordinates,": profile.content_assembly for profile in profiles
        },
    }
    resolved = resolve_assembly(evidence)
    groups = _group_aligned_inputs(profiles)
    if assembly:
        contradicted = [
            profile.name
            for profile in profiles
            if profile.filename_assembly not in (None, resolved)
        ]
        warn_filename_assembly_ignored(contradicted, f"`assembly` is {resolved}")
    else:
        resolved = resolve_assembly(_collect_filename_assemblies(groups) | evidence)
    for profile in profiles:
        _validate_extents(resolved, profile)
    return resolved


def validate_shared_contigs(
    name: str, contigs: Sequence[str], other_name: str, other_contigs: Sequence[str]
) -> None:
    """Reject two sets of contigs that have none in common."""
    require(
        set(map(normalize_contig_name, contigs)) & set(map(normalize_contig_name, other_contigs)),
        f"{name} shares no contig with {other_name}: the first has {', '.join(contigs[:3])}, and "
        f"the second {', '.join(other_contigs[:3])}. Check that both are complete and use the same "
        "chromosome names.",
        code="no_shared_contigs",
    )
    if not set(contigs) & set(other_contigs):
        log_info(
            "The inputs name contigs differently; they are matched by alias.", code="contig_alias"
        )
