import dataclasses
import json
import os
import re
import sys

import pytest
from markdown_it import MarkdownIt

from fi_compat import models
from fi_compat.cli import document
from fi_compat.cli.diff import changes, impact
from fi_compat.spec import gpus
from tests.cli.samples import assert_same_keys, sample
from tests.rig.releases import release
from tests.support.builds import copy_of, features_of, stamped
from tests.test_plan import ids


@pytest.fixture
def diff(cli):
    def run(old, new, *flags):
        status, out, _ = cli("diff", release(old), release(new), "--json", *flags)
        printed = json.loads(out)
        return status, printed, {model["name"]: model for model in printed["models"]}

    return run


def test_qwen3_next_takes_one_call_from_0_5_0(diff):
    status, printed, by_name = diff("0.4.1", "0.5.0", "--model", "qwen3-next-80b")
    model = by_name["qwen3-next-80b"]
    assert model["better"][0].startswith("given logits, 1 call in place of 2 calls")
    assert (status, model["verdict"]) == (0, "better")
    assert "last-experts-capped" in ids(model["new"]["workarounds"])
    assert {"method": "Renormalize", "old": [[128, 8]], "new": [[512, 10]]} in printed["limits"]


def test_the_activation_type_defect_arrives_in_0_6_3(diff):
    status, printed, by_name = diff("0.6.2", "0.6.3", "--model", "llama4-scout")
    assert "activation-type-needs-enum" in printed["defects"]["introduced"]
    assert (status, by_name["llama4-scout"]["verdict"]) == (0, "changed")
    functions = {each["function"]: each for each in printed["arguments"]}
    assert functions["trtllm_fp8_per_tensor_scale_moe"]["added"] == ["activation_type"]
    assert functions["trtllm_fp8_block_scale_routed_moe"]["change"] == "added"


def test_the_qwen3_coder_defect_leaves_and_the_bias_defect_arrives_in_0_6_7(diff):
    _, printed, by_name = diff("0.6.6", "0.6.7")
    assert "two-stage-top-k" in printed["defects"]["fixed"]
    assert printed["defects"]["introduced"] == ["bias-read-as-bf16"]
    assert by_name["qwen3-coder-480b"]["verdict"] == "better"


def test_only_a_named_model_decides_the_exit_status(diff):
    status, _, by_name = diff("0.6.7", "0.6.6")
    assert (status, by_name["qwen3-coder-480b"]["verdict"]) == (0, "worse")
    assert diff("0.6.7", "0.6.6", "--model", "qwen3-30b-a3b", "qwen3-coder-480b")[0] == 1
    assert diff("0.6.7", "0.6.6", "--model", "qwen3-coder-480b", "--gpu", "h100")[0] == 0


@pytest.mark.parametrize(
    ("old", "new", "model", "reason"),
    [
        ("0.5.0", "0.4.1", "qwen3-next-80b", "given logits, 2 calls .* in place of 1 call"),
        ("0.6.3", "0.6.2", "qwen3-next-80b", "given topk_ids, 2 calls in place of 1 call"),
        ("0.6.7", "0.6.6", "qwen3-next-80b", "trtllm external in place of .*last-experts-capped"),
        # No gain makes up for a loss: this one also takes fewer calls, given topk_ids.
        ("0.6.2", "0.6.11", "llama4-maverick", "gains narrow-tiles"),
    ],
)
def test_each_way_of_getting_worse(old, new, model, reason):
    builds = features_of(old), features_of(new)
    found = impact.assess(*builds, gpus.named("b200"), models.named(model))
    assert found.verdict == "worse"
    assert re.match(reason, found.worse[0])


def test_a_direct_call_that_raised_and_is_now_wrong_is_not_better(diff):
    status, _, by_name = diff("0.6.3", "0.6.4", "--direct", "--model", "llama4-scout")
    model = by_name["llama4-scout"]
    assert [model["direct"][side]["outcome"] for side in ("old", "new")] == ["raises", "wrong"]
    assert (status, model["verdict"]) == (1, "worse")
    assert any(
        each.startswith("now runs, and meets llama4-weight-twice") for each in model["worse"]
    )


