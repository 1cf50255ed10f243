"""word2vec: continuous bag of words (CBOW) with negative sampling, in minibatches on the CPU.

The objective and the hyperparameters are gensim's defaults. gensim updates the weights after each
position; here all positions of a minibatch read the same weights. So a window's sum is a
difference of prefix sums, and positions that share negative samples need only matrix products.
PyTorch computes the products. The prefix sums and the row updates are Numba kernels, because
`cumsum` and `index_add_` take several passes over memory on the CPU.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from epitool.genome import FloatArray, IndexArray, IntArray
from epitool.models.neural.hardware import translate_memory_errors
from epitool.runtime import parallel
from epitool.runtime.jit import kernel

EPOCHS = 5
NEGATIVE_COUNT = 5
INITIAL_LEARNING_RATE = 0.025
FINAL_LEARNING_RATE = 0.0001
SUBSAMPLING_THRESHOLD = 1e-3
NOISE_EXPONENT = 0.75
MAX_LOGIT = 6  # a target whose absolute logit reaches this value has no gradient, as in gensim
# Sequential updates saturate in a tandem repeat, but summed ones diverge. So a word that occurs
# more often in a minibatch has its update scaled by MAX_OCCURRENCES / occurrences.
MAX_OCCURRENCES = 8
BATCH_SIZE = 1024
GROUP_SIZE = 16  # centers that share their negative samples

_CHUNK_SIZE = 2**16  # positions whose random numbers are drawn at a time
_NOISE_TABLE_SIZE = 2**20


@dataclass(frozen=True)
class ContextBatch:
    """Center i predicts tokens[centers[i]] from the rest of tokens[starts[i]:stops[i]].

    Every window contains its center and at least one other position.
    """

    tokens: IndexArray
    centers: IndexArray
    starts: IndexArray
    stops: IndexArray

    def select_rows(self, rows: slice) -> Self:
        """Return the centers in `rows`, with only the tokens that their windows span."""
        centers = self.centers[rows]
        starts = self.starts[rows]
        stops = self.stops[rows]
        offset = starts.min()
        tokens = self.tokens[offset : stops.max()]
        return type(self)(tokens, centers - offset, starts - offset, stops - offset)


class CorpusSampler:
    """Draws the subsampled corpus, the window radii and the negative samples."""

    def __init__(self, counts: IntArray, window: int, rng: np.random.Generator) -> None:
        """Take `counts` as each word's occurrences, or 0 for a word that is excluded."""
        self._window = window
        self._rng = rng
        ratio = SUBSAMPLING_THRESHOLD * counts.sum() / np.maximum(counts, 1)
        self._keep_probability = np.where(counts > 0, np.sqrt(ratio) + ratio, 0)
        cumulative = np.cumsum(counts**NOISE_EXPONENT)
        bounds = np.rint(cumulative / cumulative[-1] * _NOISE_TABLE_SIZE).astype(np.int64)
        word_ids = np.arange(len(counts), dtype=np.min_scalar_type(len(counts)))
        self._noise_table = np.repeat(word_ids, np.diff(bounds, prepend=0))

    def sample_batch(self, sentences: list[IndexArray]) -> ContextBatch:
        """Return one center for each retained token that has a context in its own sentence."""
        rng = self._rng
        tokens = np.concatenate(sentences).astype(np.int64)
        retained = np.flatnonzero(rng.random(len(tokens)) < self._keep_probability[tokens])
        tokens = tokens[retained]
        bounds = np.searchsorted(retained, np.cumsum([0, *map(len, sentences)]))
        lengths = np.diff(bounds)
        centers = np.flatnonzero(np.repeat(lengths > 1, lengths))
        center_counts = np.where(lengths > 1, lengths, 0)
        radii = rng.integers(1, self._window + 1, len(centers))
        starts = np.maximum(centers - radii, np.repeat(bounds[:-1], center_counts))
        stops = np.minimum(centers + radii + 1, np.repeat(bounds[1:], center_counts))
        return ContextBatch(tokens, centers, starts, stops)

    def sample_negatives(self, center_count: int) -> IndexArray:
        """Draw (groups, NEGATIVE_COUNT) words, one group per GROUP_SIZE centers, rounded up."""
        shape = (-(-center_count // GROUP_SIZE), NEGATIVE_COUNT)
        return self._noise_table[self._rng.integers(_NOISE_TABLE_SIZE, size=shape)].astype(np.int64)


@kernel
def _get_row(grouped: FloatArray, index: int) -> FloatArray:
    """Return the row of center `index` in a (groups, GROUP_SIZE, dimensions) array.

    Groups are interleaved, because adjacent centers' similar contexts would correlate their noise.
    """
    return grouped[index % len(grouped), index // len(grouped)]


@kernel
def _add_scaled(destination: FloatArray, source: FloatArray, scale: float) -> None:
    factor = np.float32(scale)
    for column in range(len(destination)):
        destination[column] += factor * source[column]


@kernel
def _scatter_rows(
    destination: FloatArray, indices: IndexArray, weights: FloatArray, source: FloatArray
) -> None:
    """Add weights[i] * row i of the grouped array `source` to destination[indices[i]]."""
    for row in range(len(indices)):
        _add_scaled(destination[indices[row]], _get_row(source, row), weights[row])


@kernel
def _average_contexts(
    vectors: FloatArray,
    tokens: IndexArray,
    centers: IndexArray,
    starts: IndexArray,
    stops: IndexArray,
    hidden: FloatArray,
) -> None:
    """Write each center's mean context vector to its row of `hidden`."""
    dimensions = vectors.shape[1]
    prefix = np.empty((len(tokens) + 1, dimensions), np.float32)
    prefix[0] = 0
    summed_count = 0
    for row in range(len(centers)):
        # The prefix sum advances with the windows, so that its rows are read from the cache.
        while summed_count < stops[row]:
            previous = prefix[summed_count]
            current = prefix[summed_count + 1]
            vector = vectors[tokens[summed_count]]
            for column in range(dimensions):
                current[column] = previous[column] + vector[column]
            summed_count += 1
        lower = prefix[starts[row]]
        upper = prefix[stops[row]]
        mean = _get_row(hidden, row)
        vector = vectors[tokens[centers[row]]]
        scale = np.float32(1 / (stops[row] - starts[row] - 1))
        for column in range(dimensions):
            mean[column] = (upper[column] - lower[column] - vector[column]) * scale


@kernel
def _update_contexts(
    vectors: FloatArray,
    tokens: IndexArray,
    centers: IndexArray,
    starts: IndexArray,
    stops: IndexArray,
    steps: FloatArray,
) -> None:
    """Add each center's row of `steps` to its context words' vectors, by a difference array.

    As in gensim, each context word gets the full step, not divided by the context's size.
    """
    dimensions = vectors.shape[1]
    differences = np.zeros((len(tokens) + 1, dimensions), np.float32)
    for row in range(len(centers)):
        _add_scaled(differences[starts[row]], _get_row(steps, row), 1.0)
        _add_scaled(differences[stops[row]], _get_row(steps, row), -1.0)
    damping = _compute_damping(tokens)
    total = np.zeros(dimensions, np.float32)
    row = 0
    for position in range(len(tokens)):
        vector = vectors[tokens[position]]
        _add_scaled(total, differences[position], 1.0)
        _add_scaled(vector, total, damping[position])
        if row < len(centers) and centers[row] == position:  # not part of its own context
            _add_scaled(vector, _get_row(steps, row), -damping[position])
            row += 1


@kernel
def _compute_damping(word_ids: IndexArray) -> FloatArray:
    """Return min(1, MAX_OCCURRENCES / occurrences in `word_ids`) for each element."""
    return np.minimum(MAX_OCCURRENCES / np.bincount(word_ids)[word_ids], 1).astype(np.float32)


@kernel
def _add_target_steps(
    vectors: FloatArray,
    targets: IndexArray,
    hidden: FloatArray,
    learning_rate: float,
    hidden_steps: FloatArray,
) -> FloatArray:
    """Add the positive targets' term to `hidden_steps`, and return each logit's step."""
    steps = np.zeros(len(targets), np.float32)
    for row in range(len(targets)):
        vector = vectors[targets[row]]
        logit = np.dot(_get_row(hidden, row), vector)
        if abs(logit) < MAX_LOGIT:
            steps[row] = learning_rate / (1 + np.exp(logit))
            _add_scaled(_get_row(hidden_steps, row), vector, steps[row])
    return steps


def update_vectors(
    input_vectors: FloatArray,
    output_vectors: FloatArray,
    batch: ContextBatch,
    negatives: IndexArray,
    rate: float,
) -> None:
    """Apply one minibatch's gradient step with learning rate `rate` to both matrices, in place.

    Center i has the negative samples negatives[i % len(negatives)].
    """
    windows = batch.tokens, batch.centers, batch.starts, batch.stops
    targets = batch.tokens[batch.centers]
    center_count = len(targets)
    group_count = len(negatives)
    hidden = np.empty((group_count, GROUP_SIZE, input_vectors.shape[1]), np.float32)
    hidden[:, center_count // group_count :] = 0  # padding rows have no gradient
    _average_contexts(input_vectors, *windows, hidden)

    grouped_targets = np.resize(targets, (GROUP_SIZE, group_count)).T
    negative_vectors = torch.from_numpy(output_vectors.take(negatives, axis=0))
    logits = torch.bmm(torch.from_numpy(hidden), negative_vectors.mT)
    has_gradient = grouped_targets[:, :, None] != negatives[:, None]
    has_gradient &= np.abs(logits.numpy()) < MAX_LOGIT
    negative_steps = logits.sigmoid_().mul_(torch.from_numpy(has_gradient * np.float32(-rate)))
    negative_updates = torch.bmm(negative_steps.mT, torch.from_numpy(hidden)).numpy()
    hidden_steps = torch.bmm(negative_steps, negative_vectors).numpy()
    target_steps = _add_target_steps(output_vectors, targets, hidden, rate, hidden_steps)

    negative_ids = negatives.T.ravel()  # in the order of `_get_row`
    damping = _compute_damping(np.concatenate([targets, negative_ids]))
    _scatter_rows(output_vectors, targets, target_steps * damping[:center_count], hidden)
    _scatter_rows(output_vectors, negative_ids, damping[center_count:], negative_updates)
    _update_contexts(input_vectors, *windows, hidden_steps)


def _group_sentences(sentences: Iterable[IndexArray]) -> Iterator[list[IndexArray]]:
    """Yield consecutive sentences in groups of at least _CHUNK_SIZE tokens, except for the last."""
    group: list[IndexArray] = []
    token_count = 0
    for sentence in sentences:
        group.append(sentence)
        token_count += len(sentence)
        if token_count >= _CHUNK_SIZE:
            yield group
            group = []
            token_count = 0
    if token_count:
        yield group


@translate_memory_errors()
def train_vectors(
    read_sentences: Callable[[], Iterable[IndexArray]],
    *,
    vocabulary_size: int,
    dimensions: int,
    window: int,
    min_count: int,
    seed: int,
) -> FloatArray:
    """Return (vocabulary_size, dimensions) float32 vectors, zero for words below `min_count`.

    `read_sentences` yields arrays of word indices. It is called once to count the words and once
    per epoch, so memory does not grow with the corpus.
    """
    counts = np.zeros(vocabulary_size, np.int64)
    for group in _group_sentences(read_sentences()):
        counts += np.bincount(np.concatenate(group), minlength=vocabulary_size)
    total_tokens = EPOCHS * int(counts.sum())
    counts[counts < min_count] = 0
    if not counts.any():
        return np.zeros((vocabulary_size, dimensions), np.float32)

    rng = np.random.default_rng(seed)
    vectors = (rng.random((vocabulary_size, dimensions), np.float32) * 2 - 1) / dimensions
    vectors[counts == 0] = 0
    output_vectors = np.zeros_like(vectors)
    sampler = CorpusSampler(counts, window, rng)
    decay_per_token = (INITIAL_LEARNING_RATE - FINAL_LEARNING_RATE) / total_tokens
    processed_tokens = 0

    # The operations are too small for intra-op parallelism.
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for _ in range(EPOCHS):
            for group in _group_sentences(read_sentences()):
                chunk = sampler.sample_batch(group)
                token_count = sum(map(len, group))
                for rows in parallel.split_range(len(chunk.centers), BATCH_SIZE):
                    position = processed_tokens + token_count * rows.start / len(chunk.centers)
                    rate = INITIAL_LEARNING_RATE - decay_per_token * position
                    batch = chunk.select_rows(rows)
                    negatives = sampler.sample_negatives(len(batch.centers))
                    update_vectors(vectors, output_vectors, batch, negatives, rate)
                processed_tokens += token_count
    finally:
        torch.set_num_threads(previous_thread_count)
    return vectors
