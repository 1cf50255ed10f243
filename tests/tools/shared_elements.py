"""Compare the shared elements of a sample sheet with merging all overlaps, as samples are added.

python -m tests.tools.shared_elements SAMPLE_SHEET
"""

import sys

import numpy as np

from epitool.genome.intervals import GlobalCoordinates, Intervals, cluster_overlaps
from epitool.sample.inputs import SampleFiles
from epitool.sample.sample_set_inputs import SampleSetInputs, read_sample_set
from epitool.sample.shared_elements import map_shared_elements, select_shared_elements


def compute_merged_widths(intervals):
    start, end = GlobalCoordinates().get_spans(intervals)
    clusters = cluster_overlaps(start, end)
    order = np.argsort(clusters)
    first_rows = np.flatnonzero(np.diff(clusters[order], prepend=-1))
    return np.maximum.reduceat(end[order], first_rows) - np.minimum.reduceat(
        start[order], first_rows
    )


def main(sheet):
    sample_set = read_sample_set(SampleSetInputs(samples=sheet), SampleFiles())
    print("samples\telements\tp99_width\tmax_width\tmerged_p99\tmerged_max\trepresented")
    for count in sorted({1, 2, len(sample_set)}):
        loaders = {member.name: member.data.elements.load for member in sample_set.members[:count]}
        shared = select_shared_elements(loaders)
        samples = [load() for load in loaders.values()]
        widths = shared.intervals.end - shared.intervals.start
        merged = compute_merged_widths(
            Intervals.concatenate([local.intervals for local in samples])
        )
        represented = [
            np.isin(np.arange(len(local.signal)), map_shared_elements(shared, local))
            for local in samples
        ]
        quantiles = np.r_[np.percentile(widths, (99, 100)), np.percentile(merged, (99, 100))]
        fraction = np.concatenate(represented).mean()
        print(count, len(widths), *quantiles.astype(int), f"{fraction:.1%}", sep="\t")


if __name__ == "__main__":
    main(sys.argv[1])
