#!/usr/bin/env bash
# Train on one cell line's loops, and link the peaks of another, which has none, to promoters.
#
#   examples/link_peaks.sh TRAINING TARGET CTCF_SITES.bed OUTPUT_DIRECTORY
#
# TRAINING and TARGET are directories with enhancers.bed, promoters.bed and tracks.csv. TRAINING also has loops.bedpe.
# TRAIN adds options to the training.
set -euo pipefail
training_directory=$1
target_directory=$2
sites=$3
output_directory=$4
mkdir -p "$output_directory"
export EPITOOL_STORE=$output_directory/epitool.zarr

epitool pairs --enhancers "$training_directory/enhancers.bed" --promoters "$training_directory/promoters.bed" --loops "$training_directory/loops.bedpe" |
    epitool convert - --cell known
epitool features --set context --tracks "$training_directory/tracks.csv" --ctcf-sites "$sites"
# shellcheck disable=SC2086
epitool train --model context --pooled --name links ${TRAIN:-}
epitool audit links --strict

epitool pairs --enhancers "$target_directory/enhancers.bed" --promoters "$target_directory/promoters.bed" |
    epitool predict links - --tracks "$target_directory/tracks.csv" --ctcf-sites "$sites" --format e2g > "$output_directory/links.tsv"
