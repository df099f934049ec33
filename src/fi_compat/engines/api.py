"""What a FlashInfer build offers under a dotted name, found by following its imports."""

import ast
import re
from collections.abc import Iterable, Iterator
from typing import Protocol

from packaging.version import Version

from fi_compat.engines.source import Source
from fi_compat.probing.identity import parse_version

Parameters = tuple[str, ...]
"""As a `def` spells them, less types and default values: `("q", "scale=", "*", "out=")`."""

ANYTHING: Parameters = ("*args", "**kwargs")
"""For what exists and shows no signature: a module, a constant or a lazy export."""

AT_LEAST = ">="
"""Only the builds from X on have the name `flashinfer>=X`. It stands for an engine's own check."""

Python = tuple[int, int]

# Before these versions of Python, an annotation such as `array.array[int]` raises TypeError.
_GENERIC_SINCE = {"array.array": (3, 12), "memoryview": (3, 14)}
_TOP_LEVEL_IMPORT = re.compile(r"(?m)^from [\w.]+ import (?:\([^)]*\)|.*)")
_MOST_HOPS = 20


class Api(Protocol):
    def parameters(self, name: str) -> Parameters | None:
        """None if the build lacks the name. A native function is named `FILE:FUNCTION`."""

    def least_python(self, module: str) -> Python | None:
        """The first Python that can import the module, if not every one can."""


_Definition = ast.FunctionDef | ast.ClassDef | str | None
"""A string is the full name of what was imported. None is any other value."""


