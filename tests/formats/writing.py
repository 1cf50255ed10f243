"""Writers of small test inputs: tables and workbooks."""

import io
from pathlib import Path

import openpyxl


def write_table(name, text):
    """Write a table in which spaces become tabs, and `~` becomes a space."""
    lines = [line.strip() for line in text.strip().split("\n")]
    Path(name).write_text(
        "".join("\t".join(line.split()).replace("~", " ") + "\n" for line in lines)
    )
    return Path(name)


def _parse_cell(cell):
    try:
        return float(cell)
    except ValueError:
        return cell


def build_workbook(sheets):
    """Build the bytes of an .xlsx file, with numbers stored as numbers."""
    book = openpyxl.Workbook()
    content = io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append([_parse_cell(cell) for cell in row])
    book.save(content)
    return content.getvalue()
