"""Formatting an audit's findings as sentences.

Verdicts are result values, which the command line prints unchanged, so they name no flag.
"""

from epitool import registry
from epitool.audit.findings import (
    BenchmarkFinding,
    InitialModelLeak,
    RunFinding,
    ScoreArtifact,
    SplitFinding,
    UnverifiedReason,
)
from epitool.evaluation.confidence_intervals import MIN_CLASS_SIZE, MIN_GROUP_COUNT
from epitool.store.records import ScoringModel

_REGION_DESCRIPTIONS = {
    "enhancer": "an enhancer",
    "promoter": "a promoter",
    "window": "a sequence window",
    "span": "a span",
    "flank": "a flank",
}
_UNVERIFIED_MESSAGES = {
    UnverifiedReason.NO_FOLDS: (
        "the scores were imported without folds, so any pair may be training data. "
        "Import them with a fold column or a stored split."
    ),
    UnverifiedReason.NO_TRAINING_ROWS: (
        "the file does not identify the training pairs. Add their rows, marked 'train'."
    ),
    UnverifiedReason.UNLISTED_ROWS: (
        "some pairs are not known to be held out, and they overlap the scored pairs. "
        "Give every pair a row and a fold."
    ),
    UnverifiedReason.UNEVEN_FOLDS: (
        "one fold scores far higher than another, which suggests that it is training data. "
        "Evaluate the run by fold, and mark any training rows 'train'."
    ),
    UnverifiedReason.FORMAT_1_IMPORT: (
        "an earlier release imported these scores, and ignored any column that marks training "
        "rows. Import them again, replacing this run."
    ),
    UnverifiedReason.FORMAT_1_SPLIT: (
        "an earlier release created this split, and may have read training rows as a fold. "
        "Import the scores again with a fold column."
    ),
    UnverifiedReason.UNKNOWN_MODEL: (
        "the file names an epitool model that is neither shipped nor a run of this store, so its "
        "training data are unknown. Import the scores again with its model file."
    ),
    UnverifiedReason.INITIAL_MODEL: (
        "the run was fine-tuned, and the training pairs of its initial model cannot be compared "
        "with the held-out pairs. Fine-tune from a run in this store."
    ),
}
_ARTIFACT_MESSAGES = {
    ScoreArtifact.LABEL_COPY: (
        "the scores match the labels so closely that they probably derive from them. "
        "Check the score column and how the file was generated."
    ),
    ScoreArtifact.ELEMENT_LABELS: (
        "the scores of negative pairs identify the elements that have a positive pair, as an "
        "element's mean label would. Check that no input was computed from held-out labels."
    ),
    ScoreArtifact.SAMPLING_DENSITY: (
        "the scores are predictable from the table's pair density, which leaks the labels. "
        "Test them on a table whose pairs were sampled independently of their labels."
    ),
    ScoreArtifact.PAIR_SELECTION: (
        "the difference may result only from which pairs have a score, as for a list that was "
        "selected by label. Provide an unthresholded score for every pair."
    ),
    ScoreArtifact.ABRUPT_CUTOFF: (
        "positives stop abruptly below one score, and above it the run does not beat the "
        "baselines, as for a list that was selected by label. Check how the low scores were made."
    ),
    ScoreArtifact.OUTCOME_COLUMN: (
        "the score column has the name of a screen's measurement, from which labels are derived. "
        "If it holds predictions, rename it."
    ),
    ScoreArtifact.MEASUREMENT_NOISE: (
        "the scores of negative pairs are unrelated to distance, which predicts these labels well. "
        "That is typical of the screen's own measurement, or of labels with noise added. "
        "Check the score column."
    ),
}
_BASELINE_DESCRIPTIONS = {
    "imitation": "'imitation', a surrogate of the run from distance, lengths and pair density",
    "density": "'density', trees on distance and the number of nearby pairs in the table",
}
_MIN_REPORTED_TIE_FRACTION = 0.1
# From this AUROC with shuffled labels, the propensity test is uninformative.
_SATURATED_SHUFFLED_AUROC = 0.999


def _format_percent(fraction: float) -> str:
    if 0.99 < fraction < 1:
        return "over 99%"
    return f"{fraction:.0%}" if fraction >= 0.01 else "under 1%"


def _format_length(bases: int) -> str:
    return f"{bases / 1e6:g} Mb" if bases >= 1e6 else f"{bases / 1e3:g} kb"


def _describe_revealing_columns(columns: tuple[str, ...]) -> str:
    names = ", ".join(map(repr, columns))
    if len(columns) == 1:
        return f"column {names} encodes the labels"
    return f"columns {names} each encode the labels"


