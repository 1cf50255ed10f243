"""Conversion of store format 1 attributes to the current records.

Arrays and files have the same layout in both formats, so an entry is upgraded in memory when it is
read, and is never rewritten.
"""

from collections.abc import Callable
from typing import Any

from epitool.features.base import FeatureColumn, list_sources
from epitool.runtime.digests import compute_digest

type Json = dict[str, Any]

# Format 1 did not record versions. These models and feature sets had version 2, all others 1.
_VERSION_2_NAMES = {"cnn", "deep-cnn", "inception", "context"}
_SIGNAL_SETS = {"ep", "eep", "epw"}
_BARRIER_SOURCES = {"distance", "barriers", "strong barriers"}
_STATE_FIELDS = ("mean", "chromosomes", "lengths", "hardware", "slope", "intercept", "threshold")


def _infer_version(name: str | None) -> int:
    return 2 if name in _VERSION_2_NAMES else 1


def _upgrade_columns(triples: list[list[str]], imported: bool = False) -> list[FeatureColumn]:
    columns = []
    for name, source, region in triples:
        measure = name.removeprefix(source).removesuffix(f" ({region})").strip()
        column = FeatureColumn(source, region, measure)
        columns.append(
            FeatureColumn.from_header(name, region) if imported or column.name != name else column
        )
    return columns


def _infer_tracks(feature_set: str | None, columns: list[FeatureColumn]) -> list[str]:
    if feature_set == "context":
        return [source for source in list_sources(columns) if source not in _BARRIER_SOURCES]
    return list_sources(columns) if feature_set in _SIGNAL_SETS else []


def _upgrade_settings(settings: Json) -> Json | None:
    if "kernels" in settings:
        defaults = {} if settings["augment_epochs"] else {"augment_mode": "rotate"}
        return {"type": "network", **settings, **defaults}
    return {"type": "trees", **settings} if settings else None


def _upgrade_config(config: Json) -> Json:
    return {
        "model": config["model"],
        "version": _infer_version(config["model"]),
        "settings": _upgrade_settings(config["settings"]),
        "seed": config["seed"],
        "hides_tracks": config["settings"].get("drop_tracks", False),
    }


def _upgrade_cell(record: Json, array_digests: Json) -> Json:
    columns = [FeatureColumn.from_header(name, region) for name, region in record["features"]]
    # Only the CRISPR benchmark's columns have a region that is not part of their name.
    is_screen = any(c.region == "enhancer" and not c.header.endswith(")") for c in columns)
    rate = record["negative_rate"]
    return record | {
        "has_sequence": "enhancer_sequence" in array_digests,
        "target": "regulation" if is_screen else "contact",
        "negative_rate": rate if rate < 1 else None,  # 1 also meant "unknown"
        "columns": columns,
    }


def _upgrade_split(record: Json, array_digests: Json) -> Json:
    if "by" not in record:
        return record | {"rule": None}
    rule = {"by": record["by"], "seed": record["seed"]}
    if record["by"] == "column":
        rule["column"] = compute_digest(*record["groups"])
    else:
        rule["count"] = None if record["count"] == "all" else record["count"]
        rule["groups"] = record["groups"] or []
    return record | {"rule": rule}


def _upgrade_features(record: Json, array_digests: Json) -> Json:
    columns = _upgrade_columns(record["columns"])
    return record | {
        "version": _infer_version(record["set"]),
        "columns": columns,
        "tracks": _infer_tracks(record["set"], columns),
        "keeps_sample": bool(record["tracks"]),
    }


def _upgrade_fit(record: Json, array_digests: Json) -> Json:
    if "trial" in record:
        return {"recipe": _upgrade_config(record["recipe"]), "trial": record["trial"]}
    model = record["model"]
    tuned_config = record["recipe"] | {
        "settings": model.get("settings", record["recipe"]["settings"])
    }
    state = {name: model[name] for name in _STATE_FIELDS if name in model}
    if "columns" in model:
        state["columns"] = _upgrade_columns(model["columns"])
    return record | {
        "recipe": _upgrade_config(tuned_config),
        "state": state,
        "history": model.get("history", []),
        "pretraining": record["pretraining"] or [],
    }


def _upgrade_run(record: Json, array_digests: Json) -> Json:
    if record["model"] == "imported":
        # Discard the stored threshold of 0.5, which was a default and not part of the input.
        return record | {"imported": record["settings"], "thresholds": []}
    config = _upgrade_config(record)
    columns = _upgrade_columns(record["columns"], imported=record["features"] == "imported")
    tracks = "optional_tracks" if config["hides_tracks"] else "required_tracks"
    card = record | {
        "recipe": config,
        "target": "contact",
        "feature_version": _infer_version(record["features"]),
        "columns": columns,
        tracks: _infer_tracks(record["features"], columns),
    }
    return record | {"card": card}


_RECORD_UPGRADERS: dict[str, Callable[[Json, Json], Json]] = {
    "cells": _upgrade_cell,
    "splits": _upgrade_split,
    "folds": _upgrade_split,
    "features": _upgrade_features,
    "shards": lambda record, array_digests: record,
    "models": _upgrade_fit,
    "runs": _upgrade_run,
    "results": lambda record, array_digests: {"value": record.get("counts")},
}


def _upgrade_provenance(provenance: Json) -> Json:
    files = [("pairs", path, digest) for path, digest in provenance.get("inputs", {}).items()]
    files += provenance.get("files", [])
    genome = provenance.get("genome") or {}
    if "path" in genome:
        files.append(("--genome", genome["path"], genome["digest"]))
    return provenance | {
        "inputs": [dict(zip(("use", "path", "digest"), file)) for file in files],
        "manifest": provenance.get("options", {}).get("tracks"),
        "options": {},  # format 1 used this key for the paths of the manifest and the motifs
        "null_genome": genome.get("null"),
    }


def upgrade_attributes(attributes: Json) -> Json:
    """Convert to format 2 attributes. Digests are preserved, so no dependent becomes stale."""
    record = _RECORD_UPGRADERS[attributes["kind"]](attributes["facts"], attributes["arrays"])
    return attributes | {
        "format": 1,
        "record": record,
        "origin": _upgrade_provenance(attributes["origin"]),
    }
