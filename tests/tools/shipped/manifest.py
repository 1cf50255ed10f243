from epitool.formats.tracks import read_manifest
from epitool.sample.sample import get_track_role


def write_role_manifest(source, target):
    """Copy a manifest with tracks named by role, so that the card accepts any assay of a role."""
    files = {get_track_role(name): paths for name, paths in read_manifest(source).files.items()}
    rows = [f'{role},"{path}"\n' for role, paths in files.items() for path in paths]
    target.write_text("name,filename\n" + "".join(rows))
    return files
