"""The fastest stock way to do each job: python -m tests.benchmarks.peers NAME [ARGUMENT ...]."""

import csv
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

CORE_COUNT = len(os.sched_getaffinity(0))


def convert_hdf5():
    import h5py
    import zarr

    with h5py.File("x.h5") as file:
        for name in ("x_X_enhancers", "x_X_promoters"):
            data = file[name]
            output = zarr.create_array(
                f"peer.zarr/{name}",
                shape=data.shape[::2],
                chunks=(256, data.shape[2]),
                dtype="u1",
                overwrite=True,
            )
            for start in range(0, len(data), 256):
                output[start : start + 256] = data[start : start + 256].argmax(1)


def map_signal():
    """Sum each track over regions that are already sorted and deduplicated."""
    with open("tracks.csv") as file:
        files = [row["filename"] for row in csv.DictReader(file)]
    command = "gzip -dc {0} | LC_ALL=C sort --parallel=1 -k1,1 -k2,2n"
    command += " | bedtools map -a regions.bed -b - -c 7 -o sum > {0}.out"
    with ThreadPoolExecutor(CORE_COUNT) as pool:
        list(
            pool.map(
                lambda name: subprocess.run(command.format(name), shell=True, check=True), files
            )
        )


def fit_trees(tree_count, tuned_depth=""):
    """Fit all folds in parallel or, with `tuned_depth`, run a grid search for fold 0."""
    from sklearn.ensemble import GradientBoostingClassifier
    from sklearn.model_selection import GridSearchCV, GroupKFold, PredefinedSplit, cross_val_predict

    values, label, fold = np.load("peer.npz").values()
    model = GradientBoostingClassifier(
        n_estimators=int(tree_count), max_depth=5, max_features="log2"
    )
    if not tuned_depth:
        cross_val_predict(
            model,
            values,
            label,
            cv=PredefinedSplit(fold),
            n_jobs=CORE_COUNT,
            method="predict_proba",
        )
        return
    grid = {
        "n_estimators": [20, 50, 100, 200, 500, 1000, 2000, 4000],
        "max_depth": [int(tuned_depth)],
    }
    search = GridSearchCV(
        model, grid, scoring="average_precision", cv=GroupKFold(3), n_jobs=CORE_COUNT
    )
    search.fit(values[fold > 0], label[fold > 0], groups=fold[fold > 0]).predict_proba(
        values[fold == 0]
    )


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
