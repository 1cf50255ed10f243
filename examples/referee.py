"""Audit third-party predictions from Python: python examples/referee.py SCORES.tsv STORE

SCORES.tsv has the pairs' coordinates and the columns label, score and fold.
"""

import sys

import epitool

scores_path, store = sys.argv[1:]
epitool.convert(scores_path, store=store, cells="submitted")
run = epitool.import_scores(
    scores_path, "score", fold_column="fold", store=store, cells="submitted"
)
for row in epitool.audit(run, store=store):
    print(row["split_verdict"], row["benchmark_verdict"], row["run_verdict"], sep="\n")
