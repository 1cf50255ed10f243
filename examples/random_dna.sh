#!/usr/bin/env bash
# Tables 4 and 8 of the CNN paper, with random DNA at the real coordinates.
#
#   examples/random_dna.sh OUTPUT_DIRECTORY PAIR_TABLE...
#
# Any AUROC above 0.5 is memorization of elements. The defaults are the paper's network and epochs.
# TRAIN adds options to every training, SINGLE to Table 4's and TRANSFER to Table 8's. For a laptop:
#
#   TRAIN='--kernels 32 --dense 128 --lr 1e-4' SINGLE='--epochs 6' TRANSFER='--pretrain-epochs 5 --epochs 4'
set -euo pipefail
output_directory=$1
shift
mkdir -p "$output_directory"
export EPITOOL_STORE=$output_directory/epitool.zarr

epitool convert "$@" --null-genome

# Train on each cell line, and write the train-by-test AUROC matrix under the name $1.
write_table() {
    local path=$output_directory/$1
    shift
    # shellcheck disable=SC2086
    epitool train --split random "$@" ${TRAIN:-} > "$path.runs.tsv"
    tail -n +2 "$path.runs.tsv" | cut -f1 | xargs epitool evaluate --matrix --metric auroc > "$path.tsv"
}

# shellcheck disable=SC2086
write_table table4 ${SINGLE:-}
# shellcheck disable=SC2086
write_table table8 --transfer ${TRANSFER:-}
