"""What we add to vLLM's `RoutedExperts`: the places where it loads, saves and moves weights."""

import functools
import importlib
from typing import cast

from torch import Tensor, nn

from fi_compat.errors import UnsupportedError
from fi_compat.integrations.vllm.backend import quantizing, watching
from fi_compat.integrations.vllm.backend.method import Method
from fi_compat.integrations.vllm.backend.protocols import Experts
from fi_compat.integrations.vllm.backend.shared_weights import SharedWeights


class _Additions:
    layer_name: str
    quant_method: object

    @property
    def _shared_weights(self) -> SharedWeights | None:
        method = getattr(self, "quant_method", None)
        return method.weights if isinstance(method, Method) else None

    def weight_loader(
        self,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool | None:
        theirs = cast(Experts, super()).weight_loader
        load = functools.partial(theirs, param, loaded_weight, weight_name, shard_id)
        weights, ids = self._shared_weights, [expert_id]
        if weights is None:
            return load(expert_id, return_success)
        weights.placement.require_loadable()
        if weights.placement.has_moved:
            if loaded_weight.ndim == 3 or expert_id is None:
                weights.placement.require_initial("loaded from one tensor for all of them")
            ids = weights.placement.ids_of(expert_id)
        if not isinstance(param, watching.Watched):  # A layerwise reload has made a new one.
            loaded = [load(id, True) for id in ids]
        elif quantizing.is_asked_by(self.quant_method):
            raise UnsupportedError(
                f"{self.layer_name} was quantised at load, and load_weights() would cast "
                f"{weight_name} to that format without new scales. Use reload_weights() or "
                "vLLM's weight transfer, or start vLLM with VLLM_RELOAD_MODE=direct."
            )
        else:
            weights.lend()
            with watching.paused(param):
                loaded = [load(id, True) for id in ids]
        return any(loaded) if return_success else None

    vars(weight_loader)["supports_moe_loading"] = True

    def validate_weight_reload(self) -> None:
        """vLLM asks this before it writes anything."""
        if weights := self._shared_weights:
            weights.placement.require_loadable()

    def process_weights_after_loading(self) -> None:
        """vLLM calls this at the end of any reload, which is then the one to fail on bad values."""
        if weights := self._shared_weights:
            weights.take_back()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        cast(Experts, super()).register_parameter(name, param)
        if weights := self._shared_weights:
            weights.note_a_new_parameter()

    def get_expert_weights(self) -> list[Tensor]:
        """For EPLB, which keeps them."""
        weights = self._shared_weights
        assert weights is not None
        return [each.view(len(each), -1) for each in weights.by_expert()]

    def _save_to_state_dict(self, *args: object) -> None:
        if weights := self._shared_weights:
            weights.placement.require_initial("saved or loaded as a state dict")
        cast(Experts, super())._save_to_state_dict(*args)  # noqa: SLF001


def extend(layer: Experts) -> None:
    layer.__class__ = _subclass_of(type(layer))


@functools.cache
def _subclass_of(kind: type) -> type:
    reload = importlib.import_module("vllm.model_executor.model_loader.reload.types")
    return type(kind.__name__, (_Additions, kind, reload.WeightReloadValidator), {})
