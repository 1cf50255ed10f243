"""The model file: a zip of the card, as JSON, and each member's LightGBM text and safetensors.

Nothing in it is executed. The card names a model, and only the registry maps a name to code.
"""

import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from epitool import registry
from epitool.errors import UserError, locate_write_errors, require
from epitool.predictor.card import ModelCard
from epitool.runtime.digests import compute_file_digest
from epitool.settings import MAX_CARD_BYTES, MAX_MODEL_BYTES

FORMAT_VERSION = 1
CARD_FILENAME = "card.json"
_FILENAME_PATTERN = re.compile(r"[a-z][a-z0-9_-]{0,60}\.(txt|safetensors)")
_MAX_DEFLATED_BYTES = 2**24  # larger files are network weights, which barely compress
_COPY_BUFFER_BYTES = 2**20
# zipfile reports a corrupt archive in many ways, including RuntimeError if it seems encrypted.
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError)


class _FormatHeader(msgspec.Struct):
    """The field that the card of every format version has."""

    epitool_model_format: int


class _CardDocument(_FormatHeader):
    card: ModelCard


def _get_archive_path(member_index: int, filename: str) -> str:
    return f"members/{member_index}/{filename}"


def _make_zip_info(path: str, size: int) -> zipfile.ZipInfo:
    """Describe a file with a fixed date, so that the same model gives the same bytes."""
    info = zipfile.ZipInfo(path)
    info.file_size = size
    info.external_attr = 0o644 << 16
    info.compress_type = zipfile.ZIP_DEFLATED if size < _MAX_DEFLATED_BYTES else zipfile.ZIP_STORED
    return info


def write_card(archive: zipfile.ZipFile, card: ModelCard) -> None:
    content = msgspec.json.encode(_CardDocument(FORMAT_VERSION, card))
    archive.writestr(_make_zip_info(CARD_FILENAME, len(content)), content)


def write_member(
    archive: zipfile.ZipFile, member_index: int, directory: Path, filenames: Sequence[str]
) -> None:
    for filename in filenames:
        path = directory / filename
        info = _make_zip_info(_get_archive_path(member_index, filename), path.stat().st_size)
        with open(path, "rb") as source, archive.open(info, "w") as target:
            shutil.copyfileobj(source, target, _COPY_BUFFER_BYTES)


def build_corrupt_model_error(path: Path | str, reason: object) -> UserError:
    return UserError(
        f"{path} is corrupt or is not an epitool model file ({reason}). Copy it again.",
        code="corrupt_model",
    )


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                yield archive
        except (*_ARCHIVE_ERRORS, msgspec.DecodeError) as error:
            raise build_corrupt_model_error(path, error) from None


def _validate_archive(path: Path, archive: zipfile.ZipFile) -> None:
    """Check the declared sizes, which bound the work because zipfile never reads past them."""
    infos = archive.infolist()
    total_bytes = sum(info.file_size for info in infos)
    card_bytes = archive.getinfo(CARD_FILENAME).file_size
    require(
        total_bytes <= MAX_MODEL_BYTES and card_bytes <= MAX_CARD_BYTES,
        f"{path} extracts to {total_bytes:,} bytes with a card of {card_bytes:,} bytes; "
        f"the limits are {MAX_MODEL_BYTES:,} and {MAX_CARD_BYTES:,}.",
        code="model_too_large",
    )
    for info in infos:
        is_supported = info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if not is_supported or info.header_offset < 0:
            raise build_corrupt_model_error(path, f"{info.filename} cannot be extracted")


def _require_supported(is_supported: bool, path: Path, requirement: str) -> None:
    require(
        is_supported,
        f"{path} requires {requirement}, which this release does not support. Upgrade epitool.",
        code="unsupported_version",
    )


def _validate_versions(path: Path, card: ModelCard) -> None:
    config = card.config
    _require_supported(
        config.model in registry.MODELS and config.version <= card.spec.version,
        path,
        f"version {config.version} of model {config.model!r}",
    )
    _require_supported(
        card.features in (None, registry.IMPORTED, *registry.FEATURE_SETS)
        and (not card.feature_spec or card.feature_version <= card.feature_spec.version),
        path,
        f"version {card.feature_version} of feature set {card.features!r}",
    )


def read_card(path: Path) -> ModelCard:
    with _open_archive(path) as archive:
        _validate_archive(path, archive)
        with archive.open(CARD_FILENAME) as file:
            content = file.read(MAX_CARD_BYTES)
        version = msgspec.json.decode(content, type=_FormatHeader).epitool_model_format
        _require_supported(version == FORMAT_VERSION, path, f"model format {version}")
        card = msgspec.json.decode(content, type=_CardDocument).card
        _validate_versions(path, card)
        if not card.members:
            raise build_corrupt_model_error(path, "the card has no members")
        for member_index, member in enumerate(card.members):
            for filename in member.files:
                if not _FILENAME_PATTERN.fullmatch(filename):
                    raise build_corrupt_model_error(path, f"invalid filename {filename[:80]!r}")
                archive.getinfo(_get_archive_path(member_index, filename))
    return card


@contextmanager
def extract_member(path: Path, card: ModelCard, member_index: int) -> Iterator[Path]:
    """Extract one member's files to a temporary directory, and verify their digests."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        with _open_archive(path) as archive:
            for filename, digest in card.members[member_index].files.items():
                with (
                    locate_write_errors(directory),
                    archive.open(_get_archive_path(member_index, filename)) as source,
                    open(directory / filename, "wb") as target,
                ):
                    shutil.copyfileobj(source, target, _COPY_BUFFER_BYTES)
                if compute_file_digest(directory / filename) != digest:
                    raise build_corrupt_model_error(path, f"digest mismatch for {filename}")
        yield directory
