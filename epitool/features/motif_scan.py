"""A SIMD scan of sequences for many motifs, on both strands, at an exact p-value threshold."""

from collections.abc import Sequence

import numpy as np

from epitool.genome import DnaArray, IntArray
from epitool.genome.motifs import (
    KMER_LENGTH,
    N_SCORE,
    Motif,
    MotifScoreMatrix,
    build_kmer_table,
    encode_kmers,
)
from epitool.runtime import parallel
from epitool.runtime.jit import allocate_aligned, kernel
from epitool.runtime.simd import count_at_least, load, store, update_argmax

P_VALUE = 1e-4
_LANE_COUNT = 64  # motif strands that are scanned in one vector
_VECTOR_BYTES = 4 * _LANE_COUNT
_BATCH_SIZE = 64  # sequences per task


@kernel
def _scan_lanes(
    kmers: IntArray,
    bounds: IntArray,
    table: IntArray,
    thresholds: IntArray,
    hit_counts: IntArray,
    max_scores: IntArray,
) -> None:
    """Update `hit_counts` and `max_scores`, both (sequences, lanes), in place."""
    threshold = load(thresholds, 0, _VECTOR_BYTES)
    for sequence in range(len(bounds)):
        hit_count = load(hit_counts, sequence * _LANE_COUNT, _VECTOR_BYTES)
        max_score = load(max_scores, sequence * _LANE_COUNT, _VECTOR_BYTES)
        for position in range(bounds[sequence, 0], bounds[sequence, 1]):
            score = load(table, kmers[np.uint64(position)] * _LANE_COUNT, _VECTOR_BYTES)
            for tap in range(1, len(table)):
                row = tap * 5**KMER_LENGTH + kmers[np.uint64(position + KMER_LENGTH * tap)]
                score = score + load(table, row * _LANE_COUNT, _VECTOR_BYTES)
            hit_count = count_at_least(hit_count, score, threshold)
            max_score = update_argmax(max_score, max_score, score, 0)[0]
        store(hit_counts, sequence * _LANE_COUNT, hit_count)
        store(max_scores, sequence * _LANE_COUNT, max_score)


def _build_aligned_table(matrices: Sequence[IntArray]) -> IntArray:
    table = build_kmer_table(matrices, _LANE_COUNT)
    buffer = allocate_aligned(table.size // _LANE_COUNT, _LANE_COUNT)
    aligned_table = buffer.view(np.int32).reshape(table.shape)
    aligned_table[:] = table
    return aligned_table


class MotifScanner:
    def __init__(self, motifs: Sequence[Motif]) -> None:
        score_matrices = [MotifScoreMatrix.from_motif(motif) for motif in motifs]
        matrices = [strand for matrix in score_matrices for strand in matrix.strand_matrices]
        thresholds = [matrix.get_score_threshold(P_VALUE) for matrix in score_matrices]
        self._thresholds = np.repeat(thresholds, 2).astype(np.int32)
        by_width = np.argsort([len(matrix) for matrix in matrices], kind="stable")
        groups = [by_width[rows] for rows in parallel.split_range(len(by_width), _LANE_COUNT)]
        self._groups = [
            (lanes, _build_aligned_table([matrices[lane] for lane in lanes])) for lanes in groups
        ]
        self._padding = np.zeros(max(map(len, matrices)) + 2 * KMER_LENGTH, np.uint8)

    def _scan_batch(self, sequences: Sequence[DnaArray]) -> IntArray:
        chunks = [chunk for sequence in sequences for chunk in (sequence, self._padding)]
        kmers = encode_kmers(np.concatenate(chunks))
        lengths = np.array([len(sequence) for sequence in sequences])
        starts = np.cumsum(lengths + len(self._padding)) - lengths - len(self._padding)
        bounds = np.column_stack([starts, starts + lengths])
        result = np.empty((2, len(sequences), len(self._thresholds)), np.int32)
        for lanes, table in self._groups:
            hit_counts = np.zeros((len(sequences), _LANE_COUNT), np.int32)
            max_scores = np.full_like(hit_counts, N_SCORE)
            thresholds = np.resize(self._thresholds[lanes], _LANE_COUNT)
            _scan_lanes(kmers, bounds, table, thresholds, hit_counts, max_scores)
            result[:, :, lanes] = hit_counts[:, : len(lanes)], max_scores[:, : len(lanes)]
        return result

    def scan(self, sequences: Sequence[DnaArray]) -> tuple[IntArray, IntArray]:
        """Return the hit counts and the maximum scores, both (sequences, motifs, 2) int32."""
        batches = [sequences[rows] for rows in parallel.split_range(len(sequences), _BATCH_SIZE)]
        results = parallel.map_parallel(self._scan_batch, batches)
        hit_counts, max_scores = np.concatenate(results, 1).reshape(2, len(sequences), -1, 2)
        return hit_counts, max_scores
