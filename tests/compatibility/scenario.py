"""The public API calls that wrote the format 2 fixtures. Paths are relative to the inputs."""

from functools import partial

import pyarrow as pa

import epitool

NETWORKS = ("cnn", "deep-cnn", "inception", "speid", "epiann")
BASELINES = ("product", "smoothed", "gp", "nearest", "distance", "geometry")
LEARNED_BASELINES = ("learned", "enhancer", "promoter", "window")
WINDOWS = {"genome": "genome.fa", "enhancer_length": 60, "promoter_length": 40}
TREES = epitool.TreeSettings(trees=3)

# The input files that each feature set is computed from.
FEATURE_INPUTS = {
    "epw": {"tracks": "peaks.csv"},
    "eep": {"tracks": "streamed.csv"},
    "ep": {"tracks": "bigwig.csv"},
    "context": {"tracks": "ctcf.csv", "ctcf_sites": "ctcf_sites.bed"},
    "pep-motif": {"motifs": "motifs.meme", "genome": "genome.fa"},
    "pep-word": {},
    "regulation": {"tracks": "peaks.csv", "genes": "genes.bed"},
    "abc": {"tracks": "peaks.csv", "genes": "genes.bed"},
}


def compute_features(feature_set, cell="a"):
    epitool.compute_features(feature_set, cells=[cell], **FEATURE_INPUTS[feature_set])


def train_network(model, name, protocol="single", **overrides):
    sizes = {"kernels": 4, "kernel_width": 8, "pool": 20, "dense": 4}
    network = epitool.NetworkSettings(
        **sizes, learning_rate=0.01, epochs=2, device="cpu", precision="fp32", **overrides
    )
    training = epitool.Training(("a",), split="chromosome", fold=0, name=name)
    donors = ["b"] if protocol == "transfer" else []
    epitool.train(model, training, protocol=protocol, pretrain_cells=donors, network=network)


def train_trees(model, name, cell="a", trees=TREES, split="chromosome", **options):
    training = epitool.Training((cell,), split=split, fold=0, name=name, **options)
    epitool.train(model, training, trees=trees)


def fit_baseline(method, **options):
    training = epitool.Training(("a",), split="random", fold=0, name=method)
    epitool.propensity([method], training, **options)


# In execution order. A step that writes a run has the run's name after its first word.
STEPS = {
    "convert a": lambda: epitool.convert("a.tsv", **WINDOWS),
    "split chromosome": lambda: epitool.split("chromosome", folds=4),
    "convert b": lambda: epitool.convert("b.tsv", **WINDOWS),
    "convert screen": lambda: epitool.convert(
        "screen.tsv", target="regulation", feature_columns=["external_score"]
    ),
    "split locus": lambda: epitool.split("locus", folds=2, cells=["a", "b", "screen"]),
    "convert repeats": lambda: epitool.convert(
        enhancers="enhancers.fa", promoters="promoters.fa", labels="labels.txt", cells=["repeats"]
    ),
    "split random": lambda: epitool.split("random", folds=4),
    "split custom": lambda: epitool.split(
        "custom", table="a.tsv", fold_column="partition", cells=["a"]
    ),
    **{
        f"features {name}": partial(compute_features, name)
        for name in ("epw", "eep", "ep", "context", "pep-motif")
    },
    "features pep-word": partial(compute_features, "pep-word", "repeats"),
    "features regulation": partial(compute_features, "regulation", "screen"),
    "features abc": partial(compute_features, "abc", "screen"),
    "augment a": lambda: epitool.augment(cells=["a"], split="chromosome", fold=0),
    "overlap a b": lambda: epitool.overlap([0.2], cells=["a", "b"]),
    **{f"train {name}": partial(train_network, name, name, augment_epochs=1) for name in NETWORKS},
    "train transfer": partial(train_network, "cnn", "transfer", "transfer", pretrain_epochs=1),
    "train targetfinder": partial(train_trees, "targetfinder", "targetfinder", all_data=True),
    "train custom": partial(train_trees, "targetfinder", "custom", split="custom", features="eep"),
    "train pep-motif": partial(train_trees, "pep", "pep-motif"),
    "train pep-word": partial(train_trees, "pep", "pep-word", "repeats", split="random"),
    "train context": partial(train_trees, "context", "context"),
    "train regulation": partial(
        train_trees,
        "regulation",
        "regulation",
        "screen",
        epitool.TreeSettings(8, learning_rate=0.3),
    ),
    "train abc": partial(train_trees, "abc", "abc", "screen", epitool.TreeSettings()),
    **{f"propensity {name}": partial(fit_baseline, name) for name in BASELINES},
    **{
        f"propensity {name}": partial(fit_baseline, name, trees=TREES) for name in LEARNED_BASELINES
    },
    "import external": lambda: epitool.import_scores(
        "a.tsv", "external_score", cells=["a"], name="external", fold_column="partition"
    ),
}
FITTED_RUNS = [step.split()[1] for step in STEPS if step.startswith(("train", "propensity"))]
# These models have a later version than the stored fits, so training them has other cache keys.
SUPERSEDED_STEPS = ("train speid", "train pep-motif", "train pep-word")
# These feature sets have a later version, so their runs and model files ask to be retrained.
OUTDATED_MODELS = ("regulation", "abc")
SUPERSEDED_STEPS += tuple(
    f"{verb} {name}" for verb in ("features", "train") for name in OUTDATED_MODELS
)
CURRENT_STEPS = [step for step in STEPS if step not in SUPERSEDED_STEPS]

# Per exported run, the pair table and the options that `predict` applies its model file to.
MODEL_INPUTS = {
    **dict.fromkeys(NETWORKS, ("b.tsv", {"genome": "genome.fa"})),
    "targetfinder": ("b.tsv", FEATURE_INPUTS["epw"]),
    "pep-motif": ("b.tsv", FEATURE_INPUTS["pep-motif"]),
    "pep-word": (None, {"cells": ["repeats"]}),
    "context": ("b.tsv", FEATURE_INPUTS["context"]),
    "regulation": ("screen.tsv", FEATURE_INPUTS["regulation"]),
    "abc": ("screen.tsv", FEATURE_INPUTS["abc"]),
}

LINK_CASES = {
    "regulation": {"model": "regulation"},
    "regulation-tracks": {"model": "regulation", "tracks": "peaks.csv"},
    "regulation-streamed": {"model": "regulation", "tracks": "streamed.csv"},
    "abc": {"model": "abc", "tracks": "peaks.csv"},
    "contact": {"model": "contact", "tracks": "peaks.csv", "ctcf_sites": "ctcf_sites.bed"},
}
# Their scores are in tests/fixtures/link-scores.json, and their other columns are those of 0.3.0.
RERECORDED_LINK_CASES = [
    case for case in LINK_CASES if LINK_CASES[case]["model"] in OUTDATED_MODELS
]


def collect_scores(tables):
    return pa.concat_tables(tables)["score"].to_pylist()


def predict_with_model_file(name):
    pairs, options = MODEL_INPUTS[name]
    return collect_scores(epitool.predict(f"{name}.epitool", pairs, **options))


def compute_links(case, everything=True):
    tables = epitool.link("ATAC.bed", "genes.bed", everything=everything, **LINK_CASES[case])
    return pa.concat_tables(tables).to_pydict()
