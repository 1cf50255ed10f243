"""Columns that mark a model's training rows, or give each held-out row's fold."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from epitool.formats.tables.schema import normalize_column_name
from epitool.formats.tables.table import MISSING_VALUES, TextTable, parse_label
from epitool.genome import BoolArray, IntArray
from epitool.settings import MAX_FOLDS

type SplitRole = Literal["train", "validation", "test"]

_ROLE_PATTERNS: dict[SplitRole, str] = {
    "train": r"train(ing|ed)?(val|set)?|trn|tr",
    "validation": r"val(id(ation|ate)?)?(set)?|dev(elopment)?|eval(uation)?|tun(e|ing)",
    "test": r"test(ing|ed)?(set)?|tst|te|h[eo]ld|h[eo]ldout",
}
# Names of the columns that are inspected by default. They hold roles, booleans or folds.
_ROLE_COLUMN_PATTERN = re.compile(
    r"(data_?)?(split|set|subset|partition|fold)(_?(name|type))?|train_?test"
)
_FLAG_COLUMN_PATTERN = re.compile(
    r"((is|in|used_(in|for))[_.]?)?(train(ing|ed)?|test|h[eo]ld[_.-]?out)(_?set)?"
)
# "set" is not among these, because such a column may name data sets.
_FOLD_COLUMN_PATTERN = re.compile(
    r"((cv|k|test|outer)[_.]?)?(fold|split|partition)s?([_.]?(id|index|number|name))?|cv"
)
_FRACTION_PATTERN = re.compile(r"-?\d*\.\d*[1-9].*")


def parse_split_role(text: str) -> SplitRole | None:
    """Parse values such as "Validation", "held-out" or "test_2". A fold's name gives None."""
    words = re.findall("[a-z]+", text.lower())
    for role, pattern in _ROLE_PATTERNS.items():
        if any(re.fullmatch(pattern, word) for word in words):
            return role
    return None


def is_training_value(value: str, column_values: Sequence[str]) -> bool:
    """Test for training rows. Validation rows count too, unless there is no other test set."""
    if parse_split_role(value) == "validation":
        others = [other for other in column_values if other.lower() not in (*MISSING_VALUES, "-1")]
        return any(parse_split_role(other) in ("test", None) for other in others)
    return parse_split_role(value) == "train"


def normalize_role_values(column: str, values: Sequence[str]) -> list[str]:
    """Convert the booleans of a column such as "is_test" to roles. Other values are unchanged."""
    flags = [parse_label(value) for value in values]
    is_boolean = all(
        flag is not None or value.lower() in MISSING_VALUES for flag, value in zip(flags, values)
    )
    if not is_boolean or not _FLAG_COLUMN_PATTERN.fullmatch(normalize_column_name(column)):
        return list(values)
    roles = ("test", "train") if "train" in column.lower() else ("train", "test")
    # A row that is not known to be held out may have been used for training.
    return ["train" if flag is None else roles[flag] for flag in flags]


def find_role_columns(header: Sequence[str]) -> list[int]:
    """Find the indices of the columns whose names suggest that they mark training rows."""
    patterns = (_ROLE_COLUMN_PATTERN, _FLAG_COLUMN_PATTERN, _FOLD_COLUMN_PATTERN)
    return [
        index
        for index, name in enumerate(map(normalize_column_name, header))
        if any(pattern.fullmatch(name) for pattern in patterns)
    ]


def find_fold_columns(table: TextTable) -> list[int]:
    """Find the indices of the role columns, and of the column that is bound to "fold"."""
    requested = [table.fields["fold"]] if "fold" in table else []
    return sorted({*find_role_columns(table.header), *requested})


def parse_folds(
    table: TextTable, index: int, training_fold: int, unknown_fold: int
) -> IntArray | None:
    """Parse a column as int16 folds. Return None if it holds other data, such as fold changes."""
    name = table.header[index]
    texts, codes = replace(table, fields={"role": index}).factorize("role")
    if len(texts) > MAX_FOLDS or any(map(_FRACTION_PATTERN.fullmatch, texts)):
        return None
    values = [value.removesuffix(".0") for value in normalize_role_values(name, texts)]
    is_requested = index == table.fields.get("fold")
    has_folds = is_requested or _FOLD_COLUMN_PATTERN.fullmatch(normalize_column_name(name))
    folds = {value: unknown_fold for value in values if value.lower() in MISSING_VALUES}
    folds |= {value: training_fold for value in values if is_training_value(value, values)}
    if has_folds:
        folds |= {"-1": training_fold, str(training_fold): training_fold}
    test_values = sorted(set(values) - folds.keys())
    folds |= {value: fold if has_folds else 0 for fold, value in enumerate(test_values)}
    return np.array([folds[value] for value in values], np.int16)[codes]


def find_training_masks(table: TextTable) -> dict[str, BoolArray]:
    """Map the name of each column that marks training rows to the mask of those rows."""
    masks = {}
    for index in find_role_columns(table.header):
        name = table.header[index]
        texts, codes = table.bind_field("role", name, "`fold_column`").factorize("role")
        values = normalize_role_values(name, texts)
        is_training = np.array([is_training_value(value, values) for value in values], bool)[codes]
        if is_training.any():
            masks[name] = is_training
    return masks
