"""Fixtures written by epitool 0.3.0. tests/fixtures/make_format_2.py describes how.

These tests use only the public API and the on-disk formats, so that they outlast refactoring.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from tests.compatibility.inputs import write_inputs

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"


def extract_archive(name, directory):
    with tarfile.open(FIXTURE_DIRECTORY / name) as archive:
        archive.extractall(directory, filter="data")


@pytest.fixture(scope="session")
def expected():
    """The keys, serialized names and scores that epitool 0.3.0 produced.

    The exceptions are the scores of the shipped models that have since been replaced.
    """
    with tarfile.open(FIXTURE_DIRECTORY / "format-2-expected.tar.gz") as archive:
        values = json.load(archive.extractfile("expected.json"))
    for case, record in json.loads((FIXTURE_DIRECTORY / "link-scores.json").read_text()).items():
        values["links"][case]["score"] = record["score"]
        values["link_counts"][case] = record["link_count"]
    return values


@pytest.fixture(scope="session")
def release_directory(tmp_path_factory):
    """The inputs, the store and the model files. Copy it before any call that may write."""
    directory = tmp_path_factory.mktemp("format-2")
    write_inputs(directory)
    extract_archive("format-2.tar.gz", directory)
    extract_archive("format-2-models.tar.gz", directory)
    return directory


@pytest.fixture(scope="module")
def store_directory(release_directory, tmp_path_factory):
    """A copy of `release_directory` that the tests of one module share."""
    return shutil.copytree(release_directory, tmp_path_factory.mktemp("store") / "copy")


@pytest.fixture(scope="module")
def input_directory(release_directory, tmp_path_factory):
    """A copy of the inputs alone that the tests of one module share."""
    outputs = shutil.ignore_patterns("epitool.zarr", "*.epitool")
    directory = tmp_path_factory.mktemp("inputs") / "copy"
    return shutil.copytree(release_directory, directory, ignore=outputs)
