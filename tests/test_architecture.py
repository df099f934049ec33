"""Code reads the fields of a format's or a backend's record, and does not ask which one it is."""

import ast
from pathlib import Path

import pytest

import fi_compat
from fi_compat.backends.registry import BACKENDS
from fi_compat.spec import formats

SOURCE = Path(fi_compat.__file__).parent
NAMES = {*BACKENDS, *(each.name for each in formats.FORMATS)}
RECORDS = {name for name, each in vars(formats).items() if isinstance(each, formats.Format)}
# A checkpoint's quant_method is the quantiser's word, which may happen to be ours too.
OTHERS_WORDS = {"method in ('mxfp8', 'mxfp4')"}
# These tables repeat how an engine chooses, which it does by name.
ENGINES_TABLES = {
    f"engines/{name}.py" for name in ("vllm", "sglang", "sglang_defaults", "sglang_limits")
}


def names_tested(source):
    def is_a_name(node):
        if isinstance(node, ast.Constant):
            return node.value in NAMES
        if isinstance(node, ast.Tuple | ast.List | ast.Set):
            return any(map(is_a_name, node.elts))
        return getattr(node, "id", getattr(node, "attr", None)) in RECORDS

    tests = (n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Compare | ast.MatchValue))
    return {ast.unparse(test) for test in tests if any(map(is_a_name, ast.iter_child_nodes(test)))}


@pytest.mark.parametrize(
    "line", ['f == "nvfp4"', 'b in ("auto", "trtllm")', "f is formats.MXFP8", "f != BLOCK_FP8"]
)
def test_the_search_finds_a_test_of_a_name(line):
    assert names_tested(line)


def test_no_name_is_tested():
    found = {
        str(path.relative_to(SOURCE)): tested
        for path in SOURCE.rglob("*.py")
        if (tested := names_tested(path.read_text()) - OTHERS_WORDS)
    }
    assert not found.keys() - ENGINES_TABLES, found
