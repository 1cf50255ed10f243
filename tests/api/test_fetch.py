import gzip
import hashlib
import io
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import h5py
import pytest
import requests

import epitool
from epitool.formats.tracks import read_manifest
from epitool.ingest import public_data
from tests.support import expect_error, get_log_codes, get_log_message

PAIRS = b"enhancer_chrom,label,promoter_chrom\nchr1,1,chr1\n"
ARCHIVE = gzip.compress(b"peaks")


@pytest.fixture
def checksum_setter(monkeypatch):
    """A function that sets a file's checksum from its content. The shipped ones are removed."""
    checksums = {}
    monkeypatch.setattr(public_data, "load_checksums", lambda: checksums)
    return lambda name, content: checksums.update({name: hashlib.sha256(content).hexdigest()})


@pytest.fixture
def mock_transport(monkeypatch):
    """A mock of the network: the requested URLs, and the redirects to reply with."""
    requested_urls = []
    redirects = {}

    def send_request(_, request, **options):
        requested_urls.append(request.url)
        response = requests.Response()
        response.url = request.url
        response.request = request
        response.raw = io.BytesIO(b"genome")
        response.status_code = 302 if request.url in redirects else 200
        if request.url in redirects:
            response.headers["Location"] = redirects[request.url]
        return response

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", send_request)
    return requested_urls, redirects


@pytest.fixture
def server(monkeypatch):
    """A mirror on loopback, and its queue of replies: (status, body, missing byte count)."""
    replies = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, missing_count = replies.pop(0)
            self.send_response(status)
            self.send_header("Content-Length", str(len(body) + missing_count))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("pooch.core.time.sleep", lambda _: None)
    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}", replies
        http.shutdown()


def test_fetch_retries_then_reuses_download(server, tmp_path, checksum_setter, caplog):
    checksum_setter("hg19.2bit", b"genome")
    mirror, replies = server
    replies += [(503, b"", 0), (200, b"geno", 2), (200, b"genome", 0)]
    assert epitool.fetch("hg19", mirror=mirror) == epitool.fetch("hg19", mirror=mirror)
    assert (tmp_path / "epitool-data/hg19.2bit").read_bytes() == b"genome"
    assert "unverified_download" not in get_log_codes(caplog)


@pytest.mark.parametrize(
    ("reply", "code", "value"),
    [
        ((404, b"", 0), "url_not_found", "404"),
        ((200, b"<html>Sign in", 0), "wrong_file_type", "HTML"),
    ],
)
def test_fetch_failure_leaves_no_file(server, tmp_path, reply, code, value):
    mirror, replies = server
    replies += [reply] * 4
    with expect_error(code, value):
        epitool.fetch("speid", mirror=mirror)
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


def test_fetch_manifest_omits_missing_files(server, caplog):
    mirror, replies = server
    replies += [
        (200, b"name,filename\nCTCF,a.narrowPeak\nDNase,gone.narrowPeak\n", 0),
        (200, ARCHIVE, 0),
        *[(404, b"", 0)] * 4,
    ]
    manifest = epitool.fetch("targetfinder-peaks", cells=["NHEK"], mirror=mirror)[-1]["file"]
    assert {name: path.read_bytes() for name, [path] in read_manifest(manifest).files.items()} == {
        "CTCF": ARCHIVE
    }
    assert "gone.narrowPeak" in get_log_message(caplog, "url_not_found")


def test_fetch_appends_to_edited_manifest(server):
    mirror, replies = server
    file_list = b"name,filename\nCTCF,a.bed\nEZH2,b.bed\nDNase,late.bed\n"
    replies += [(200, file_list, 0), *[(200, ARCHIVE, 0)] * 2, *[(404, b"", 0)] * 4]
    options = {"cells": ["NHEK"], "mirror": mirror}
    manifest = Path(epitool.fetch("targetfinder-peaks", **options)[-1]["file"])
    manifest.write_text("name,filename\nCTCF,a.bed.gz")
    replies.append((200, ARCHIVE, 0))
    epitool.fetch("targetfinder-peaks", **options)
    assert list(read_manifest(manifest).files) == ["CTCF", "DNase"]


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_fetch_follows_umask(server, checksum_setter, umask, mode):
    checksum_setter("hg38.2bit", b"genome")
    mirror, replies = server
    replies.append((200, b"genome", 0))
    previous_umask = os.umask(umask)
    try:
        [row] = epitool.fetch("GRCh38", mirror=mirror)
    finally:
        os.umask(previous_umask)
    assert row["file"].endswith("hg38.2bit")
    assert os.stat(row["file"]).st_mode & 0o777 == mode


def test_fetch_compresses_plain_file_named_gz(server, monkeypatch, checksum_setter):
    checksum_setter("genes.bed.gz", b"genes")
    base_url, replies = server
    monkeypatch.setitem(
        public_data.DATASET_URLS, "genes", {"genes.bed.gz": f"{base_url}/genes.bed"}
    )
    replies.append((200, b"genes", 0))
    [row] = epitool.fetch("genes")
    assert gzip.decompress(Path(row["file"]).read_bytes()) == b"genes"


def test_fetch_ctcf_sites_filters_by_significance(server):
    mirror, replies = server
    matches = (
        "chr\tstart (1-based)\tend\tname\trel_score * 1000\t-1 * log10(p_value) * 100\tstrand\n"
        "chr1\t101\t119\tCTCF\t900\t561\t-\n"
        "chr1\t201\t219\tCTCF\t850\t560\t+\n"
    )
    replies.append((200, gzip.compress(matches.encode()), 0))
    [row] = epitool.fetch("ctcf-sites", mirror=mirror)
    assert gzip.decompress(Path(row["file"]).read_bytes()) == b"chr1\t100\t119\tCTCF\t5.61\t-\n"


def test_fetch_models_matches_training_data_layout(server, data, tmp_path, checksum_setter):
    mirror, replies = server
    directory = tmp_path / "fetched"
    (directory / "annotation").mkdir(parents=True)
    (directory / "annotation/ctcf_sites.hg19.bed.gz").touch()
    replies += [(200, ARCHIVE, 0)] * 40
    rows = epitool.fetch("models", directory, mirror=mirror)
    names = {str(Path(row["file"]).relative_to(directory)) for row in rows}
    assert {name for name in names if not (data / name).exists()} == {
        "chain/hg19ToHg38.over.chain.gz"
    }
    for cell in public_data.CORE_TRACKS:
        actual, expected = (
            read_manifest(root / f"tracks/{cell}/core.csv") for root in (directory, data)
        )
        assert {name: path.name for name, [path] in actual.files.items()} == {
            name: path.name for name, [path] in expected.files.items()
        }


def list_model_files():
    """List the local name and URL of each file of `fetch models`, except JASPAR's matches."""
    urls = (
        public_data.DATASET_URLS["genes"]
        | public_data.DATASET_URLS["crispr"]
        | public_data.DATASET_URLS["chains"]
        | public_data.BUILTIN_SOURCE_URLS
    )
    for cell, tracks in public_data.CORE_TRACKS.items():
        urls |= public_data.get_annotation_urls(cell)
        for filename in tracks.values():
            urls[f"tracks/{cell}/{filename}"] = public_data.get_peak_file_url(cell, filename)
    return urls


def test_public_urls_use_https():
    urls = [public_data.CTCF_MATCHES_URL, *list_model_files().values()]
    urls += public_data.get_targetfinder_pair_urls(public_data.TARGETFINDER_CELLS).values()
    urls += [url for files in public_data.DATASET_URLS.values() for url in files.values()]
    assert all(url.startswith("https://") for url in urls)


def test_genomes_and_model_files_have_checksums():
    checksums = public_data.load_checksums()
    names = [*list_model_files(), "hg19.2bit", "hg38.2bit"]
    assert {Path(name).name for name in names} <= set(checksums)
    assert {len(bytes.fromhex(checksum)) for checksum in checksums.values()} == {32}


def test_real_files_match_the_shipped_checksums(server, data, caplog):
    mirror, replies = server
    replies += [(200, (data / name).read_bytes(), 0) for name in public_data.DATASET_URLS["genes"]]
    assert len(epitool.fetch("genes", mirror=mirror)) == 3
    assert "unverified_download" not in get_log_codes(caplog)
    checksums = public_data.load_checksums()
    paths = [path for path in data.rglob("*") if path.name in checksums]
    assert len(paths) > 90
    for path in paths:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert hashlib.sha256(content).hexdigest() == checksums[path.name], path


