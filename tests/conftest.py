import logging
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import epitool
from epitool.api.demo import write_simulation
from epitool.genome.simulation import simulate_dataset
from tests.support import ROOT

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _isolated_environment(monkeypatch, tmp_path, caplog):
    monkeypatch.delenv("EPITOOL_STORE", raising=False)
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "epitool")


@pytest.fixture(scope="session")
def data():
    directory = Path(ROOT, os.environ.get("EPITOOL_TEST_DATA", "../shared/data")).resolve()
    if not directory.is_dir():
        pytest.skip("the real data is absent: set EPITOOL_TEST_DATA")
    return directory


@pytest.fixture(scope="session")
def simulation_directory(tmp_path_factory):
    """The input files of a small simulation."""
    directory = tmp_path_factory.mktemp("simulation")
    write_simulation(simulate_dataset(["a", "b", "c"], 10, 30, seed=1), directory)
    return directory


@pytest.fixture(scope="session")
def _converted_store(simulation_directory):
    store = simulation_directory / "converted.zarr"
    for cell in "abc":
        epitool.convert(
            simulation_directory / f"{cell}.tsv",
            store=store,
            genome=simulation_directory / "genome.fa",
            enhancer_length=600,
            promoter_length=400,
        )
        options = {
            "store": store,
            "cells": [cell],
            "tracks": simulation_directory / f"{cell}.tracks.csv",
        }
        epitool.compute_features("epw", **options)
        epitool.compute_features(
            "context", **options, ctcf_sites=simulation_directory / "ctcf_sites.bed"
        )
    return store


@pytest.fixture
def store(_converted_store, tmp_path):
    """The simulation's cell lines a, b and c, with sequence and features, at the default path."""
    return shutil.copytree(_converted_store, tmp_path / "epitool.zarr")
