"""Methods that vLLM adds to each worker, as an RL trainer has it do. Tests call them over HTTP."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.engines import tapes


class Trainer:
    def refit(self, folder):
        """A plain `load_weights`, with no reload around it."""
        self.get_model().load_weights(load_file(Path(folder, "model.safetensors")).items())

    def reload_from(self, folder):
        self.reload_weights(load_file(Path(folder, "model.safetensors")).items())

    def report(self, folder):
        """Each data-parallel rank writes its own tapes, and where EPLB now has the experts."""
        from vllm.distributed import get_dp_group

        report, balancer = {"blocks": tapes.take()}, self.model_runner.eplb_state
        for state in balancer.model_states.values() if balancer else ():
            report["placement"] = state.physical_to_logical_map.cpu()
        torch.save(report, Path(folder, f"rank-{get_dp_group().rank_in_group}.pt"))
