"""Cases on real data, which have one size. They read $EPITOOL_TEST_DATA."""

import os
from dataclasses import replace
from pathlib import Path

from tests.benchmarks.job import ROOT, CaseUnavailableError, Job

PEAKS = "data/abc/K562.chr22.GRCh38.atac.narrowPeak.gz"
GENES = "data/genes/CollapsedGeneBounds.hg38.bed.gz"
SITES = "data/annotation/ctcf_sites.hg19.bed.gz"
TRAIN_COMMAND = "epitool train --model context --pooled --name links"


def link_data_directory(benchmark):
    """Link the data into the working directory, as `data`."""
    directory = Path(ROOT, os.environ.get("EPITOOL_TEST_DATA", "../shared/data"))
    if not directory.is_dir():
        raise CaseUnavailableError("the real data is absent, so set EPITOOL_TEST_DATA")
    if benchmark.scale != 1:
        raise CaseUnavailableError("real data has one size")
    Path("data").symlink_to(directory)


def prepare_chr22_link(benchmark):
    link_data_directory(benchmark)
    return Job(
        "ATAC peaks of chromosome 22",
        f"epitool link --peaks {PEAKS} --genes {GENES}",
        f"link({PEAKS!r}, {GENES!r})",
    )


def prepare_first_chr22_link(benchmark):
    return replace(prepare_chr22_link(benchmark), has_cold_cache=True)


def prepare_chr22_abc(benchmark):
    link_data_directory(benchmark)
    return Job(
        "The same with `--model abc --all`",
        f"epitool link --model abc --all --peaks {PEAKS} --genes {GENES}",
        f"link({PEAKS!r}, {GENES!r}, model='abc', everything=True)",
    )


def get_element_paths(cell):
    """Return the paths of a cell line's DNase peaks and promoters."""
    [dnase] = Path("data/tracks", cell).glob("*Dnase*")
    return str(dnase), f"data/annotation/{cell}.promoters.bed"


def build_pairs_command(cell):
    return "epitool pairs --enhancers {} --promoters {}".format(*get_element_paths(cell))


def prepare_loop_training(benchmark):
    link_data_directory(benchmark)
    for cell in ("GM12878", "HeLa-S3"):
        loops = f"--loops data/annotation/{cell}.HiCCUPS_looplist.txt.gz"
        benchmark.run_shell(
            f"{build_pairs_command(cell)} {loops} | epitool convert - --cell {cell} --assembly hg19"
        )
        tracks = f"--tracks data/tracks/{cell}/core.csv --ctcf-sites {SITES}"
        benchmark.run_shell(f"epitool features --cell {cell} --set context {tracks}")
    return Job(
        "A pooled context model, 190,000 real pairs",
        TRAIN_COMMAND,
        "train('context', Training(name='links'), protocol='pooled')",
    )


def prepare_loop_prediction(benchmark):
    benchmark.run_shell(prepare_loop_training(benchmark).command)
    tracks = "data/tracks/K562/core.csv"
    benchmark.run_shell(f"{build_pairs_command('K562')} > K562.tsv")
    return Job(
        "2.1 million candidates of a third cell line",
        f"{build_pairs_command('K562')} | epitool predict links -"
        f" --tracks {tracks} --ctcf-sites {SITES}",
        f"predict('links', 'K562.tsv', tracks={tracks!r}, ctcf_sites={SITES!r})",
    )


CASES = {
    "chr22-link": prepare_chr22_link,
    "chr22-link-first": prepare_first_chr22_link,
    "chr22-abc": prepare_chr22_abc,
    "loops-train": prepare_loop_training,
    "loops-predict": prepare_loop_prediction,
}