def test_a_reader_that_stops_early_does_not_turn_a_finding_into_a_pass(cli, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        assert cli("diff", release("0.6.7"), release("0.6.6"), "--model", "qwen3-next-80b")[0] == 1


def test_a_changed_default():
    (signature,) = (
        each
        for each in changes.between(features_of("0.4.1"), features_of("0.5.0")).arguments
        if each.function == "trtllm_fp8_block_scale_moe"
    )
    assert str(signature).endswith("defaults tile_tokens_dim to None (was 8)")


def test_losing_flashinfer_is_worse_and_fixes_nothing():
    old = features_of("0.6.3")
    new = type(old)("missing")
    found = impact.assess(old, new, gpus.named("b200"), models.named("kimi-k2"))
    assert found.worse[0].startswith("triton in place of trtllm external")
    assert not changes.between(old, new).defects.fixed


def test_being_newer_than_known_is_shown_and_is_not_worse():
    old = features_of("0.7.8")
    new = dataclasses.replace(old, version="9.0")
    assert impact.assess(old, new, gpus.named("b200"), models.named("kimi-k2")).verdict == "changed"


def test_text_and_markdown_show_moved_arguments_and_renumbered_enums(cli):
    sides = release("0.6.3"), release("0.6.8")
    text, markdown = (cli("diff", *sides, *flag)[1] for flag in ((), ("--markdown",)))
    html = MarkdownIt("commonmark").enable("table").render(markdown)
    assert html.count("<tr>") == 1 + len(models.MODELS)
    for shown in (" ".join(text.split()), html):
        assert "RoutingMethodType.Unspecified is renumbered from 6 to 8" in shown
        assert re.search(
            "trtllm_fp8_block_scale_moe adds do_finalize[^;]*; moves enable_pdl", shown
        )


def test_json_keeps_every_key_of_schema_1(diff):
    printed = diff("0.6.3", "0.6.8", "--model", "llama4-scout")[1]
    assert_same_keys(json.loads(sample("diff_schema_1").read_text()), printed)


HOSTILE = [
    "<img src=x onerror=alert(1)> &lt;",
    "[a](http://example.com) ![b](c) www.example.com",
    "a | b \\| c `d` **e** _f_ ~~g~~ $h$",
    "@team|`x`\\ #12",
    "# a",
    "1. a",
    "- - -",
]


@pytest.mark.parametrize("text", HOSTILE)
def test_text_stays_text_in_markdown(text):
    parts = document.Grid([["A", "B"], [text, "x"]]), document.Section("C", [text])
    tokens = (
        MarkdownIt("commonmark")
        .enable(["table", "strikethrough"])
        .parse(document.as_markdown(parts))
    )
    lines = [token.children for token in tokens if token.type == "inline"]
    assert ["".join(c.content for c in line) for line in lines] == ["A", "B", text, "x", "C", text]
    for child in (child for line in lines for child in line):
        assert child.type in ("text", "code_inline")
        assert child.type == "code_inline" or not re.search(r"@|://|www\.|#\d", child.content)


@pytest.mark.parametrize("style", [(), ("--markdown",)])
def test_text_from_a_build_cannot_steer_the_terminal(cli, tmp_path, style):
    folder = copy_of("0.6.3", tmp_path, stamped("\x1b[2J\u202e"))
    out = cli("diff", folder, folder, *style)[1]
    assert "x1b" in out
    assert out.replace("\n", "").isprintable()


def test_strict_fails_for_any_model_that_is_shown(diff):
    assert diff("0.7.8", "0.4.1")[0] == 0
    assert diff("0.7.8", "0.4.1", "--strict")[0] == 1
    assert diff("0.6.6", "0.6.7", "--strict", "--gpu", "h100")[0] == 0


def test_a_defect_that_we_remedy_is_worse_only_for_direct_calls(diff):
    sides = "0.6.2", "0.6.3", "--model", "llama4-scout"
    assert diff(*sides)[0] == 0
    status, _, by_name = diff(*sides, "--direct")
    model = by_name["llama4-scout"]
    assert (status, model["direct"]["new"]["outcome"]) == (1, "raises")
    assert model["worse"][0].startswith("gains activation-type-needs-enum")


def test_a_direct_call_that_the_new_build_refuses(diff):
    status, _, by_name = diff("0.5.0", "0.4.1", "--direct", "--model", "qwen3-next-80b")
    assert status == 1
    assert "at most 128 experts" in by_name["qwen3-next-80b"]["worse"][0]


def test_a_direct_call_needs_edits_only_for_what_it_passes(diff):
    _, printed, by_name = diff("0.6.3", "0.7.8", "--direct", "--model", "qwen3-30b-a3b")
    assert "Identity" in [each["member"] for each in printed["enums"] if each["old"]]
    direct = by_name["qwen3-30b-a3b"]["direct"]
    assert direct["edits"] == ["trtllm_fp8_block_scale_moe moves enable_pdl"]
    assert direct["new"]["outcome"] == "right"


@pytest.mark.parametrize("flags", [(), ("--direct",)])
@pytest.mark.parametrize("sides", [("0.4.1", "0.7.8"), ("0.7.8", "0.4.1")])
@pytest.mark.parametrize("model", ["qwen3-next-80b", "kimi-k2", "llama4-scout"])
def test_markdown_starts_with_the_verdict_and_is_short(cli, model, sides, flags):
    status, out, _ = cli("diff", *map(release, sides), "--model", model, "--markdown", *flags)
    in_view, folded = out.split("<details>")
    assert in_view.startswith("**Worse" if status else "**No model gets worse")
    assert len(in_view.split()) < 200 < len(folded.split())
    assert "/compare/v0.4.1...v0.7.8)" in in_view
