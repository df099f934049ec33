"""What fi_compat cannot do on some builds. Each gap is a strict xfail: closing it fails the test.

Builds are written out here, and never asked of the probe or the plan, which are under test.
"""

import re
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet

# On a GPU, the Triton backend takes over what FlashInfer cannot run.
WITHOUT_A_GPU = ("python", "launcher")


def is_among(version, builds):
    """`builds` is a version specifier, such as ">=0.5,<0.6.3"."""
    return SpecifierSet(builds).contains(version, prereleases=True)


@dataclass(frozen=True)
class Gap:
    reason: str
    builds: str
    refusal: str
    """A pattern for the error that is expected. Any other end fails the test."""
    tests: tuple[str, ...]
    """Patterns, each for a test's whole name with its parameters."""
    levels: tuple[str, ...] = WITHOUT_A_GPU

    def covers(self, test, version, level):
        is_named = any(re.fullmatch(pattern, test) for pattern in self.tests)
        return is_named and level in self.levels and is_among(version, self.builds)


GAPS = (
    # A prepared layer is repacked for the block kernel instead. The drop-in must not repack.
    Gap(
        "the per-tensor kernel is right only for Llama 4, and the drop-in needs Triton",
        "<0.5.3",
        "trtllm: per-tensor-weights-on-input",
        (
            r"test_engine_call\[(vllm|sglang)-per-tensor.*\]",
            r"test_upstream_parametrisation\[(?!Llama4).*-static-.*\]",
            r"test_right_through_us\[per-tensor-(weights-on-input|arity)-.*\]",
            r"test_right_through_us\[activation-type-needs-enum-.*\]",
        ),
    ),
    Gap(
        "the per-tensor kernel takes hidden sizes in steps of 512, and the drop-in needs Triton",
        "<0.5.3",
        "trtllm: per-tensor-hidden-size",
        (
            r"test_upstream_parametrisation\[Llama4.*\]",
            r"test_right_through_us\[per-tensor-hidden-size-.*\]",
        ),
    ),
    Gap(
        "the per-tensor function cannot be called at all, and the drop-in needs Triton",
        "==0.6.8",
        r"trtllm( \(native routing\))?: per-tensor-arity",
        (
            r"test_engine_call\[(vllm|sglang)-(per-tensor|llama4).*\]",
            r"test_right_through_us\[(per-tensor|llama4|activation-type)-.*\]",
            r"test_wrong_through_us_once_we_forget_the_defects\[llama4-.*\]",
            r"test_no_row_is_wrong\[llama4-static\]",
        ),
    ),
    Gap(
        "there is no per-channel kernel, and the drop-in needs Triton",
        "<0.7.1",
        "trtllm: this build has no per-channel kernel",
        (r"test_per_channel\[.*\]",),
    ),
)
