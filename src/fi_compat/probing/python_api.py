"""Reads the MoE functions and enums from a build's Python, by AST."""

import ast
import re
from dataclasses import dataclass, field

from fi_compat.probing.files import BuildFiles

_FUNCTION = re.compile(r"(?:trtllm_fp[48]_\w+|cutlass_fused)_moe")
_ENUMS = ("RoutingMethodType", "ActivationType", "WeightLayout", "Fp8QuantizationType")
_DEFINES = re.compile(rf"^(def {_FUNCTION.pattern}\(|class ({'|'.join(_ENUMS)})\()", re.MULTILINE)
_ESSENTIAL = "trtllm_fp8_block_scale_moe"


@dataclass
class PythonApi:
    parameters: dict[str, list[str]] = field(default_factory=dict)
    required: dict[str, list[str]] = field(default_factory=dict)
    defaults: dict[str, dict[str, str]] = field(default_factory=dict)
    enums: dict[str, dict[str, int]] = field(default_factory=dict)
    functions: dict[str, ast.FunctionDef] = field(default_factory=dict)
    """The public functions, and the `_op` functions behind them."""
    problems: list[str] = field(default_factory=list)


def read(build: BuildFiles) -> PythonApi:
    api = PythonApi()
    for name, text in sorted(build.texts.items()):
        if name.endswith(".py") and _DEFINES.search(text):
            try:
                module = ast.parse(text)
            except (SyntaxError, ValueError, RecursionError) as error:
                api.problems.append(f"{name} is not valid Python ({error}). Reinstall FlashInfer.")
            else:
                _collect(module, api)
    if _ESSENTIAL not in api.parameters and not api.problems:
        api.problems.append(
            f"flashinfer/fused_moe does not define {_ESSENTIAL}. "
            "Install flashinfer-python 0.4.1 or later."
        )
    return api


def _collect(module: ast.Module, api: PythonApi) -> None:
    for node in module.body:
        if isinstance(node, ast.ClassDef) and node.name in _ENUMS:
            api.enums[node.name] = _members(node)
        elif isinstance(node, ast.FunctionDef) and _FUNCTION.fullmatch(node.name):
            spec = node.args
            positional = [arg.arg for arg in spec.posonlyargs + spec.args]
            named = dict(zip((arg.arg for arg in spec.kwonlyargs), spec.kw_defaults, strict=True))
            api.parameters[node.name] = [*positional, *named]
            api.required[node.name] = positional[: len(positional) - len(spec.defaults)]
            api.required[node.name] += [name for name, default in named.items() if default is None]
            given = [*zip(positional[::-1], spec.defaults[::-1], strict=False)][::-1]
            api.defaults[node.name] = {
                name: ast.unparse(default) for name, default in (*given, *named.items()) if default
            }
            api.functions[node.name] = node
        elif isinstance(node, ast.FunctionDef):
            for inner in node.body:
                if isinstance(inner, ast.FunctionDef) and inner.name.endswith("_moe_op"):
                    api.functions[inner.name] = inner


def _members(enum: ast.ClassDef) -> dict[str, int]:
    members = {}
    for statement in enum.body:
        match statement:
            # Several members are written `Name = (3,)`.
            case ast.Assign(
                targets=[ast.Name(id=name)],
                value=ast.Constant(value=int(value))
                | ast.Tuple(elts=[ast.Constant(value=int(value))]),
            ):
                members[name] = value
    return members
