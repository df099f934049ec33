"""Compares what another program's source asks of FlashInfer with the imported build."""

import ast
import importlib
import inspect
from collections.abc import Iterator


def has(module: str, name: str) -> bool:
    return _imported(module, name) is not None


def unmet(source: str, at_import: bool) -> list[str]:
    """Name what `source` imports from FlashInfer, or passes to it by keyword, and the build lacks.

    `at_import`: count only the imports that run, and fail, when the module itself is imported.
    """
    tree, lacking = ast.parse(source), []
    for module, name in _imports(tree, at_import):
        found = _imported(module, name)
        if found is None:
            lacking.append(name)
        elif not at_import and inspect.isfunction(found):
            parameters = inspect.signature(found).parameters
            lacking += [f"{name}({key}=)" for key in _keywords(tree, name) if key not in parameters]
    return list(dict.fromkeys(lacking))


def _imports(node: ast.AST, at_import: bool) -> Iterator[tuple[str, str]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ImportFrom):
            if child.module and not child.level and child.module.partition(".")[0] == "flashinfer":
                yield from ((child.module, each.name) for each in child.names)
        elif not (at_import and _is_optional(child)):
            yield from _imports(child, at_import)


def _is_optional(node: ast.AST) -> bool:
    for_typing = isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)
    return for_typing or isinstance(node, ast.FunctionDef | ast.Try)


def _keywords(tree: ast.AST, name: str) -> Iterator[str]:
    """Those of calls to `name`, and to SGLang's wrapper `_managed_{name}`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in (name, f"_managed_{name}"):
            yield from (each.arg for each in node.keywords if each.arg)


def _imported(module: str, name: str) -> object:
    """Return what `from module import name` gives, or None."""
    try:
        found = getattr(importlib.import_module(module), name, None)
        return importlib.import_module(f"{module}.{name}") if found is None else found
    except ImportError:
        return None
