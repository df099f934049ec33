"""Builds the FP8 part of a release's CUTLASS MoE module, with the release's own flags.

python -m tests.rig.native.build_cutlass VERSION...

The whole module takes hours of CPU time. Here the binding, the launcher and the kernels are the
release's, and only its lists of template instantiations are shorter. The rest raises "not built".
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from tests.rig.matrix import PINS
from tests.rig.native import toolchain
from tests.rig.releases import CACHE, Unavailable

TYPES = {
    "block": "__nv_bfloat16, __nv_fp8_e4m3, __nv_bfloat16",
    "per-tensor": "__nv_fp8_e4m3, __nv_fp8_e4m3, __nv_bfloat16",
}
"""The template arguments of each format: its input, its weights and its output."""
_LEFT_OUT = re.compile(r"moe_gemm_kernels_|_instantiation\.|\.generated\.|lora\.|preQuant|mixed_")
_KERNELS_PER_UNIT = 18
_NOT_BUILT = """#include <stdexcept>
extern "C" void not_built() { throw std::runtime_error("not built by the rig"); }
"""


def module_path(version):
    return CACHE / "native" / f"{version}-cutlass" / "moe.so"


def build(version):
    """Bring the module up to date and return its path."""
    path = module_path(version)
    if path.exists() and not path.with_name("build.ninja").exists():
        return path  # It came in a bundle, without its sources.
    if not shutil.which("nvcc"):
        raise Unavailable("the cutlass level needs nvcc on PATH")
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path.parent}.lock"):
        name = f"{version}-cutlass"
        spec, generated = toolchain.recipe(name, version, "ask_cutlass_spec.py", "9.0a")
        units = _shortened_lists(spec, generated, path.parent, formats(version))
        units += [Path(each) for each in spec["sources"] if not _LEFT_OUT.search(each)]
        toolchain.run_ninja(path.parent, _ninja_file(version, spec, units))
        objects = [path.with_name(f"{unit.stem}.o") for unit in units]
        if not path.exists() or any(o.stat().st_mtime > path.stat().st_mtime for o in objects):
            _link(path, objects)
    return path


def formats(version):
    return PINS[version].cutlass if version in PINS and PINS[version].cutlass else ["block"]


def _shortened_lists(spec, generated, folder, wanted):
    def shortened(ending, name):
        source = next(Path(each) for each in spec["sources"] if each.endswith(ending))
        return _instantiating(source, folder, name, [TYPES[each] for each in wanted])

    units = [
        shortened("cutlass_fused_moe_instantiation.cu", "CutlassMoeFCRunner"),
        shortened("moe_gemm_kernels_bf16_fp8.cu", "MoeGemmRunner"),
    ]
    # Block FP8 has no generated kernels: its GEMM is compiled inside the call.
    return units + (_per_tensor_kernels(generated, folder) if "per-tensor" in wanted else [])


def _instantiating(source, folder, name, arguments):
    """A unit with the includes of `source`, and the class `name` for these template arguments."""
    included = re.findall(r'#include "(.*)"', source.read_text())
    beside = [source.parent / each for each in included]
    lines = [f'#include "{a if a.exists() else b}"' for a, b in zip(beside, included, strict=True)]
    lines += ["namespace tensorrt_llm::kernels::cutlass_kernels {"]
    lines += [f"template class {name}<{each}>;" for each in arguments]
    return toolchain.write_if_changed(folder / f"{name}.cu", "\n".join([*lines, "}\n"]))


def _per_tensor_kernels(generated, folder):
    statement = re.compile(rf"INSTANTIATE_TMA_WARP\w+\(Sm90, {TYPES['per-tensor']},[^;]*;")
    texts = [path.read_text() for path in sorted(generated.rglob("*.generated.cu"))]
    kernels = [each for text in texts for each in statement.findall(text)]
    opening = next(text for text in texts if statement.search(text)).partition("#if")[0]
    units = []
    for start in range(0, len(kernels), _KERNELS_PER_UNIT):
        text = "\n".join([opening, *kernels[start : start + _KERNELS_PER_UNIT]])
        text += "\n" + "}" * opening.count("{") + "\n"
        units.append(toolchain.write_if_changed(folder / f"kernels_{start}.cu", text))
    return units


def _ninja_file(version, spec, units):
    includes = toolchain.includes(version, map(Path, spec["includes"]))
    added_by_flashinfer = "--expt-relaxed-constexpr -static-global-template-stub=false"
    nvcc = f"nvcc -w -Xcompiler -fPIC {added_by_flashinfer} {' '.join(spec['nvcc'])}"
    lines = ["rule cu", f" command = {nvcc} {includes} -c $in -o $out"]
    lines += [
        "rule cpp",
        f" command = g++ -w -fPIC {' '.join(spec['cxx'])} {includes} -c $in -o $out",
    ]
    for unit in units:
        lines.append(f"build {unit.stem}.o: {unit.suffix[1:]} {str(unit).replace(' ', '$ ')}")
    return "\n".join([*lines, ""])


def _link(path, objects):
    """Link once to learn which instantiations are missing, and again with each of them raising."""
    stub = toolchain.write_if_changed(path.with_name("not_built.cpp"), _NOT_BUILT)
    trial, aliases = path.with_name("trial.so"), path.with_name("aliases.ld")
    command = ["g++", "-shared", "-fPIC", "-s", stub, *objects]
    command += [f"-L{toolchain.toolkit()}/lib64", "-lcudart"]
    subprocess.run([*command, "-o", trial], check=True)
    undefined = subprocess.check_output(["nm", "-Duj", trial], text=True).split()
    aliases.write_text("".join(f"{n} = not_built;\n" for n in undefined if "tensorrt_llm" in n))
    subprocess.run([*command, aliases, "-o", trial], check=True)
    trial.rename(path)


if __name__ == "__main__":
    for each in sys.argv[1:]:
        print(build(each), flush=True)