class SourceApi:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._scopes: dict[str, dict[str, _Definition]] = {}
        self._parameters: dict[str, Parameters | None] = {}
        self._least_pythons: dict[str, Python | None] = {}

    def parameters(self, name: str) -> Parameters | None:
        if least := name.partition(AT_LEAST)[2]:
            own = parse_version(self._source.metadata.get("Version") or self._built_as())
            return None if own and own < Version(least) else ANYTHING
        if name not in self._parameters:
            file, _, function = name.partition(":")
            found = self._native(file, function) if function else self._follow(name, _MOST_HOPS)
            self._parameters[name] = found
        return self._parameters[name]

    def least_python(self, module: str) -> Python | None:
        parts = module.split(".")
        # Importing a module first imports the packages around it.
        names = (".".join(parts[:count]) for count in range(2, len(parts) + 1))
        return max(filter(None, map(self._least_python, names)), default=None)

    def _built_as(self) -> str:
        found = re.search(r'__version__ = "(.*)"', self._source.text("_build_meta.py") or "")
        return found[1] if found else ""

    def _follow(self, name: str, hops: int) -> Parameters | None:
        module, *rest = name.split(".")
        if module != self._source.package or not hops:
            return ANYTHING
        while rest:
            head, *rest = rest
            full, scope = f"{module}.{head}", self._scope(module)
            found = scope.get(head, full)
            if (found == full or rest) and self._source.file_of(full):
                module = full
            elif found != full:
                return self._inside(found, rest, module, hops)
            else:
                return self._undeclared(module, ".".join([head, *rest]), hops)
        return ANYTHING

    def _inside(
        self, found: _Definition, rest: list[str], module: str, hops: int
    ) -> Parameters | None:
        if isinstance(found, str):
            return self._follow(".".join([found, *rest]), hops - 1)
        if isinstance(found, ast.FunctionDef) and not rest:
            return _parameters_of(found)
        if not isinstance(found, ast.ClassDef):
            return ANYTHING
        members = dict(_definitions(found.body))
        wanted = rest[0] if rest else "__init__"
        member = members.get(wanted)
        if isinstance(member, ast.Name):  # As in `begin_forward = plan`.
            member = members.get(member.id)
        if isinstance(member, ast.FunctionDef) and len(rest) < 2:
            is_static = "staticmethod" in map(ast.unparse, member.decorator_list)
            return _parameters_of(member)[not is_static :]
        if wanted in members:
            return ANYTHING
        bases = (f"{module}.{ast.unparse(base)}" for base in found.bases)
        inherited = (self._follow(".".join([base, *rest]), hops - 1) for base in bases)
        answer = next((each for each in inherited if each is not None), None)
        if rest and answer is ANYTHING and "Enum" in "".join(map(ast.unparse, found.bases)):
            return None
        return ANYTHING if answer is None and not rest else answer

    def _undeclared(self, module: str, name: str, hops: int) -> Parameters | None:
        """The name may come from an `import *`, or from the module's `__getattr__`."""
        scope, head = self._scope(module), name.partition(".")[0]
        for other in (key.removesuffix(".*") for key in scope if key.endswith(".*")):
            if (found := self._follow(f"{other}.{name}", hops - 1)) is not None:
                return found
        text = self._source.text(self._source.file_of(module) or "") or ""
        return ANYTHING if "__getattr__" in scope and f'"{head}"' in text else None

    def _scope(self, module: str) -> dict[str, _Definition]:
        if module not in self._scopes:
            scope = self._scopes[module] = {}
            file = self._source.file_of(module) or ""
            tree = self._source.tree(file)
            for name, node in _definitions(tree.body if tree else ()):
                if isinstance(node, ast.ImportFrom):
                    origin = self._source.imported_from(file, node)
                    original = next(e.name for e in node.names if (e.asname or e.name) == name)
                    scope[f"{origin}.*" if name == "*" else name] = f"{origin}.{original}"
                elif isinstance(node, ast.Name):
                    scope[name] = f"{module}.{node.id}"
                elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                    scope[name] = node
                else:  # A later `name = None` is only the stand-in for a failed import.
                    scope.setdefault(name, None)
        return self._scopes[module]

    def _native(self, file: str, function: str) -> Parameters | None:
        found = re.search(rf"\b{function}\(([^)]*)\);", self._source.text(file) or "")
        return tuple(re.findall(r"(\w+)\s*(?:,|$)", found[1])) if found else None

    def _least_python(self, module: str) -> Python | None:
        """Only the module's own sub-package is followed: `import flashinfer` loads the rest."""
        if module not in self._least_pythons:
            self._least_pythons[module] = None  # Imports may run in a circle.
            if file := self._source.file_of(module):
                text, inside = self._source.text(file) or "", ".".join(module.split(".")[:2]) + "."
                imported = (name for name in self._imports(file, text) if name.startswith(inside))
                needs = [*map(self._least_python, imported), *self._subscripts(file, text)]
                self._least_pythons[module] = max(filter(None, needs), default=None)
        return self._least_pythons[module]

    def _imports(self, file: str, text: str) -> Iterator[str]:
        for line in _TOP_LEVEL_IMPORT.findall(text):
            origin = line.split()[1]
            level = len(origin) - len(origin.lstrip("."))
            module = self._source.imported_from(file, ast.ImportFrom(origin[level:], [], level))
            yield module
            if origin == ".":
                yield from (f"{module}.{name}" for name in re.findall(r"\w+", line)[2:])

    def _subscripts(self, file: str, text: str) -> Iterator[Python]:
        suspects = {name: since for name, since in _GENERIC_SINCE.items() if f"{name}[" in text}
        if not suspects or "from __future__ import annotations" in text:
            return
        for node in ast.walk(self._source.tree(file) or ast.Pass()):
            if isinstance(node, ast.FunctionDef):
                header = ast.unparse(node.args) + ast.unparse(node.returns or ast.Constant(None))
                yield from (since for name, since in suspects.items() if f"{name}[" in header)


def _definitions(body: Iterable[ast.AST]) -> Iterator[tuple[str, ast.AST | None]]:
    """Each name that a block binds, with its statement, or with the value that is assigned."""
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from ((each.asname or each.name.partition(".")[0], node) for each in node.names)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for each in target.elts if isinstance(target, ast.Tuple) else [target]:
                    if isinstance(each, ast.Name):
                        yield each.id, node.value
        elif isinstance(node, ast.If | ast.Try | ast.With):
            yield from _definitions(ast.iter_child_nodes(node))


def _parameters_of(function: ast.FunctionDef) -> Parameters:
    spec = function.args
    positional = [each.arg for each in spec.posonlyargs + spec.args]
    required = len(positional) - len(spec.defaults)
    named = zip(spec.kwonlyargs, spec.kw_defaults, strict=True)
    return (
        *(name + "=" * (place >= required) for place, name in enumerate(positional)),
        *(["*args"] if spec.vararg else ["*"] * bool(spec.kwonlyargs)),
        *(each.arg + "=" * (default is not None) for each, default in named),
        *["**kwargs"] * bool(spec.kwarg),
    )
