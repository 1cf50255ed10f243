#!/usr/bin/env bash
# Link the peaks of many samples to genes, and count the samples that have each gene linked.
#
#   examples/link_samples.sh GENES OUTPUT_DIRECTORY PEAKS...
#
# Each sample is named after its file, without the suffix. Its links go to OUTPUT_DIRECTORY/NAME.tsv.gz,
# and the counts to stdout. Run it again after a failure: finished samples are skipped.

# Without pipefail, a failed `link` would be masked by gzip's exit code and leave an empty result.
set -euo pipefail
genes=$1
output_directory=$2
shift 2
mkdir -p "$output_directory"

results=()
for peaks in "$@"; do
    sample=$(basename "${peaks%.gz}")
    result=$output_directory/${sample%.*}.tsv.gz
    for previous_result in ${results[@]+"${results[@]}"}; do
        if [[ $previous_result == "$result" ]]; then
            echo "Two samples have the same output file, $result. Rename one." >&2
            exit 1
        fi
    done
    results+=("$result")
    if [[ -e $peaks && $result -nt $peaks && $result -nt $genes ]]; then
        continue
    fi
    epitool link --peaks "$peaks" --genes "$genes" | gzip > "$result.partial"
    mv "$result.partial" "$result"
done

printf 'gene\tsamples\n'
for result in "${results[@]}"; do
    gzip -dc "$result" | tail -n +2 | cut -f8 | sort -u
done | sort | uniq -c | awk '{ print $2 "\t" $1 }'
