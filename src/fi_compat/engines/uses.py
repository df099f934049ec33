"""What an engine's source asks of FlashInfer: the names that it imports, and its calls."""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fi_compat.engines.api import AT_LEAST
from fi_compat.engines.source import Source

_FLASHINFER = "flashinfer"
# vLLM reaches many functions through wrappers that it defines in this file.
_WRAPPERS = "utils/flashinfer.py"
_WRAPPER = re.compile(r'(\w+) = _lazy_import_wrapper\(\s*"([\w.]+)",\s*"(\w+)"')


@dataclass(frozen=True)
class Place:
    """The part of one of the engine's files that runs when the engine chooses FlashInfer."""

    file: str
    only: tuple[str, ...] | None = None
    """The functions and classes that run, by default all. The module's own code always does."""
    skip: tuple[str, ...] = ()
    """What is never reached: functions, classes, FlashInfer's names, and the tests of an `if`."""
    objects: Mapping[str, str] = field(default_factory=dict, hash=False)
    """By the end of an expression, such as `decode_wrapper`, the FlashInfer name that it holds."""
    is_optional: bool = False
    """The engine goes on to its next choice if importing this file raises ImportError."""


class Call(NamedTuple):
    positional: tuple[str, ...]
    """The name of each argument that is a plain variable or attribute, and otherwise empty."""
    keywords: tuple[str, ...]
    is_complete: bool
    """False if it unpacks arguments that the source does not show."""


class Use(NamedTuple):
    name: str
    module: str | None = None
    """For an import, the module that is loaded."""
    call: Call | None = None
    caught: frozenset[str] = frozenset()
    """The exceptions that the engine survives here."""


def uses_at(engine: Source, place: Place) -> list[Use]:
    """Those at import come first. A file that this release does not have asks nothing."""
    tree = engine.tree(place.file)
    found = dict.fromkeys(_Reader(engine, place, tree).read() if tree else ())
    return [use for use in found if use.name.rpartition(".")[2] not in place.skip]


