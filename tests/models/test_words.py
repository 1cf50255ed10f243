import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.special import expit

import epitool
from epitool import Training, TreeSettings
from epitool.features.base import SequenceRegions
from epitool.features.pep import encode_words
from epitool.genome import dna
from epitool.models.neural import word2vec
from epitool.models.trees import words
from tests.support import build_planted_store, generate_dna, to_columns


def train_vectors(sentences, vocabulary_size, seed=0):
    return word2vec.train_vectors(
        lambda: sentences,
        vocabulary_size=vocabulary_size,
        dimensions=32,
        window=5,
        min_count=10,
        seed=seed,
    )


def compute_reference_update(inputs, outputs, batch, negatives, learning_rate):
    """Apply one minibatch in float64, with a loop over centers, targets and context words."""
    inputs = inputs.astype(float)
    outputs = outputs.astype(float)
    input_steps = np.zeros_like(inputs)
    output_steps = np.zeros_like(outputs)
    for index, center in enumerate(batch.centers):
        window = range(batch.starts[index], batch.stops[index])
        context = [batch.tokens[position] for position in window if position != center]
        hidden = inputs[context].mean(axis=0)
        target = batch.tokens[center]
        noise = [(word, 0) for word in negatives[index % len(negatives)] if word != target]
        for word, label in [(target, 1), *noise]:
            logit = hidden @ outputs[word]
            if abs(logit) < word2vec.MAX_LOGIT:
                step = (label - expit(logit)) * learning_rate
                output_steps[word] += step * hidden
                for context_word in context:
                    input_steps[context_word] += step * outputs[word]
    output_words = [*batch.tokens[batch.centers], *negatives.ravel()]
    for steps, word_ids in ((input_steps, batch.tokens), (output_steps, output_words)):
        for word, count in Counter(word_ids).items():
            steps[word] *= min(1, word2vec.MAX_OCCURRENCES / count)
    return inputs + input_steps, outputs + output_steps


