"""Removal and replacement of entries while other jobs run."""

import shutil
import subprocess
import sys

import epitool
from epitool import Training
from epitool.store.records import FEATURES, FITS, RUNS
from epitool.store.store import Store
from epitool.training import runs
from tests.support import expect_error, get_log_codes


def fit_product(**training):
    return epitool.propensity(["product"], Training(("a",), **training))[0]


def patch_before_publish(monkeypatch, action):
    """Run `action` after a job's fits finish, and before its run is published."""
    run_fits = runs.run_fits
    monkeypatch.setattr(runs, "run_fits", lambda *arguments: (run_fits(*arguments), action()))


def test_remove_run_keeps_leased_fits(store, monkeypatch):
    first = fit_product(name="first")
    patch_before_publish(monkeypatch, lambda: epitool.remove("first"))
    assert fit_product(name="second")["auprc"] == first["auprc"]
    assert [row["name"] for row in epitool.info(verify=True) if row["kind"] == "run"] == ["second"]


def test_remove_cache_keeps_leased_entries(store, monkeypatch):
    def clear_cache():
        leased = Store().get_checkpoint_directory(Store().list_entries(FITS)[0].name)
        abandoned = Store().get_checkpoint_directory("abandoned")
        for directory in (leased, abandoned):
            directory.mkdir(parents=True)
        epitool.remove(cache=True)
        assert leased.exists() and not abandoned.exists()

    patch_before_publish(monkeypatch, clear_cache)
    assert fit_product()["folds"] == len(Store().list_entries(FITS)) == 5
    shutil.rmtree(Store().get(RUNS, "product-a").directory)
    epitool.remove(cache=True)
    assert not Store().list_entries(FITS) and not list(Store().get_checkpoint_directory().iterdir())


def test_remove_rejects_leased_entry_until_job_exits(store):
    script = (
        "import epitool; rows = epitool.export_pairs(); next(rows); print('open', flush=True); "
        "input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1) as job:
        assert job.stdout.readline() == b"open\n"
        with expect_error("entry_in_use", "cell line 'b'"):
            epitool.remove("b")
        epitool.remove("b/epw")
        job.kill()
    epitool.remove("b")
    assert not list(store.glob("work/jobs/*"))


def test_run_with_missing_fit_is_refitted(store, caplog):
    row = fit_product()
    shutil.rmtree(Store().list_entries(FITS)[0].directory)
    with expect_error("corrupt_entry", "product-a"):
        epitool.info()
    caplog.clear()
    assert fit_product() == row
    assert "cache_hit" not in get_log_codes(caplog)
    assert {row["status"] for row in epitool.info(verify=True)} == {"ok"}


def test_read_array_reports_concurrent_replacement(store, simulation_directory):
    entry = Store().get(FEATURES, "a/epw")
    epitool.compute_features("epw", cells=["a"], tracks=simulation_directory / "b.tracks.csv")
    with expect_error("concurrent_modification", "a/epw"):
        entry.read_array("features")