def _describe_leak(finding: SplitFinding) -> str:
    fractions = ", ".join(
        f"{_format_percent(finding.overlap_fractions[kind])} share {_REGION_DESCRIPTIONS[kind]}"
        for kind in finding.leaking_kinds
    )
    overlap = f"of the held-out pairs, {fractions} with the training data"
    if finding.other_cells:
        return f"Leak for any model also trained on {' or '.join(finding.other_cells)}: {overlap}."
    source = f" in the file's column {finding.leaking_column!r}" if finding.leaking_column else ""
    sentences = [f"Leak{source}: {overlap}."]
    if finding.leaking_kinds == ["flank"]:
        flank = _format_length(finding.regions.flank)
        sentences.append(f"This model reads {flank} on each side of a pair.")
    return " ".join([*sentences, "This split overestimates performance on new regions."])


def _format_model(model: ScoringModel) -> str:
    return f"model {model.name!r} (digest {model.digest})"


def _describe_initial_leak(leak: InitialModelLeak) -> str:
    cause = "overlap the regions that it was trained on."
    if leak.is_by_chromosome:
        cause = (
            "are on its training chromosomes, which count as seen because its pairs are unknown."
        )
    return (
        f"Leak through the initial model {leak.model!r}: {_format_percent(leak.fraction)} of the "
        f"held-out pairs {cause} Hold out chromosomes that it was not trained on."
    )


def _describe_clean_split(finding: SplitFinding) -> str:
    kinds = finding.regions.kinds
    if not kinds:
        return "Clean: this model uses no training labels, so it cannot memorize them."
    regions = f"{', '.join(kinds[:-1])} or {kinds[-1]}" if len(kinds) > 1 else kinds[0]
    sentences = [f"Clean: no held-out pair shares its {regions} with the training data."]
    if "flank" not in kinds and finding.overlap_fractions.get("flank"):
        flank = _format_length(finding.regions.flank)
        sentences.append(f"The split leaks for a model that reads {flank} on each side of a pair.")
    if finding.unused_count:
        sentences.append(f"The {finding.unused_count:,} pairs without a fold were not checked.")
    if finding.is_declared:
        sentences.append(
            "This rests on the importer's declaration that the model was trained with these "
            "folds, which no test of scores can verify."
        )
    elif model := finding.scoring_model:
        sentences.append(f"The training chromosomes are those recorded by {_format_model(model)}.")
    return " ".join(sentences)


def format_split_verdict(finding: SplitFinding) -> str:
    if (model := finding.scoring_model) and finding.is_declared_training:
        return (
            f"Leak: the scores are from {_format_model(model)}, which was trained on this cell "
            "line's pairs of every scored chromosome. Its held-out metrics are in its model card."
        )
    if model and finding.unverified_reason is UnverifiedReason.SHARED_CHROMOSOMES:
        return (
            f"Unknown: the scores are from {_format_model(model)}, which was trained on the same "
            f"chromosomes in {', '.join(model.trained_on)}. Its training pairs may overlap these."
        )
    if finding.is_declared_training:
        return "Not held out: the file marks every scored row as training data."
    if finding.revealing_columns:
        cause = _describe_revealing_columns(finding.revealing_columns)
        return f"Leak: {cause}, and this model uses the table's columns as features."
    if finding.initial_leak:
        leaks = [_describe_leak(finding)] if finding.leaking_kinds else []
        return " ".join([_describe_initial_leak(finding.initial_leak), *leaks])
    if finding.leaking_kinds:
        return _describe_leak(finding)
    if finding.unverified_reason:
        return f"Unknown: {_UNVERIFIED_MESSAGES[finding.unverified_reason]}"
    return _describe_clean_split(finding)


def _describe_elements(finding: BenchmarkFinding) -> str:
    test = finding.propensity_test
    if not finding.has_sufficient_pairs or not test:
        return f"Testing element identity requires {MIN_CLASS_SIZE} pairs of each class."
    evidence = (
        f"exact propensities (AUROC {test.auroc:.3f}) rank a negative above a positive in "
        f"{1 - test.auroc:.2%} of comparisons, against {1 - test.mean_shuffled_auroc:.2%} "
        "with shuffled labels"
    )
    if finding.is_explained_by_elements:
        return f"Element identity explains the labels: {evidence}."
    if test.mean_shuffled_auroc >= _SATURATED_SHUFFLED_AUROC:
        return (
            "Element identity cannot be tested: elements recur so rarely that exact propensities "
            f"fit any labels (AUROC {test.auroc:.3f}, and {test.mean_shuffled_auroc:.3f} with "
            "shuffled labels)."
        )
    return f"Element identity is not shown to explain the labels: {evidence}."


