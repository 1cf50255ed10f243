"""The Zarr store: named, checksummed entries that are staged, then published by a rename."""