@pytest.mark.parametrize("rows", [slice(0, 1), slice(0, 64), slice(37, 240)])
@pytest.mark.parametrize("vocabulary_size", [6, 500])
@pytest.mark.parametrize("scale", [0.3, 2.5], ids=["small_logits", "saturated_logits"])
def test_update_vectors_matches_reference(rows, vocabulary_size, scale):
    rng = np.random.default_rng(0)
    counts = np.ones(vocabulary_size + 1000, int)  # no word is frequent enough to be subsampled
    sentences = [rng.integers(vocabulary_size, size=size) for size in (50, 1, 0, 2, 200)]
    batch = word2vec.CorpusSampler(counts, 20, rng).sample_batch(sentences).select_rows(rows)
    group_count = -(-len(batch.centers) // word2vec.GROUP_SIZE)
    negatives = rng.integers(vocabulary_size, size=(group_count, word2vec.NEGATIVE_COUNT))
    inputs, outputs = rng.normal(0, scale, (2, vocabulary_size, 12)).astype(np.float32)
    expected = compute_reference_update(inputs, outputs, batch, negatives, 0.025)

    word2vec.update_vectors(inputs, outputs, batch, negatives, 0.025)

    np.testing.assert_allclose([inputs, outputs], expected, atol=2e-5)


def test_sample_batch_draws_uniform_radii_within_sentences():
    sampler = word2vec.CorpusSampler(np.ones(2000, int), 4, np.random.default_rng(0))
    lengths = [3, 1, 0, 4000, 2]
    batch = sampler.sample_batch([np.full(size, index) for index, size in enumerate(lengths)])
    assert Counter(batch.tokens[batch.centers]) == {0: 3, 3: 4000, 4: 2}
    assert np.array_equal(batch.tokens[batch.starts], batch.tokens[batch.centers])
    assert np.array_equal(batch.tokens[batch.stops - 1], batch.tokens[batch.centers])
    radii = (batch.centers - batch.starts)[10:-10]
    assert np.array_equal(radii, (batch.stops - 1 - batch.centers)[10:-10])
    assert np.bincount(radii) / len(radii) == pytest.approx([0, *[0.25] * 4], abs=0.03)


def test_corpus_sampler_follows_word2vec_distributions():
    counts = np.array([0, 90_000, 9_900, 100])
    sampler = word2vec.CorpusSampler(counts, 5, np.random.default_rng(0))
    retained = sampler.sample_batch([np.repeat(np.arange(4), 100_000)]).tokens
    expected = [0, *(min(1, (np.sqrt(count / 100) + 1) * 100 / count) for count in counts[1:])]
    assert np.bincount(retained) / 100_000 == pytest.approx(expected, rel=0.05)
    negatives = sampler.sample_negatives(10**6).ravel()
    expected = counts**0.75 / (counts**0.75).sum()
    assert np.bincount(negatives) / len(negatives) == pytest.approx(expected, rel=0.1)


def test_train_vectors_clusters_words_by_topic():
    rng = np.random.default_rng(0)
    sentences = [50 * rng.integers(8) + rng.integers(50, size=30) for _ in range(2000)]
    vectors = train_vectors(sentences, 400)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    similarity = vectors @ vectors.T
    topics = np.arange(400) // 50
    same_topic = topics[:, None] == topics
    assert similarity[same_topic].min() > similarity[~same_topic].max()


def test_fit_vectors_depends_only_on_seed(monkeypatch):
    sequences = generate_dna(np.random.default_rng(0), 20, 2000)
    regions = SequenceRegions(np.arange(20), np.full(20, 2000), sequences.__getitem__)
    thread_count = torch.get_num_threads()

    def fit_vectors(seed, threads):
        monkeypatch.setenv("EPITOOL_THREADS", str(threads))
        return np.stack(list(words.fit_vectors([regions[:15], regions[5:]], seed).values()))

    expected = fit_vectors(1, threads=1)
    assert np.array_equal(fit_vectors(1, threads=2), expected)
    assert not np.array_equal(fit_vectors(2, threads=1), expected)
    assert torch.get_num_threads() == thread_count


def test_train_vectors_zeroes_words_below_min_count():
    vectors = train_vectors([np.repeat([0, 1, 3], [9, 10, 500])], 4)
    assert vectors.any(axis=1).tolist() == [False, True, False, True]


@pytest.mark.parametrize("sentences", [[], [np.array([], int)], [np.arange(4)]])
def test_train_vectors_returns_zeros_for_empty_vocabulary(sentences):
    assert np.array_equal(train_vectors(sentences, 4), np.zeros((4, 32)))


def test_train_vectors_converges_on_tandem_repeats():
    rng = np.random.default_rng(0)
    repeats = [dna.encode(unit * (1500 // len(unit))) for unit in (b"A", b"CA", b"GGAAT")]
    sequences = [*generate_dna(rng, 60, 1500), *repeats]
    sentences = [encode_words(sequence) for sequence in sequences]
    vectors = word2vec.train_vectors(
        lambda: sentences, vocabulary_size=4096, dimensions=300, window=20, min_count=10, seed=0
    )
    assert np.linalg.norm(vectors, axis=1).max() < 30


def test_tree_models_import_without_torch():
    code = "import sys, epitool.models.trees; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=epitool.__path__[0] + "/..")


def test_pep_word_model_file_reproduces_run_scores(tmp_path):
    store = build_planted_store(tmp_path, {"x": 45})
    epitool.compute_features("pep-word", store=store)
    [row] = epitool.train("pep", Training(fold=0), store=store, trees=TreeSettings(trees=5))
    expected = to_columns(epitool.predict(row["run"], store=store))["score"]
    assert len(np.unique(expected)) > 1
    epitool.export_model(row["run"], "m.epitool", store=store)
    scored = epitool.predict("m.epitool", tmp_path / "x.tsv", genome=tmp_path / "genome.fa")
    assert to_columns(scored)["score"] == pytest.approx(expected, abs=1e-6)
