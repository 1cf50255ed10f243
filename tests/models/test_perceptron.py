import numpy as np
import pytest

from epitool.models.context.perceptron import (
    PerceptronBatch,
    Perceptrons,
    PerceptronWeights,
    compute_gradients,
)

VIEWS = np.array([[0, 1, 2, 3, 4], [1, 0, 2, 3, 4]])


def compute_reference_loss(weights, batch):
    """Sum the log loss with a loop over members and rows."""
    total = 0
    member_units = np.split(np.arange(len(weights.second)), len(weights.second_bias))
    for member, units in enumerate(member_units):
        for row, label in enumerate(batch.labels):
            preactivations = batch.inputs[:, row] @ weights.first + weights.first_bias
            hidden = (np.maximum(preactivations, 0) * batch.dropout_factors[:, row])[:, units]
            logit = (hidden @ weights.second[units]).mean() + weights.second_bias[member]
            total += batch.loss_weights[row, member] * (np.logaddexp(0, logit) - label * logit)
    return total


def test_compute_gradients_matches_finite_differences():
    rng = np.random.default_rng(0)
    weights = PerceptronWeights(*(rng.normal(size=shape) for shape in [(4, 6), 6, 6, 2]))
    dropout_factors = 2.0 * rng.integers(2, size=(2, 7, 6))
    batch = PerceptronBatch(
        rng.normal(size=(2, 7, 4)), dropout_factors, rng.integers(2, size=7), rng.random((7, 2))
    )
    for array, gradients in zip(weights, compute_gradients(weights, batch)):
        for index in np.ndindex(array.shape):
            loss = compute_reference_loss(weights, batch)
            array[index] += 1e-7
            expected = (compute_reference_loss(weights, batch) - loss) / 1e-7
            assert gradients[index] == pytest.approx(expected, abs=1e-4)
            array[index] -= 1e-7


@pytest.fixture(scope="module")
def xor_fit():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(5000, 5)).astype(np.float32)
    labels = (values[:, 0] * values[:, 1] > 0).astype(np.int8)
    values[::7, 4] = np.nan
    return Perceptrons.fit(values, VIEWS, labels, np.ones((5000, 2)), 400, rng), values, labels


def test_fit_learns_nonlinear_rule(xor_fit):
    model, values, labels = xor_fit
    assert ((model.predict_margins(values).mean(axis=1) > 0) == labels).mean() > 0.9


def test_compute_contributions_sums_to_margins(xor_fit):
    model, values, _ = xor_fit
    actual = model.compute_contributions(values).sum(1) + model.base_margin
    assert actual == pytest.approx(model.predict_margins(values).mean(axis=1), abs=1e-4)


@pytest.mark.parametrize("rows", [slice(1, 2), slice(7, 1000), slice(None, None, -3)])
def test_predict_margins_is_independent_of_other_rows(xor_fit, rows):
    model, values, _ = xor_fit
    assert np.array_equal(model.predict_margins(values[rows]), model.predict_margins(values)[rows])


@pytest.mark.parametrize(
    ("name", "array", "expected_text"),
    [
        ("scale", np.ones(2), "'scale'"),
        ("centre", np.full(5, np.nan), "'centre'"),
        ("second_bias", np.ones(3), "3 members"),
        ("second_bias", np.ones(0), "0 members"),
    ],
)
def test_from_arrays_rejects_invalid_array(xor_fit, name, array, expected_text):
    with pytest.raises(ValueError, match=expected_text):
        Perceptrons.from_arrays(xor_fit[0].to_arrays() | {name: array}, VIEWS, False)


def test_from_arrays_scales_version_2_inputs_separately():
    rng = np.random.default_rng(0)
    shapes = {"first": (5, 6), "first_bias": 6, "second": 6, "second_bias": 1}
    shapes |= {"centre": 5, "scale": 5}
    arrays = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    values = rng.random((9, 5), np.float32)
    inputs = ((np.sqrt(values[:, VIEWS]) - arrays["centre"]) * arrays["scale"]).clip(-4, 4)
    hidden = np.maximum(inputs @ arrays["first"] + arrays["first_bias"], 0)
    expected = (hidden @ arrays["second"]).mean(axis=1) + arrays["second_bias"]
    model = Perceptrons.from_arrays(arrays, VIEWS, square_root=True)
    assert model.predict_margins(values)[:, 0] == pytest.approx(expected, abs=1e-4)
    contributions = model.compute_contributions(values)
    assert contributions.sum(axis=1) + model.base_margin == pytest.approx(expected, abs=1e-4)
