"""Makes `load_layer`'s checks of every MoE layer in a folder, from the files' headers."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from fi_compat.checkpoints import matrix, names, outline
from fi_compat.checkpoints.outline import Outline
from fi_compat.checkpoints.tensors import Tensors
from fi_compat.errors import FiCompatError, InputError
from fi_compat.models.description import Model
from fi_compat.models.files import Folder
from fi_compat.models.quantization import Scheme


class Survey(NamedTuple):
    schemes: dict[int, Scheme]
    """The one that each layer would be loaded in."""
    faults: list[str]
    warnings: list[str]


def of(folder: Folder, model: Model) -> Survey:
    """A shard that cannot be read is given alone, since its layers would only repeat it."""
    try:
        tensors = Tensors(folder, headers_only=True)
    except FiCompatError as error:
        return Survey({}, [str(error)], [])
    with contextlib.closing(tensors):
        faults = [*_faults_of_shards(tensors)]
        schemes, warnings, described = dict[int, Scheme](), dict[str, None](), model.described
        for layer in () if faults else described.moe_layers:
            try:
                found = names.find(tensors, layer, described.moe_layers)
                read = outline.read(tensors, model, found, layer in described.hash_layers)
                for expert in range(described.num_experts):
                    if not _check_expert(read, model, expert):
                        _load_alone(folder, layer, expert, described.num_experts)
            except InputError as error:
                faults.append(str(error))
                continue
            schemes[layer] = read.scheme
            warnings |= dict.fromkeys(read.warnings)
    return Survey(schemes, faults, [*warnings])


def _faults_of_shards(tensors: Tensors) -> Iterator[str]:
    faulty = set()
    for name, shard in tensors.shards.items():
        try:
            if shard not in faulty:
                tensors.dtype(name)
        except InputError as error:
            faulty.add(shard)
            yield str(error)


def _check_expert(layer: Outline, model: Model, expert: int) -> bool:
    """Return whether it has every input scale that it should."""
    (format, static), is_calibrated = layer.scheme, True
    per_byte = format.values_per_byte if layer.quantized else 1
    for each in layer.block.matrices(expert, per_byte):
        types = matrix.STORED_VALUES[per_byte] if layer.quantized else matrix.FLOATS
        each.check_values(each.name(matrix.VALUES, types), per_byte)
        if layer.quantized:
            each.scales_name(format)
        else:
            each.check_unscaled()
        if format.global_scale:
            each.scalar_name(matrix.GLOBAL_SCALE)
        if model.family.expert_biases:
            each.bias_name()
        if static and each.has(matrix.INPUT_SCALE):
            each.scalar_name(matrix.INPUT_SCALE)
        elif static:
            is_calibrated = False
    return is_calibrated


def _load_alone(folder: Folder, layer: int, expert: int, experts: int) -> None:
    """An expert may lack an input scale if it is silent, which only its values show."""
    try:
        from fi_compat.checkpoints.loading import load_layer
    except ImportError as error:
        raise InputError(
            f"{folder.name}: expert {expert} of layer {layer} lacks an input scale, and judging "
            f"that needs PyTorch ({error}). Install it."
        ) from error
    load_layer(folder.config, layer, ep_rank=expert, ep_size=experts)
