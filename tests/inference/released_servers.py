"""Definitions out of vLLM's and SGLang's released wheels, without installing either: both need a GPU's libraries.

A definition is run with the names that it uses, which are found in the same way. Classes keep their fields and their
validators. A msgspec structure becomes a pydantic model, which is how SGLang's routes validate one too.
"""

import ast
import base64
import os
import sys
import zipfile
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from pydantic import BaseModel, ConfigDict

WHEELS = Path(os.environ.get("NEXTSTATE_SERVER_WHEELS", Path.home() / ".cache/nextstate-server-wheels"))


class _Struct(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=False, protected_namespaces=())


_STAND_INS = {"msgspec": SimpleNamespace(Struct=_Struct), "pybase64": base64}


@cache
def _wheel(package):
    return zipfile.ZipFile(max(WHEELS.glob(f"{package}-*.whl")))


@cache
def source(module):
    wheel, path = _wheel(module.partition(".")[0]), module.replace(".", "/")
    return wheel.read(f"{path}.py" if f"{path}.py" in wheel.namelist() else f"{path}/__init__.py").decode()


def definition(module, name, opaque=()):
    """The class, function or value `name`. The names in `opaque` are not looked up, and accept anything."""
    return _Loader(frozenset(opaque)).load(module, name)


@cache
def _statements(module):
    """The statement that binds each top-level name."""
    found = {}
    for node in ast.parse(source(module)).body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            found[node.name] = node
        elif isinstance(node, ast.Import | ast.ImportFrom):
            found |= {(alias.asname or alias.name).partition(".")[0]: (node, alias) for alias in node.names}
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            found |= {each.id: node for each in getattr(node, "targets", None) or [node.target] if hasattr(each, "id")}
    return found


class _Loader:
    def __init__(self, opaque):
        self._opaque, self._modules = opaque, {}

    def load(self, module, name):
        if module not in self._modules:
            self._modules[module] = sys.modules[f"released_{module}"] = ModuleType(f"released_{module}")
        names = vars(self._modules[module])
        if name not in names:
            names[name] = Any  # until it is defined, and for good if it is opaque or imported only for type checking
            if name not in self._opaque and (node := _statements(module).get(name)):
                if isinstance(node, tuple):
                    names[name] = self._imported(*node)
                else:
                    self._run(module, node)
        return names[name]

    def _imported(self, node, alias):
        origin = getattr(node, "module", alias.name)
        if origin.startswith(("vllm", "sglang")):
            return self.load(origin, alias.name) if isinstance(node, ast.ImportFrom) else _whole(origin)
        if isinstance(node, ast.Import):
            return _STAND_INS.get(origin) or import_module(origin if alias.asname else origin.partition(".")[0])
        return getattr(import_module(origin), alias.name)

    def _run(self, module, node):
        if isinstance(node, ast.ClassDef):
            node.body = [each for each in node.body if _validates(each)] or [ast.Pass()]
            node.keywords = []
        for used in ast.walk(node):
            if isinstance(used, ast.Name) and (used.id in self._opaque or used.id in _statements(module)):
                self.load(module, used.id)
        code = compile(ast.fix_missing_locations(ast.Module([node], [])), module, "exec")
        exec(code, vars(self._modules[module]))


def _whole(name):
    """A module that imports only the standard library, such as vllm.envs."""
    exec(source(name), vars(module := ModuleType(name)))
    return module


def _validates(statement):
    if not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
        return True
    decorators = " ".join(map(ast.unparse, statement.decorator_list))
    return statement.name in ("__init__", "__post_init__", "nccl_unique_id_bytes") or "validator" in decorators
