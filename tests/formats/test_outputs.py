import subprocess
import sys
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image

from epitool.formats.files import write_atomically
from epitool.formats.outputs import write_signed_output
from epitool.report.style import create_figure, save_figure
from tests.support import expect_error

NAMES = ["a.html", "a.svg", "a.pdf", "a.png", "a.epitool"]


def write_output(name, text="one", replace=False):
    if name.endswith(".html"):
        with write_signed_output(name, replace) as staging_path:
            staging_path.write_text(f"<!doctype html><html>{text}</html>\n")
    elif name.endswith(".epitool"):
        with (
            write_signed_output(name, replace) as staging_path,
            zipfile.ZipFile(staging_path, "w") as archive,
        ):
            archive.writestr("card.json", text)
    else:
        figure, [axis] = create_figure(0.7)
        axis.set_axis_off()
        axis.set_title(text)
        save_figure(figure, name, replace)
    return Path(name).read_bytes()


@pytest.mark.parametrize("name", NAMES)
def test_write_signed_output_overwrites_only_unmodified_output(name):
    first = write_output(name)
    assert write_output(name, "two") != first
    edited = first[:30] + b"?" + first[31:]
    for user_content in (b"my notes", edited, first + b"x"):
        Path(name).write_bytes(user_content)
        with expect_error("output_exists", "`replace=True`"):
            write_output(name)
        assert Path(name).read_bytes() == user_content
        assert write_output(name, replace=True) != user_content
    assert [path.name for path in Path().iterdir()] == [name]


def test_signed_outputs_remain_valid_files():
    for name in NAMES:
        write_output(name)
    Image.open("a.png").verify()
    assert "one" in [element.text for element in ElementTree.parse("a.svg").findall(".//{*}text")]
    assert zipfile.ZipFile("a.epitool").read("card.json") == b"one"
    pdf = Path("a.pdf").read_bytes()
    keyword, offset, end = pdf.split()[-3:]
    assert (keyword, end) == (b"startxref", b"%%EOF") and pdf[int(offset) :].startswith(b"xref")
    assert b"/Type3" not in pdf


def test_write_signed_output_keeps_file_created_concurrently():
    with expect_error("output_exists"), write_signed_output("a.html", False) as staging_path:
        staging_path.write_text("output")
        Path("a.html").write_text("user data")
    assert Path("a.html").read_text() == "user data"


def test_write_signed_output_never_replaces_directory():
    Path("a.html").mkdir()
    with expect_error("not_a_file", "a.html"):
        write_output("a.html", replace=True)


def kill_during_write(tmp_path, context):
    """Kill a process inside `context`, which writes output/a.epitool."""
    script = f"""
import os, pathlib, tempfile
from epitool.formats.files import write_atomically
from epitool.formats.outputs import write_signed_output
tempfile.tempdir = {str(tmp_path)!r}
path = pathlib.Path("output/a.epitool")
with {context} as staging_path:
    staging_path.write_text("incomplete")
    os.kill(os.getpid(), 9)
"""
    Path("output").mkdir()
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9


def test_write_signed_output_leaves_no_file_if_killed(tmp_path):
    kill_during_write(tmp_path, "write_signed_output(path, False)")
    assert list(Path("output").iterdir()) == []


def test_write_atomically_removes_staging_file_of_killed_process(tmp_path):
    kill_during_write(tmp_path, "write_atomically(path)")
    assert len(list(Path("output").iterdir())) == 1
    with write_atomically(Path("output/a.epitool")) as staging_path:
        staging_path.write_text("complete")
    assert list(Path("output").iterdir()) == [Path("output/a.epitool")]


def test_write_atomically_keeps_staging_file_of_concurrent_writer():
    with write_atomically(Path("a")) as first_path:
        first_path.write_text("first")
        with write_atomically(Path("a")) as second_path:
            second_path.write_text("second")
    assert Path("a").read_text() == "first"
