"""Enters fi_compat in transformers' tables, and converts a model as it is loaded."""

import functools
import importlib
import os
import re
from collections.abc import Callable, Mapping
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fi_compat import optional
from fi_compat.backends import registry
from fi_compat.errors import InputError, UnsupportedError
from fi_compat.integrations.transformers import expert_parallel, modules
from fi_compat.integrations.transformers.originals import Origin
from fi_compat.integrations.transformers.resident import NAME, Resident, before_assigning
from fi_compat.models import files
from fi_compat.plan import Plan
from fi_compat.spec import Format, formats
from fi_compat.spec.formats import FormatName

_FP8_FORMATS = tuple(each for each in formats.FORMATS if each.element == "e4m3")
_USUAL_TOP_K = 8  # A layer takes ids of any width, and is quickest at the one it was planned for.
_origins: WeakKeyDictionary[nn.Module, Origin] = WeakKeyDictionary()
_format: Format | None = None
_backend = "auto"
_registered = False


def register(*, format: FormatName | None = None, backend: str = "auto") -> None:
    """Make `experts_implementation="fi_compat"` available. Models that do not ask are unaffected.

    Float experts are quantised to `format`, and `backend` is `prepare`'s. Both apply to models
    that are converted from now on.
    """
    global _format, _backend, _registered
    chosen = None if format is None else formats.named(format, _FP8_FORMATS)
    registry.allowed(backend)
    _format, _backend = chosen, backend
    if _registered:
        return

    optional.require("transformers", "transformers", "The transformers integration")
    transformers = importlib.import_module("transformers")
    try:
        tables = (
            importlib.import_module("transformers.integrations.moe").ALL_EXPERTS_FUNCTIONS,
            importlib.import_module(
                "transformers.integrations.finegrained_fp8"
            ).ALL_FP8_EXPERTS_FUNCTIONS,
        )
    except (ImportError, AttributeError) as error:
        raise UnsupportedError(
            f"transformers {transformers.__version__} has no table of experts implementations "
            f"({error}). Run: pip install 'transformers>=5.17'"
        ) from error
    for table in tables:
        table.register(NAME, _forward)
    # The tables have no step for preparing weights, and nothing else sees a whole model load.
    base = transformers.PreTrainedModel
    base.from_pretrained = classmethod(_converting(base.from_pretrained.__func__))
    nn.modules.module.register_module_parameter_registration_hook(before_assigning)
    _registered = True


def plans(model: nn.Module) -> dict[str, Plan]:
    """Return the plan of each experts module that fi_compat has prepared, by module name."""
    return {name: each.experts.plan for name, each in _residents(model).items()}


def discard_floats(model: nn.Module) -> None:
    """Let the FP8-rounded values stand for the float experts that fi_compat has prepared.

    They are then what the model saves, and no floats stay on the host beyond its next call.
    """
    for each in _residents(model).values():
        each.discard_floats()


def _residents(model: nn.Module) -> dict[str, Resident]:
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}; expected a torch.nn.Module.")
    residents = {name: Resident.of(module) for name, module in model.named_modules()}
    return {name: each for name, each in residents.items() if each}


def _forward(
    module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    wanted = module.training or hidden_states.requires_grad or top_k_weights.requires_grad
    if wanted and torch.is_grad_enabled():
        raise UnsupportedError(
            "fi_compat computes no gradients, and this call would need them. Run the model under "
            'torch.no_grad(), or train with experts_implementation="eager".'
        )
    resident = Resident.of(module) or _convert(module, top_k_index.shape[-1])
    return resident(hidden_states, top_k_index, top_k_weights)


def _convert(module: nn.Module, top_k: int, is_fresh: bool = False) -> Resident:
    modules.check(module, type(module).__name__)
    origin = _origins.get(module)
    return Resident(module, top_k, _format, _backend, origin and origin._replace(is_fresh=is_fresh))


def _converting(from_pretrained: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(from_pretrained)
    def wrapper(cls: type, *args: object, **kwargs: object) -> object:
        result = from_pretrained(cls, *args, **kwargs)
        model = result[0] if isinstance(result, tuple) else result
        if isinstance(model, nn.Module):
            _after_loading(model, kwargs)
        return result

    return wrapper


def _folder(model: nn.Module, options: Mapping[str, object]) -> str | None:
    """Where its files are on this machine. For a hub id, that is one commit in the cache."""
    source = str(modules.setting(model, "_name_or_path") or "")
    where = {key: options[key] for key in ("revision", "cache_dir", "subfolder") if key in options}
    find = importlib.import_module("transformers.utils").cached_file
    try:
        config = source and find(source, files.CONFIG, local_files_only=True, **where)
    except (OSError, ValueError):
        return None
    return os.path.dirname(os.path.abspath(config)) if config else None


def _after_loading(model: nn.Module, options: Mapping[str, object]) -> None:
    experts = {name: each for name, each in model.named_modules() if modules.dispatches(each)}
    folder = _folder(model, options) if experts else None
    for name, module in experts.items():
        if folder and (layer := re.search(r"layers\.(\d+)\.", name)):
            _origins[module] = Origin(folder, int(layer[1]))

    ours = {name: module for name, module in experts.items() if modules.asks_for(module, NAME)}
    if not experts and any(modules.asks_for(each, NAME) for each in model.modules()):
        raise UnsupportedError(
            f"{type(model).__name__} has no experts that follow experts_implementation, so "
            "fi_compat would never run. Leave the option out, or use fi_compat.load_layer."
        )
    for name, module in ours.items():
        modules.check(module, name)
    for module in ours.values():
        # A model on the CPU of a GPU machine is about to be moved, and converts at its first call.
        on_cpu = module.get_parameter("down_proj").is_cpu
        if on_cpu and torch.cuda.is_available() and not expert_parallel.of(module):
            continue
        top_k = modules.setting(module, "num_experts_per_tok")
        if isinstance(top_k, int) or expert_parallel.of(module):
            _convert(module, top_k if isinstance(top_k, int) else _USUAL_TOP_K, is_fresh=True)
