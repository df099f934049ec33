"""Takes SGLang through its start many times over, each time in a fork of one process.

python -m tests.engines.run_sglang_cases FOLDER
It reads cases.json there, and writes results.json. A case gives options, a stage of
`sglang_stages`, and perhaps one fallback to leave out.
"""

import importlib
import json
import os
import sys
import time
import traceback
from pathlib import Path

import wrapt

from fi_compat.engines.api import SourceApi
from fi_compat.engines.sglang import IMPORTS
from fi_compat.integrations.sglang import options
from tests.engines import sglang_machine, sglang_stages

# By the part, the module of SGLang's whose functions the plug-in replaces.
_CHANGED = {
    "MoE": "sglang.srt.layers.moe.moe_runner.flashinfer_trtllm",
    "autotuning": "sglang.srt.model_executor.runner.flashinfer_autotune",
}
_as_published = {}

sglang_machine.install()


def _leave_out(part):
    if part in _CHANGED:
        vars(sys.modules[_CHANGED[part]]).update(_as_published[_CHANGED[part]])
    elif part in (each.part for each in IMPORTS):
        for name in [name for name in sys.modules if name.startswith("flashinfer")]:
            _remove_placeholders(sys.modules[name])
    elif part == "early loading":
        del importlib.import_module("multiprocessing").current_process()._config["fi_compat"]
    else:
        avoid = options.avoid
        options.avoid = lambda decision, *rest: decision.part == part or avoid(decision, *rest)


def _remove_placeholders(module):
    for name, value in list(vars(module).items()) if module else ():
        if isinstance(value, type) and value.__module__.endswith("sglang.placeholders"):
            delattr(module, name)


def _withhold(lacking):
    """Stand for a build without this name. No release so far lacks it."""
    parameters = SourceApi.parameters
    SourceApi.parameters = lambda api, name: None if name == lacking else parameters(api, name)


def _run(case, result):
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.server_args import prepare_server_args

    os.environ.update(case["variables"])
    if case["without"]:
        _leave_out(case["without"])
    if case["lacking"]:
        _withhold(case["lacking"])
    arguments = prepare_server_args(case["arguments"])
    arguments.resolve_once()
    fields = {field for values in options.AVOIDED_BY.values() for field in values}
    fields.add("decode_attention_backend")
    result["options"] = {field: getattr(resolving_view(arguments), field) for field in fields}
    result["fallbacks"] = arguments._fi_compat.fallbacks
    getattr(sglang_stages, case["stage"])(arguments)


def _in_a_fork(case):
    reading, writing = os.pipe()
    if child := os.fork():
        os.close(writing)
        with open(reading) as pipe:
            answer = pipe.read()
        _, status = os.waitpid(child, 0)
        return json.loads(answer) if answer else {"error": f"it ended with status {status}"}
    print(f"--- {time.strftime('%X')} {case}", flush=True)
    result = {"error": None}
    try:
        _run(case, result)
    except (Exception, SystemExit) as error:  # noqa: BLE001 (The error is the result.)
        traceback.print_exc()
        result["error"] = f"{type(error).__name__}: {error}"
    finally:
        os.write(writing, json.dumps(result).encode())
        sys.stdout.flush()
        os._exit(0)


def main(folder):
    for name in _CHANGED.values():  # These hooks run before the plug-in's.
        wrapt.register_post_import_hook(
            lambda module: _as_published.update({module.__name__: dict(vars(module))}), name
        )
    importlib.import_module("sglang.srt.plugins").load_plugins()
    sglang_stages.import_what_they_share()
    cases = json.loads((folder / "cases.json").read_text())
    (folder / "results.json").write_text(json.dumps([_in_a_fork(case) for case in cases]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
