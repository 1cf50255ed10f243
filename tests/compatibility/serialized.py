"""Readers of the on-disk formats that do not import epitool."""

import json
import zipfile
from pathlib import Path

STORE = Path("epitool.zarr")
# Mappings whose keys are data, such as contig or entry names.
DATA_MAPPINGS = {"chromosomes", "depends"}


def read_entries(store=STORE):
    """Map KIND/NAME to the entry's directory and attributes."""
    entries = {}
    for path in sorted(store.glob("*/*/zarr.json")):
        attributes = json.loads(path.read_text()).get("attributes", {})
        if "key" in attributes:
            entries[f"{path.parts[-3]}/{attributes['name']}"] = path.parent, attributes
    return entries


def list_field_paths(value, prefix=""):
    """Return the dotted path of every field of a JSON value. List indices are omitted."""
    paths = set()
    if isinstance(value, list):
        for item in value:
            paths |= list_field_paths(item, prefix)
    elif isinstance(value, dict):
        for name, item in value.items():
            paths.add(prefix + name)
            if name not in DATA_MAPPINGS:
                paths |= list_field_paths(item, f"{prefix}{name}.")
    return paths


def list_tensors(content):
    """Return the key, dtype and shape of each tensor in the bytes of a safetensors file."""
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    header.pop("__metadata__", None)
    return {f"{key} {tensor['dtype']} {tensor['shape']}" for key, tensor in header.items()}


def describe_entry(directory, attributes):
    """Return the entry's key and every serialized name in it."""
    fields = list_field_paths(attributes)
    for path in directory.glob("*/zarr.json"):
        metadata = json.loads(path.read_text())
        fields |= list_field_paths(metadata.get("attributes"), f"arrays.{path.parent.name}.")
    tensors = [
        f"{path.name} {tensor}"
        for path in directory.glob("*.safetensors")
        for tensor in list_tensors(path.read_bytes())
    ]
    return {"key": attributes["key"], "fields": sorted(fields), "tensors": sorted(tensors)}


def describe_model_file(path):
    with zipfile.ZipFile(path) as archive:
        fields = list_field_paths(json.loads(archive.read("card.json")))
        return {"fields": sorted(fields), "members": sorted(archive.namelist())}


def run_step(step):
    """Call `step`, and describe the entries that it adds to the store."""
    existing = read_entries()
    step()
    return {
        name: describe_entry(*entry)
        for name, entry in read_entries().items()
        if name not in existing
    }
