"""What `fi_compat.engines` reads from a build's source, beside the build itself, imported."""

import inspect
import json
import pkgutil
from importlib import resources

import pytest

from fi_compat.engines import history, source
from fi_compat.engines.api import ANYTHING, AT_LEAST, SourceApi
from tests.rig.releases import release

RECORD = json.loads(resources.files("fi_compat.engines").joinpath("history.json").read_text())


@pytest.fixture
def api(rig):
    if rig.level != "python":
        pytest.skip("the python level shows it")
    return SourceApi(source.at("flashinfer", release(rig.version)))


def test_the_record_is_that_of_the_source(rig, api):
    if rig.version not in history.releases():
        pytest.skip("only published releases are recorded")
    recorded = history.RecordedApi(rig.version)
    assert [n for n in RECORD["parameters"] if recorded.parameters(n) != api.parameters(n)] == []
    modules = RECORD["least_python"]
    assert [m for m in modules if recorded.least_python(m) != api.least_python(m)] == []


def _spelt(function, is_method):
    words, star = [], "*"
    for each in inspect.signature(function).parameters.values():
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            words.append("*args" if each.kind == each.VAR_POSITIONAL else "**kwargs")
            star = None
        elif not (is_method and each.name == "self"):
            if each.kind == each.KEYWORD_ONLY and star:
                words, star = [*words, star], None
            words.append(each.name + "=" * (each.default is not each.empty))
    return tuple(words)


def test_the_source_shows_what_python_finds(api):
    differing, compared = {}, 0
    for name in RECORD["parameters"]:
        if ":" in name or AT_LEAST in name:
            continue
        read = api.parameters(name)
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, AssertionError):
            continue  # Absent, or in need of CuTe or of CUDA's runtime.
        if getattr(found, "__module__", "").startswith("fi_compat"):
            continue  # Another test has called `rebind()`.
        compared += 1
        is_plain = inspect.isfunction(found) and read != ANYTHING
        spelt = is_plain and _spelt(found, "." in found.__qualname__)
        if read is None or (is_plain and read != spelt):
            differing[name] = read, spelt
    assert compared > 40
    assert not differing
