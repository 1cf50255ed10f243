"""`UserError` has a default code for its users, which the package itself must not rely on."""

import ast
from pathlib import Path

import epitool


def test_every_user_error_has_explicit_code():
    has_code_by_location = {
        f"{path}:{node.lineno}": any(keyword.arg == "code" for keyword in node.keywords)
        for path in Path(epitool.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "UserError"
    }
    assert has_code_by_location
    assert [location for location, has_code in has_code_by_location.items() if not has_code] == []
