"""A store written from the same inputs has the keys and serialized names of epitool 0.3.0.

A field may be added. Renaming or removing one makes stored data unreadable.
"""

import contextlib

import pytest

from tests.compatibility import scenario, serialized

# A fit's key includes the digest of its features. These use logarithms or powers, whose last bit
# may differ between processors. test_stored_data.py pins their keys on stored features.
PLATFORM_DEPENDENT_STEPS = {"train context"}


@pytest.fixture(scope="module")
def written_entries(input_directory):
    """Map each step to the entries that it wrote."""
    with contextlib.chdir(input_directory), pytest.MonkeyPatch.context() as patch:
        patch.delenv("EPITOOL_STORE", raising=False)
        return {step: serialized.run_step(scenario.STEPS[step]) for step in scenario.CURRENT_STEPS}


def collect_values(step, entries, attribute):
    """Return (entry kind, value) pairs. A run's cached summary is not pinned."""
    values = set()
    for name, entry in entries.items():
        kind = name.split("/")[0]
        if kind != "results" or step.startswith(("features", "overlap")):
            items = [entry["key"]] if attribute == "key" else entry[attribute]
            values |= {(kind, item) for item in items}
    return values


@pytest.mark.parametrize(
    "step", [step for step in scenario.CURRENT_STEPS if step not in PLATFORM_DEPENDENT_STEPS]
)
def test_step_writes_recorded_cache_keys(step, written_entries, expected):
    recorded = collect_values(step, expected["steps"][step], "key")
    assert recorded
    assert collect_values(step, written_entries[step], "key") == recorded


@pytest.mark.parametrize("step", scenario.CURRENT_STEPS)
def test_step_writes_recorded_field_names(step, written_entries, expected):
    recorded = collect_values(step, expected["steps"][step], "fields")
    assert recorded - collect_values(step, written_entries[step], "fields") == set()


@pytest.mark.parametrize("step", [s for s in scenario.CURRENT_STEPS if s.startswith("train")])
def test_fit_writes_recorded_tensor_keys(step, written_entries, expected):
    recorded = collect_values(step, expected["steps"][step], "tensors")
    assert collect_values(step, written_entries[step], "tensors") == recorded
