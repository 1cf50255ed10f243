#!/usr/bin/env bash
# The propensity paper on one cell line.
#
#   examples/propensity_paper.sh PAIRS TRACKS.csv GENOME MOTIFS.meme OUTPUT_DIRECTORY
#
# FOLDS is the number of chromosome folds (default: one per chromosome). TREES adds options to tree models.
# shellcheck disable=SC2086
set -euo pipefail
output_directory=$5
mkdir -p "$output_directory"
export EPITOOL_STORE=$output_directory/epitool.zarr

epitool convert "$1"
epitool features --set epw --tracks "$2"
epitool features --set pep-motif --genome "$3" --motifs "$4"

# Figure 1: memorization baselines against the published models, under random folds.
epitool propensity --split random --method product --method gp --name memory
epitool train --split random --model targetfinder --name targetfinder-random ${TREES:-}
epitool train --split random --model pep --name pep-random ${TREES:-}
epitool evaluate memory-product memory-gp targetfinder-random pep-random > "$output_directory/figure1.tsv"

# Figures 2 and 3, and Table 1: whole chromosomes held out, with the published and with tuned settings.
epitool split held-out --by chromosome --folds "${FOLDS:-all}"
epitool train --split held-out --model targetfinder --name published ${TREES:-}
epitool train --split held-out --model targetfinder --tune --name tuned ${TREES:-}
epitool train --split held-out --model pep --tune --name pep ${TREES:-}
epitool evaluate published tuned pep --by chromosome > "$output_directory/figures2-3.tsv"
epitool evaluate tuned --by fold > "$output_directory/table1.tsv"

# Figures 5 and 6: propensities learned from the same features.
epitool propensity --split held-out --tune --name layer ${TREES:-} \
    --method learned --method enhancer --method promoter --method window
epitool evaluate layer-learned tuned layer-enhancer layer-promoter layer-window > "$output_directory/figures5-6.tsv"
epitool report -o "$output_directory/report.html"
