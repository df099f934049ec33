"""Where EPLB has put one rank's experts.

vLLM's loaders address an expert by the physical id that it had at the start, its *origin*, even
after it has moved. So each expert carries its origin along, as one more of its weights.
"""

import importlib

import torch

from fi_compat.errors import UnsupportedError
from fi_compat.integrations.vllm.backend.protocols import Experts, ModelState


class Placement:
    def __init__(self, layer: Experts, device: torch.device) -> None:
        places = range(layer.global_num_experts)
        places_by_id = places if layer.expert_map is None else layer.expert_map.tolist()
        ids = {place: id for id, place in enumerate(places_by_id) if place >= 0}
        self._name, self._ids = layer.layer_name, [ids[place] for place in sorted(ids)]
        self.origins = torch.tensor(self._ids, dtype=torch.int32, device=device)
        self.held = self._ids
        """The origin of each local expert, on the host."""
        self.state: ModelState | None = None
        config = importlib.import_module("vllm.config").get_current_vllm_config()
        self._is_filtered = config.parallel_config.enable_ep_weight_filter

    @property
    def has_moved(self) -> bool:
        return self.held != self._ids

    def follow_a_move(self) -> None:
        self.held = self.origins.tolist()

    def ids_of(self, origin: int) -> list[int]:
        """The physical ids under which this rank now holds that expert."""
        return [id for id, held in zip(self._ids, self.held, strict=True) if held == origin]

    def require_rest(self) -> None:
        """Old weights that are under way would arrive after the new ones."""
        if self.state is not None and self.state.rebalanced:
            raise UnsupportedError(
                f"The weights of {self._name} cannot be used now: EPLB is moving experts in the "
                "background, one layer at each step. Try again after it has served that many "
                'steps, or start vLLM with "use_async": false in --eplb-config.'
            )

    def require_loadable(self) -> None:
        self.require_rest()
        if self._is_filtered:
            self.require_initial("loaded under --enable-ep-weight-filter")

    def require_initial(self, how: str) -> None:
        if self.has_moved:
            raise UnsupportedError(
                f"The experts of {self._name} cannot be {how}, since EPLB has moved them and vLLM "
                "would take each for the one that first lay there. Do that before EPLB rebalances, "
                "or without it. Loading a checkpoint by its experts' names works at any time."
            )
