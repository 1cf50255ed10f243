#!/usr/bin/env bash
# Every table and figure of the CNN paper, then the same on held-out loci.
#
#   examples/cnn_paper.sh all_sequence_data.h5 OUTPUT_DIRECTORY
#
# SPLITS selects the splits. TRAIN adds options to every training, and PRETRAIN to those with pre-training.
set -euo pipefail
output_directory=$2
mkdir -p "$output_directory"
export EPITOOL_STORE=$output_directory/epitool.zarr

epitool convert "$1"
# SPEID's file has no coordinates, so this compares windows. The pair tables give Table 1 itself.
epitool overlap --threshold 0.2 --threshold 1.0 > "$output_directory/table1.tsv"

# Train, write the train-by-test matrices under the name $1, and append the runs to all_runs.
write_tables() {
    local name=$1 run runs=()
    shift
    # shellcheck disable=SC2086
    epitool train --split "$split" "$@" ${TRAIN:-} > "$output_directory/$split.$name.runs.tsv"
    while read -r run; do
        runs+=("$run")
    done < <(tail -n +2 "$output_directory/$split.$name.runs.tsv" | cut -f1 | uniq)
    epitool evaluate --matrix --metric auroc --metric auprc --metric f1 "${runs[@]}" > "$output_directory/$split.$name.tsv"
    all_runs+=("${runs[@]}")
}

# An option cannot be repeated, so one in TRAIN replaces this default.
augment_option=--augment-epochs=4
if [[ ${TRAIN:-} == *--augment-epochs* ]]; then
    augment_option=
fi

# shellcheck disable=SC2086
for split in ${SPLITS:-random locus}; do
    all_runs=()
    write_tables tables2-3 --model speid
    write_tables tables4-5 $augment_option
    write_tables tables6-7 --pretrain-others ${PRETRAIN:-}
    write_tables tables8-9 --transfer ${PRETRAIN:-}
    write_tables pooled --pooled
    epitool evaluate "${all_runs[@]}" > "$output_directory/$split.figure2.tsv"
    epitool report "${all_runs[@]}" -o "$output_directory/$split.html"
    for model in deep-cnn inception epiann; do
        write_tables "$model" --model "$model"
    done
done