def _describe_geometry(finding: BenchmarkFinding) -> str:
    if not finding.geometry:
        return "Geometry cannot be tested without coordinates."
    if finding.is_explained_by_geometry is None:
        return "The data are insufficient to test geometry."
    evidence = f"AUPRC {finding.geometry.auprc.value:.3f} (chance {finding.chance:.3f})"
    if finding.is_explained_by_geometry:
        return f"Distance and element lengths partly explain the labels: {evidence}."
    return f"Distance and element lengths give {evidence}."


def format_benchmark_verdict(finding: BenchmarkFinding) -> str:
    sentences = [_describe_elements(finding), _describe_geometry(finding)]
    if finding.density and finding.is_explained_by_density:
        sentences.append(
            "The table's sampling leaks the labels: trees on distance and the number of nearby "
            f"pairs give AUPRC {finding.density.auprc.value:.3f}. Only a method that reads the "
            "table's other rows can exploit this; a model of tracks or sequence cannot."
        )
    if finding.revealing_columns:
        cause = _describe_revealing_columns(finding.revealing_columns)
        sentences.insert(0, f"In this table, {cause}.")
    return " ".join(sentences)


def _describe_difference(finding: RunFinding, baseline: str) -> str:
    if baseline == "chance":
        return f"the run's AUROC of {finding.areas.auroc.value:.3f} is not significantly above 0.5"
    auprc = finding.areas.auprc.value
    difference = finding.differences[baseline].auprc
    return (
        f"AUPRC is {auprc:.3f}, against {auprc - difference.value:.3f} for baseline "
        f"{_BASELINE_DESCRIPTIONS.get(baseline, repr(baseline))} (difference "
        f"{difference.value:+.3f}, 95% interval {difference.low:+.3f} to {difference.high:+.3f})"
    )


def _describe_ties(finding: RunFinding) -> str:
    percent = _format_percent(finding.tied_fraction)
    summary = f"Of the pairs, {percent} have the fill value or another tied score."
    has_advantage = finding.skill != "too little data" and not finding.unbeaten_baselines
    if not has_advantage or not finding.best_baseline:
        return summary
    untied = finding.untied_finding
    if untied is None or untied.skill == "too little data" or not untied.best_baseline:
        return f"{summary} The other pairs are too few to evaluate."
    baseline = next(iter(untied.unbeaten_baselines), untied.best_baseline)
    return f"{summary} On the other pairs, {_describe_difference(untied, baseline)}."


def _describe_skill(finding: RunFinding, split: SplitFinding) -> str:
    if finding.skill == "too little data":
        return (
            f"Too little data: {finding.positive_count:,} held-out positives in "
            f"{finding.effective_group_count:.1f} effective groups (chromosomes or loci). At least "
            f"{MIN_CLASS_SIZE} pairs of each class and {MIN_GROUP_COUNT} groups are required."
        )
    if finding.unbeaten_baselines:
        evidence = _describe_difference(finding, finding.unbeaten_baselines[0])
        return f"The run does not beat the baselines: {evidence}."
    if not finding.best_baseline:
        return "Unknown: no baseline can be fitted without folds or coordinates."
    evidence = _describe_difference(finding, finding.best_baseline)
    if finding.may_have_seen_labels:
        return f"Unknown: {evidence}, but the model may have been trained on these labels."
    if finding.artifact:
        return f"Unknown: {evidence}, but {_ARTIFACT_MESSAGES[finding.artifact]}"
    if split.status == "leak":
        return (
            f"The run beats the baselines, possibly because of the leak: {evidence}. "
            "Confirm this on held-out chromosomes."
        )
    if registry.LEARNED.name in finding.differences:
        return f"The run beats every baseline, so it captures pair-specific signal: {evidence}."
    return (
        f"The run beats the memorization and geometry baselines: {evidence}. "
        "It may still predict only the elements' propensities."
    )


def format_run_verdict(finding: RunFinding, split: SplitFinding) -> str:
    verdict = _describe_skill(finding, split)
    if split.is_declared and finding.beats_baselines:
        verdict += " This rests on the importer's declaration that the scores were held out."
    is_selection = finding.artifact is ScoreArtifact.PAIR_SELECTION and finding.skill == "unknown"
    if is_selection or finding.tied_fraction >= _MIN_REPORTED_TIE_FRACTION:
        return f"{verdict} {_describe_ties(finding)}"
    return verdict
