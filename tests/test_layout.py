"""What the import contracts do not check about the source."""

import ast
from collections import Counter
from pathlib import Path

import nextstate


def test_no_two_classes_share_a_name():
    modules = (ast.parse(path.read_text()) for path in Path(nextstate.__file__).parent.rglob("*.py"))
    names = Counter(node.name for module in modules for node in module.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []
