"""Escaping TSV cells, so that a spreadsheet does not evaluate users' text as a formula."""

import re

# Matches every cell that `escape_cell` changes.
ESCAPE_PATTERN = r'^\s*[=@+-]|^"|[\t\r\n]'
ESCAPE_PREFIXES = ' =@+-"'  # first characters of such cells, if they have no control character
_FORMULA_PATTERN = re.compile(r"\s*[=@+-]")
# Signed numbers and strands start as formulas do, and are harmless.
_SIGNED_VALUE_PATTERN = re.compile(r"\s*[+-]([\d.,]*([eE][-+]?\d+)?|[iI]nf)\s*")


def escape_cell(text: str) -> str:
    """Prefix a formula with an apostrophe, and quote text that would break the row."""
    if _FORMULA_PATTERN.match(text) and not _SIGNED_VALUE_PATTERN.fullmatch(text):
        text = "'" + text
    return quote_cell(text)


def quote_cell(text: str) -> str:
    """Quote text that has a tab or a leading quote. Line breaks become spaces."""
    if text.startswith('"') or re.search(r"[\t\r\n]", text):
        return '"' + re.sub(r"[\r\n]", " ", text).replace('"', '""') + '"'
    return text


def unescape_cell(text: str) -> str:
    """Remove the apostrophe before a formula."""
    return text[1:] if text.startswith("'") and _FORMULA_PATTERN.match(text, 1) else text