@pytest.mark.parametrize("name", ["hg19", "hg38", "chains", "genes", "crispr", "core-tracks"])
@pytest.mark.parametrize(
    "body", [b"other", ARCHIVE, ARCHIVE[:-4]], ids=["text", "gzip", "truncated"]
)
def test_fetch_checksum_mismatch_leaves_no_file(server, tmp_path, name, body):
    mirror, replies = server
    replies.append((200, body, 0))
    with expect_error("checksum_mismatch"):
        epitool.fetch(name, mirror=mirror)
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


@pytest.mark.parametrize("content", [ARCHIVE, b"peaks"], ids=["compressed", "decompressed"])
def test_fetch_accepts_checksum_of_decompressed_content(server, checksum_setter, content):
    mirror, replies = server
    checksum_setter("K562.GRCh38.tsv.gz", content)
    replies.append((200, ARCHIVE, 0))
    [row] = epitool.fetch("crispr", mirror=mirror)
    assert Path(row["file"]).read_bytes() == ARCHIVE


def test_fetch_keeps_existing_file_on_mismatch(server, tmp_path):
    (tmp_path / "hg19.2bit").write_bytes(b"edited")
    with expect_error("checksum_mismatch", "hg19.2bit", "Delete it"):
        epitool.fetch("hg19", tmp_path, mirror=server[0])
    assert (tmp_path / "hg19.2bit").read_bytes() == b"edited"


def test_fetch_warns_once_for_files_without_checksums(server, caplog):
    mirror, replies = server
    replies += [(200, PAIRS, 0)] * 6
    epitool.fetch("targetfinder", mirror=mirror)
    assert get_log_codes(caplog).count("unverified_download") == 1
    message = get_log_message(caplog, "unverified_download")
    assert "targetfinder/GM12878.hg19.csv" in message and "3 more" in message


@pytest.mark.parametrize(
    ("name", "body", "value"),
    [
        ("speid", b"", "empty"),
        ("speid", b"Access denied", "valid .h5"),
        ("ctcf-sites", ARCHIVE[:-4], "valid .gz"),
        ("ctcf-sites", ARCHIVE[:-8] + bytes(8), "CRC"),
        ("targetfinder", b"Access denied", "enhancer_chrom"),
        ("targetfinder-peaks", b"name,path\n", "filename"),
    ],
    ids=["empty", "not-hdf5", "truncated-gzip", "bad-crc", "not-pairs", "not-listing"],
)
def test_fetch_validates_format_without_checksum(server, tmp_path, name, body, value):
    mirror, replies = server
    replies.append((200, body, 0))
    with expect_error("invalid_download", value):
        epitool.fetch(name, mirror=mirror)
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


def test_fetch_rejects_truncated_hdf5(server):
    mirror, replies = server
    with h5py.File("source.h5", "w") as file:
        file["labels"] = range(1000)
    content = Path("source.h5").read_bytes()
    replies += [(200, content[:-1], 0), (200, content, 0)]
    with expect_error("invalid_download", "truncated"):
        epitool.fetch("speid", mirror=mirror)
    assert epitool.fetch("speid", mirror=mirror)[0]["bytes"] == len(content)


@pytest.mark.parametrize(
    "mirror", ["http://mirror.invalid", "ftp://mirror.invalid", "mirror.invalid", "http://["]
)
def test_fetch_rejects_mirror_without_https(mock_transport, mirror):
    with expect_error("invalid_url" if mirror.endswith("[") else "insecure_url", mirror):
        epitool.fetch("hg19", mirror=mirror)
    assert not mock_transport[0]


@pytest.mark.parametrize("target_url", ["http://mirror.invalid/b", "http://localhost/b"])
def test_fetch_rejects_redirect_to_http(mock_transport, target_url):
    requested_urls, redirects = mock_transport
    redirects["https://mirror.invalid/hg19.2bit"] = "/a"
    redirects["https://mirror.invalid/a"] = target_url
    with expect_error("insecure_url", target_url):
        epitool.fetch("hg19", mirror="https://mirror.invalid")
    assert requested_urls == list(redirects)


def test_fetch_follows_redirect_to_https(mock_transport, checksum_setter):
    checksum_setter("hg19.2bit", b"genome")
    requested_urls, redirects = mock_transport
    redirects["https://mirror.invalid/hg19.2bit"] = "https://other.invalid/a"
    epitool.fetch("hg19", mirror="https://mirror.invalid")
    assert requested_urls[-1] == "https://other.invalid/a"