class _Reader:
    def __init__(self, engine: Source, place: Place, tree: ast.Module) -> None:
        self._engine, self._place, self._tree = engine, place, tree
        wrappers = _WRAPPER.findall(engine.text(_WRAPPERS) or "")
        home = engine.module_of(_WRAPPERS)
        self._wrapped = {f"{home}.{own}": f"{module}.{name}" for own, module, name in wrappers}
        self._names = {own: f"{home}.{own}" for own, _, _ in wrappers if place.file == _WRAPPERS}
        """What each of the file's variables refers to, where that is something imported."""
        self._functions: list[ast.FunctionDef] = []
        self._owner: ast.AST = tree
        """The function that is being read, or the module."""

    def read(self) -> Iterator[Use]:
        yield from self._block(
            self._tree.body, frozenset(["ImportError"] * self._place.is_optional)
        )
        shared = self._names
        for function in filter(self._runs, self._functions):
            sets_globals = any(isinstance(node, ast.Global) for node in function.body)
            self._owner, self._names = function, shared if sets_globals else dict(shared)
            yield from self._block(function.body, frozenset())

    def _runs(self, function: ast.FunctionDef) -> bool:
        only = self._place.only
        if only is None or function.name in only:
            return True
        classes = (node for node in self._tree.body if isinstance(node, ast.ClassDef))
        return any(function in each.body for each in classes if each.name in only)

    def _block(self, nodes: Iterable[ast.AST], caught: frozenset[str]) -> Iterator[Use]:
        skip = (*self._place.skip, "TYPE_CHECKING")
        for node in nodes:
            match node:
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name) if name in skip:
                    pass
                case ast.If(test=test) if ast.unparse(test) in skip:
                    yield from self._block(node.orelse, caught)
                case ast.FunctionDef() if self._owner is self._tree:
                    self._functions.append(node)
                case ast.Try():
                    yield from self._block(node.body, caught | _survived(node))
                    yield from self._block([*node.orelse, *node.finalbody], caught)
                case ast.Import() | ast.ImportFrom():
                    yield from self._imports(node, caught)
                case _:
                    yield from self._expression(node, caught)
                    yield from self._block(ast.iter_child_nodes(node), caught)

    def _imports(self, node: ast.Import | ast.ImportFrom, caught: frozenset[str]) -> Iterator[Use]:
        for each in node.names:
            if isinstance(node, ast.ImportFrom):
                module = self._engine.imported_from(self._place.file, node)
                name = self._names[each.asname or each.name] = f"{module}.{each.name}"
            else:
                name = module = each.name
                own = name if each.asname else name.partition(".")[0]
                self._names[each.asname or own] = own
            if _is_flashinfers(module):
                yield Use(name, module, None, caught)

    def _expression(self, node: ast.AST, caught: frozenset[str]) -> Iterator[Use]:
        tested = caught | {"AttributeError"}
        match node:
            case ast.Assign(targets=[target], value=value) if name := self._imported(value):
                self._names[ast.unparse(target)] = name
            case ast.Call(
                func=ast.Name(id="hasattr" | "getattr"), args=[holder, ast.Constant(str(key)), *_]
            ) if name := self._imported(holder):
                yield Use(f"{name}.{key}", caught=tested)
            case ast.Tuple([ast.Constant(str(name)), ast.Constant(str(key))]) if self._is_a_test:
                yield Use(f"{name}.{key}", name, caught=tested | {"ImportError"})
            case ast.Call(
                ast.Name("assert_pkg_version"),
                [ast.Constant("flashinfer_python"), ast.Constant(str(least)), *_],
            ):
                yield Use(f"{_FLASHINFER}{AT_LEAST}{least}", caught=caught)
            case ast.Call(func=function) if name := self._imported(function) or self._held(
                function
            ):
                yield Use(name, None, self._call(node), caught)
            case ast.Attribute(ctx=ast.Load()) if name := self._imported(node):
                yield Use(name, caught=caught)

    @property
    def _is_a_test(self) -> bool:
        """These functions of vLLM's list the names that they look for as (module, name)."""
        return getattr(self._owner, "name", "").startswith("has_flashinfer_")

    def _imported(self, node: ast.expr) -> str | None:
        """Return the FlashInfer name that an expression refers to, if it does."""
        full = self._full_name(node) or ""
        name = self._wrapped.get(full, full)
        return name if _is_flashinfers(name) else None

    def _full_name(self, node: ast.expr) -> str | None:
        if isinstance(node, ast.Name):
            return self._names.get(node.id)
        if isinstance(node, ast.Attribute):
            holder = self._full_name(node.value)
            return f"{holder}.{node.attr}" if holder else self._names.get(ast.unparse(node))
        return None

    def _held(self, function: ast.expr) -> str | None:
        text = f".{ast.unparse(function)}" if self._place.objects else ""
        holder, _, method = text.rpartition(".")
        for ending, held in self._place.objects.items():
            if text.endswith(f".{ending}"):
                return held
            if holder.endswith(f".{ending}"):
                return f"{held}.{method}"
        return None

    def _call(self, node: ast.Call) -> Call:
        positional, keywords, is_complete = [], [], True
        for argument in node.args:
            if isinstance(argument, ast.Starred):
                is_complete = False
                break
            positional.append(getattr(argument, "id", None) or getattr(argument, "attr", ""))
        for keyword in node.keywords:
            keywords += [keyword.arg] if keyword.arg else self._keys(keyword.value, self._owner)
            is_complete &= keyword.arg is not None
        return Call(tuple(positional), tuple(keywords), is_complete)

    def _keys(self, unpacked: ast.expr | None, owner: ast.AST) -> list[str]:
        """The keys that a dictionary always has. Those that an `if` adds depend on options."""
        match unpacked:
            case ast.Dict(keys):
                return [str(each.value) for each in keys if isinstance(each, ast.Constant)]
            case ast.Call(ast.Name("dict"), _, keywords):
                return [each.arg for each in keywords if each.arg]
            case ast.Call(ast.Attribute(ast.Name("self"), method)):
                makers = (each for each in self._functions if each.name == method)
                maker = next((each for each in makers if each is not owner), None)
                if maker and isinstance(last := maker.body[-1], ast.Return):
                    return self._keys(last.value, maker)
            case ast.Name(variable):
                return [*self._keys(_value(unpacked, owner), owner), *_added(variable, owner)]
        return []


def _is_flashinfers(name: str) -> bool:
    return name.partition(".")[0] == _FLASHINFER


def _survived(statement: ast.Try) -> set[str]:
    handlers = (each for each in statement.handlers if not isinstance(each.body[-1], ast.Raise))
    listed = " ".join(ast.unparse(each.type) if each.type else "Exception" for each in handlers)
    return set(re.findall(r"\w+", listed))


def _value(variable: ast.Name, owner: ast.AST) -> ast.expr | None:
    """What was last assigned to it, in the lines above."""
    values = []
    for node in ast.walk(owner):
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                if name == variable.id and value and value.lineno < variable.lineno:
                    values.append(value)
    return max(values, key=lambda value: value.lineno, default=None)


def _added(variable: str, owner: ast.AST) -> Iterator[str]:
    for statement in ast.iter_child_nodes(owner):
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "update"), _, keywords)):
                yield from (each.arg for each in keywords if each.arg and name == variable)
