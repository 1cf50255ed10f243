"""Training and scoring of networks, on random DNA."""

from functools import partial

from tests.benchmarks import inputs
from tests.benchmarks.cases.stages import convert_pairs, export_folds
from tests.benchmarks.job import STOCK_TORCH, Job

STOCK_NAME = "Stock PyTorch's steps"


def convert_sequences(benchmark, pair_count, cell="x"):
    convert_pairs(benchmark, pair_count, cell, "--null-genome")


def count_training_pairs(benchmark):
    return int((export_folds(benchmark) > 0).sum())


def prepare_training(benchmark, model="cnn", pair_count=13_000, epochs=1, **changed_settings):
    convert_sequences(benchmark, benchmark.scale_count(pair_count))
    options = "".join(
        f" --{name.replace('_', '-')} {value}" for name, value in changed_settings.items()
    )
    settings = {"epochs": epochs, "augment_epochs": 0, **changed_settings}
    return Job(
        f"`train --model {model} --epochs {epochs}{options}`, {pair_count:,} pairs",
        f"epitool train --model {model} --epochs {epochs} --augment-epochs 0{options}",
        f"train({model!r}, network=NetworkSettings(**{settings}))",
        STOCK_NAME,
        (f"{STOCK_TORCH} train --model {model}{options}",),
        epochs * count_training_pairs(benchmark),
    )


def prepare_transfer(benchmark):
    convert_sequences(benchmark, benchmark.scale_count(26_000))
    convert_sequences(benchmark, 300, "y")
    convert_sequences(benchmark, 300, "z")
    transfer = "epitool train --transfer --pretrain-cell y --pretrain-cell z --pretrain-epochs 1"
    benchmark.run_shell(f"{transfer} --cell y --epochs 1")
    return Job(
        "`train --transfer --epochs 5`, 26,000 pairs",
        f"{transfer} --cell x --epochs 5",
        "train('cnn', Training(('x',)), protocol='transfer', pretrain_cells=['y', 'z'], "
        "network=NetworkSettings(epochs=5, pretrain_epochs=1))",
        STOCK_NAME,
        (f"{STOCK_TORCH} frozen",),
        5 * count_training_pairs(benchmark),
    )


def prepare_scoring(benchmark, pair_count=22_000, enhancer_count=0, promoter_count=0):
    convert_sequences(benchmark, 300)
    benchmark.run_shell("epitool train --epochs 1")
    inputs.write_pairs(
        "new.tsv",
        benchmark.scale_count(pair_count),
        seed=7,
        enhancer_count=benchmark.scale_count(enhancer_count),
        promoter_count=benchmark.scale_count(promoter_count),
    )
    return Job(
        f"`predict` with the CNN, {pair_count:,} pairs",
        "epitool predict cnn-x new.tsv",
        "predict('cnn-x', 'new.tsv')",
        STOCK_NAME,
        (f"{STOCK_TORCH} score",),
        benchmark.scale_count(pair_count),
    )


def prepare_cache_hit(benchmark):
    job = prepare_training(benchmark, pair_count=2600)
    benchmark.run_shell(job.command)
    return Job("`train` a second time", job.command, job.call)


CASES = {
    "train": prepare_training,
    "train-long": partial(prepare_training, pair_count=26_000, epochs=3),
    "train-batch-32": partial(prepare_training, pair_count=4000, batch_size=32),
    "train-batch-256": partial(prepare_training, batch_size=256),
    "train-width-15": partial(prepare_training, kernel_width=15),
    "train-fp32": partial(prepare_training, pair_count=6000, precision="fp32"),
    **{
        model: partial(prepare_training, model=model, pair_count=6000)
        for model in ("deep-cnn", "inception", "speid", "epiann")
    },
    "transfer": prepare_transfer,
    "score": prepare_scoring,
    "score-candidates": partial(
        prepare_scoring, pair_count=10**6, enhancer_count=20_000, promoter_count=5000
    ),
    "cache-hit": prepare_cache_hit,
}
