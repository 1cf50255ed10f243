"""Run the cases of tests/link_cases.py on K562's DNase peaks and B cells' ATAC peaks.

python -m tests.tools.link_robustness DATA_DIRECTORY [--chromosome chr2 ...] [--case NAME ...]
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import pandas as pd

from epitool.formats.peaks import read_peaks
from epitool.formats.tracks import read_manifest
from tests.link_cases import CASES, CaseRunner


def read_peak_table(path, chromosomes):
    peaks = read_peaks(path)
    intervals = peaks.intervals
    columns = {"chrom": intervals.chrom, "start": intervals.start, "end": intervals.end}
    table = pd.DataFrame(columns).assign(signal=peaks.signal, summit=peaks.summit)
    return table[table["chrom"].isin(chromosomes)].reset_index(drop=True)


def build_runners(data, chromosomes):
    k562, gm12878 = (
        {
            name: paths[0]
            for name, paths in read_manifest(data / f"tracks/{cell}/core.csv").files.items()
        }
        for cell in ("K562", "GM12878")
    )
    b_cells, monocytes = (data / f"blood/{cell}.narrowPeak.gz" for cell in ("B", "Mono"))
    dnase = next(name for name in k562 if name.lower().startswith("dnase"))
    # GM12878 is a B cell line, so it supplies the B cells' ChIP-seq peaks.
    samples = {"K562": (k562[dnase], gm12878[dnase], k562), "B": (b_cells, monocytes, gm12878)}
    runners = {}
    for name, (path, other_path, tracks) in samples.items():
        paths = (path, other_path, tracks["CTCF"], tracks["H3K27ac"])
        peaks, *others = (read_peak_table(path, chromosomes) for path in paths)
        runners[name] = CaseRunner(peaks, "hg19", *others)
    return runners


def run_case(case, runner):
    try:
        return case(runner)
    except AssertionError as error:
        return f"FAILED: {' '.join(str(error).split())[-300:]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--chromosome", nargs="+", default=["chr2"])
    parser.add_argument("--case", nargs="+", default=[""], help="substrings of case names")
    arguments = parser.parse_args()
    runners = build_runners(arguments.data.resolve(), arguments.chromosome)
    print("case", *runners, sep="\t")
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for case in CASES:
            if any(substring in case.__name__ for substring in arguments.case):
                results = [run_case(case, runner) for runner in runners.values()]
                print(case.__name__, *results, sep="\t", flush=True)


if __name__ == "__main__":
    main()
