"""What `report`, `diff` and `choose` say of `cutlass_fused_moe`."""

import json

import pytest

from fi_compat import features
from fi_compat.probing import records
from fi_compat.versions.cutlass.call import FUNCTION
from fi_compat.versions.cutlass.defects import DEFECTS
from tests.cli.samples import sample

NEXT = "--model", "qwen3-next-80b", "--ep", 2, "--engine", "none"
ONLY_WITH = {"cutlass-residuals-by-row": "use_wfp4afp8_humming"}
"""A release that withdrew the argument does not count as the one that mends its defect."""


def _json(cli, *arguments):
    status, out, _ = cli(*arguments, "--json")
    return status, json.loads(out)


@pytest.mark.parametrize(
    ("build", "gpu", "format", "runs_on", "unmended"),
    [
        ("0.4.1", "h100", "block", "triton", []),
        ("0.7.8", "h200", "per-tensor", "triton", []),
        ("0.6.3", "rtx5090", "per-tensor", "FlashInfer", ["cutlass-dangling-reference"]),
        ("0.6.17", "h100", "mxfp4", "refused", ["cutlass-descriptor-race"]),
        ("0.6.18", "h100", "mxfp4", "FlashInfer", []),
    ],
)
def test_report_says_who_runs_the_call(cli, build, gpu, format, runs_on, unmended):
    arguments = "report", "--flashinfer", build, "--gpu", gpu, "--format", format, *NEXT
    (model,) = _json(cli, *arguments)[1]["models"]
    assert (model["cutlass"]["runs_on"], model["cutlass"]["unmended"]) == (runs_on, unmended)
    assert "cutlass-repeated-ids" in model["cutlass"]["defects"]
    text = cli(*arguments)[1]
    assert all(each in text for each in ("Through cutlass_fused_moe", runs_on, *unmended))


def test_on_a_b200_only_the_build_s_defects_are_listed(cli):
    _, report = _json(cli, "report", "--flashinfer", "0.4.1", "--gpu", "b200", *NEXT)
    assert report["models"][0]["cutlass"] is None
    assert "cutlass-dead-expert" in report["flashinfer"]["defects"]


def test_diff_shows_its_arguments_and_defects_and_judges_direct_calls(cli):
    sides = "diff", "0.5.2", "0.6.3", "--gpu", "h100", *NEXT
    status, found = _json(cli, *sides)
    (changed,) = (each for each in found["arguments"] if each["function"] == "cutlass_fused_moe")
    assert (status, changed["added"]) == (0, ["use_packed_weights"])
    assert "cutlass-unchecked-row" in found["defects"]["introduced"]
    status, found = _json(cli, *sides, "--direct")
    assert status == 1
    assert "gains cutlass-unchecked-row" in found["models"][0]["worse"][0]


def test_a_report_that_was_saved_without_it_has_no_say_on_it(cli):
    _, found = _json(cli, "diff", sample("schema_1"), "0.4.1", *NEXT)
    assert "cutlass_fused_moe" not in [each["function"] for each in found["arguments"]]
    assert not [name for name in found["defects"]["introduced"] if name.startswith("cutlass-")]


def test_choose_passes_over_a_newer_build_whose_kernel_races(cli):
    _, advice = _json(
        cli, "choose", "0.6.16", "0.6.17", "--gpu", "h100", "--format", "mxfp4", *NEXT
    )
    assert advice["recommended"] == "0.6.16"
    assert "CUTLASS MoE fewer defects" in advice["reason"]


@pytest.mark.parametrize("defect", DEFECTS.values(), ids=DEFECTS)
def test_a_record_s_builds_are_those_whose_source_shows_it(defect):
    spans, was_present = [], False
    for version in records.by_version():
        build = features.recorded(version)
        is_present = defect.present_in(build)
        assert is_present is not None
        if (needed := ONLY_WITH.get(defect.id)) and needed not in build.parameters[FUNCTION]:
            assert not is_present
            continue
        spans += [[]] * (is_present and not was_present)
        if is_present:
            spans[-1] = [*spans[-1][:1], str(version)]
        elif was_present:
            first_good = str(version)
        was_present = is_present
    spelled = ", ".join(" to ".join(span) for span in spans)
    last = max(records.by_version())
    spelled = spelled.replace(f" to {last}", " and later").replace("0.4.1 and later", "all")
    assert defect.releases == spelled
    assert defect.first_good == (None if was_present else first_good)
