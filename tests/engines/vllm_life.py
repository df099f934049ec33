"""A vLLM worker's life, drawn from a seed: every way in which its weights are written or moved.

The model is two MoE layers and nothing else. Loaders, reloads, dispatch and EPLB are vLLM's own.
After most steps a batch runs, eagerly or from a graph, and each row is held to the oracle.
"""

import collections
import os
import random
import types
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch
from torch import nn
from vllm.distributed.eplb.eplb_state import EplbState
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.model_loader import ShardedStateLoader, reload, weight_checksum
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models.interfaces import MixtureOfExperts
from vllm.model_executor.models.utils import AutoWeightsLoader
from vllm.v1.worker.gpu_worker import Worker

from fi_compat import InputError, UnsupportedError
from fi_compat.integrations.vllm.backend import graphs
from tests.engines import checkpoints
from tests.support import oracle, problems

EXPERTS, REDUNDANT, TOP_K, HIDDEN, LAYERS, VOCABULARY = 8, 2, 2, 512, 2, 64
_POOL = 12
_TABLE = torch.rand(VOCABULARY, EXPERTS, generator=problems.generator(0)).topk(TOP_K).indices


@dataclass(frozen=True)
class Kind:
    writer: str
    inner: int = 256
    activation: oracle.Activation = oracle.PLAIN
    options: dict = field(default_factory=dict)


KINDS = {
    "block": Kind("block"),
    "static": Kind("static"),
    "nvfp4": Kind("nvfp4", inner=192),  # Which FlashInfer has padded.
    "interleaved": Kind(
        "mxfp4",
        activation=oracle.Activation(alpha=1.702, beta=1.0, limit=7.0),
        options={"activation": "swigluoai"},
    ),
}


class Pool:
    """Matrices to draw from. An expert is a number for its gate and up, and one for its down."""

    def __init__(self, kind):
        self.writer = checkpoints.WRITERS[kind.writer]
        stored = problems.experts(_POOL, HIDDEN, kind.inner, self.writer.format)
        if kind.writer == "block":  # Builds up to 0.6.1 need such an expert altered.
            stored = stored.changed(lambda gate_up, *rest: gate_up[::3, :128].zero_())
        self._stored, self._kind = stored, kind
        self._tensors = collections.defaultdict(list)
        for name, tensor in self.writer.tensors(stored):
            number, matrix, part = name.split(".")
            if (kind.writer, part) == ("static", "input_scale"):  # So ranks have different ones.
                tensor = tensor * (1 + int(number) / 4)
            self._tensors[int(number), matrix == "down_proj"].append((f"{matrix}.{part}", tensor))

    def tensors(self, layer, expert, side, number):
        for name, tensor in self._tensors[number, bool(side)]:
            yield f"layers.{layer}.experts.{expert}.{name}", tensor

    def expected(self, numbers, x, ids, weights, rounds):
        (first, second), dense = numbers.T, self._stored.dense
        gate_up, down = [dense[0][each] for each in first], [dense[1][each] for each in second]
        if self._kind.options:
            gate_up = [torch.cat([each[0::2], each[1::2]]) for each in gate_up]

        def rounding(values, expert):
            return self._stored.rounding(values, None if expert is None else second[expert])

        options = {"rounding": rounding if rounds else None, "activation": self._kind.activation}
        return oracle.experts(x, gate_up, down, ids, weights, **options)


class Model(nn.Module, MixtureOfExperts):
    """Its first layer chooses experts by token id, as DeepSeek-V4's first layers do."""

    def __init__(self, kind, config):
        super().__init__()
        parallel = config.parallel_config
        redundant = REDUNDANT * parallel.enable_eplb
        by_token = {"hash_indices_table": _TABLE.int().to(torch.get_default_device())}
        routings = by_token | {"scoring_func": "sqrtsoftplus"}, {}
        config.compilation_config.static_forward_context.clear()
        config.compilation_config.static_all_moe_layers.clear()
        self.moe_layers = [
            FusedMoEFactory(
                *(EXPERTS, TOP_K, HIDDEN, kind.inner),
                params_dtype=torch.bfloat16,
                quant_config=checkpoints.vllm_config_of(checkpoints.WRITERS[kind.writer].config),
                prefix=f"layers.{number}.experts",
                enable_eplb=parallel.enable_eplb,
                num_redundant_experts=redundant,
                **routing | kind.options,
            )
            for number, routing in enumerate(routings)
        ]
        self.layers = nn.ModuleList(nn.ModuleDict({"experts": each}) for each in self.moe_layers)
        self.num_moe_layers, self.num_expert_groups, self.num_shared_experts = LAYERS, 1, 0
        self.num_logical_experts = self.num_routed_experts = EXPERTS
        self.num_redundant_experts, self.num_physical_experts = redundant, EXPERTS + redundant
        self.num_local_physical_experts = self.moe_layers[0].routed_experts.local_num_experts

    def load_weights(self, weights):
        return AutoWeightsLoader(self).load_weights(weights)

    def forward(self, x, logits, tokens):
        return [each(x.clone(), logits, tokens) for each in self.moe_layers]


class GraphOnACpu:
    """In place of torch's. A replay runs the model again, less what only its Python would do."""

    def capture(self, run):
        self._run = run
        with mock.patch.object(graphs, "is_capturing", return_value=True):
            self._outputs = run()
        self.capture_end()
        return self._outputs

    def capture_end(self):
        pass

    def replay(self):
        shared = "fi_compat.integrations.vllm.backend.shared_weights.SharedWeights"
        with mock.patch(f"{shared}.take_back"):
            for output, values in zip(self._outputs, self._run(), strict=True):
                output.copy_(values)


class Life:
    """All ranks draw the same steps, and each has tokens of its own."""

    def __init__(self, kind, seed, config, device, folder):
        self._kind, self._config, self._device, self._folder = kind, config, device, folder
        self._pool, self._random = Pool(kind), random.Random(seed)
        self._rank = config.parallel_config.data_parallel_rank
        self._model_config = mock.Mock(
            word_embeddings_untied_by_checkpoint=False, sleep_preserve_parameter_names=()
        )
        self._balancer = None
        self.done, self.worst = collections.Counter(), 0.0

    def live(self, rounds):
        """Each round takes every step once, in an order of its own."""
        steps = [
            *(self.load, self.start_on_dummies, self.refit, self.refit_a_part, self.reload),
            *(self.reload_by_plan, self.copy_raw, self.sleep, self.save_and_load, self.checksum),
            *(self.write_to_an_old_state_dict, self.refit_badly, self.assign),
            *[self.rebalance] * (4 * self._config.parallel_config.enable_eplb),
        ]
        self.load()
        for _ in range(rounds):
            for step in self._random.sample(steps, len(steps)):
                print(step.__name__, flush=True)
                self.done[step() or step.__name__] += 1
                if self._random.random() < 0.8:
                    self.run()
        self.run()
        self._stop_balancing()

    def load(self):
        self._numbers = self._draw()
        self._start(lambda model: model.load_weights(self._checkpoint()))

    def start_on_dummies(self):
        with mock.patch.object(self._config.load_config, "load_format", "dummy"):
            loader = DummyModelLoader(self._config.load_config)
            self._start(lambda model: loader.load_weights(model, self._model_config))
        self._random.choice([self.refit, self.reload])()

    def refit(self):
        """In two buckets, as trainers send them."""
        self._numbers = self._draw()
        tensors = self._checkpoint()
        cut = self._random.randrange(len(tensors))
        for bucket in (tensors[:cut], tensors[cut:]):
            self._model.load_weights(bucket)

    def refit_a_part(self):
        """Gate and up, or down, of each expert. The other side must stay as it was given."""
        new = self._draw()
        for layer, expert in torch.ones(LAYERS, EXPERTS).nonzero().tolist():
            place = layer, expert, self._random.randrange(2)
            self._numbers[place] = new[place]
            self._model.load_weights(self._pool.tensors(*place, int(new[place])))

    def refit_badly(self):
        """The layer refuses to run on scales of NaN, until it is given better ones."""
        if len(self._sizes()) > 1:  # The rank that fails first would leave the other one waiting.
            return "left out"
        scale = next(each for name, each in self._model.named_parameters() if "scale" in name)
        scale.data.view(torch.uint8).fill_(255)
        for run in (self._graph.replay, self._forward):
            with pytest.raises(InputError, match="expected finite scales"):
                run()
        return self.refit()

    def reload(self):
        self._numbers = self._draw()
        self._reload(self._checkpoint())
        return "reload directly" if self._is_direct else "reload layerwise"

    def reload_by_plan(self):
        """vLLM's weight transfer then receives into the bare memory, and runs no loader."""
        if not self._is_direct or self._balancer:
            return "left out"
        for _ in range(2):  # The second time it asks the parameters for nothing.
            self._numbers = self._draw()
            tensors = [(name, each.to(self._device)) for name, each in self._checkpoint()]
            reload.start_reload(self._model)
            outline = [ParamMeta(name, each.dtype, each.shape) for name, each in tensors]
            self._plan = self._plan or reload.plan_loads(self._model, outline)
            reload.load_planned(self._model, self._plan, tensors)
            reload.finish_reload(self._model, self._model_config, self._device)
            self.run()
        return None

    def copy_raw(self):
        """`is_checkpoint_format=False`, with what the parameters once showed."""
        return self._restore(lambda tensors: self._reload(tensors.items(), False))

    def write_to_an_old_state_dict(self):
        def write(tensors):
            for name, each in tensors.items():
                self._old_state[name].copy_(each)

        return self._restore(write)

    def assign(self):
        if self._has_moved:
            return "left out"

        def assign(tensors):
            for name, each in tensors.items():
                path, _, leaf = name.rpartition(".")
                module, each = self._model.get_submodule(path), each.clone()
                if self._random.random() < 0.5:
                    getattr(module, leaf).data = each
                else:
                    setattr(module, leaf, nn.Parameter(each, requires_grad=False))

        self._restore(assign)
        return self.run()  # Which puts back the parameters that have loaders.

    def sleep(self):
        """At level 2, which discards the memory of the parameters, and keeps all else."""
        worker = mock.Mock(model_config=self._model_config)
        worker._get_sleep_parameters = lambda model: dict(model.named_parameters())
        discarded = Worker._discardable_parameters(worker, self._model)
        for storage in (each.untyped_storage() for each in self._model.parameters()):
            assert storage.data_ptr() in discarded
            storage.fill_(self._random.choice([0, 255]))
        self._random.choice([self.refit, self.reload])()

    def save_and_load(self):
        folder = self._folder / f"sharded-{self._rank}"
        folder.mkdir(exist_ok=True)
        if self._has_moved:
            with pytest.raises(UnsupportedError, match="EPLB has moved them"):
                ShardedStateLoader.save_model(self._model, folder)
            return "save refused"
        ShardedStateLoader.save_model(self._model, folder)
        loader = ShardedStateLoader(self._config.load_config)
        source = types.SimpleNamespace(model=str(folder), model_weights=None, revision=None)
        if self._random.random() < 0.5:
            return self._start(lambda model: loader.load_weights(model, source))
        saved = self._numbers
        self.refit()
        self.run()
        self._numbers = saved
        return loader.load_weights(self._model, source)

    def checksum(self):
        """It reads from several threads, and must find the checkpoint's bits every time."""
        before = weight_checksum.compute_tensor_digests(self._model)
        self.run()
        assert weight_checksum.compute_tensor_digests(self._model) == before

    def rebalance(self):
        (state,) = self._balancer.model_states.values()
        load = torch.rand(state.expert_load_window.shape, generator=self._generator()) ** 4
        state.expert_load_window.copy_(1000 * load)
        before = state.physical_to_logical_map.clone()
        self._balancer.rearrange()
        if self._balancer.is_async:
            for write in (self._model.load_weights, self._reload):
                with pytest.raises(UnsupportedError, match="EPLB is moving experts"):
                    write(self._checkpoint())
        while state.rebalanced:
            self.run()
            self._balancer.step()
        self.run()
        if self._random.random() < 0.5:  # Only this shows whether all of each expert has come.
            self.refit_a_part()
        ranks = (each.view(LAYERS, 2, -1).sort().values for each in (before, self._placement))
        return "rebalance within ranks" if torch.equal(*ranks) else "rebalance"

    def run(self):
        inputs = self._batch()
        if self._random.random() < 0.5:
            outputs = self._forward()
        else:
            self._graph.replay()
            outputs = self._outputs
        x, logits, tokens = inputs
        scores = logits.exp().log1p().sqrt().gather(1, _TABLE[tokens])
        by_token = scores / scores.sum(1, keepdim=True), _TABLE[tokens]
        choices = by_token, oracle.route(oracle.Rule("Renormalize", TOP_K), logits)[:2]
        limits = (0.16, 0.25) if self._kind.writer == "nvfp4" else (0.08, 0.15)
        for numbers, (weights, ids), got in zip(self._numbers, choices, outputs, strict=True):
            expected = self._pool.expected(numbers, x, ids, weights, self.backend == "trtllm")
            errors = oracle.relative_errors(got.cpu(), expected)
            assert errors[0] <= limits[0], errors
            assert errors[1] <= limits[1], errors
            self.worst = max(self.worst, errors[1])
        self.done["batches"] += 1

    @property
    def backend(self):
        return self._model.moe_layers[0].routed_experts.quant_method.weights.prepared.plan.backend

    def _start(self, fill):
        self._stop_balancing()
        self._is_direct, self._plan = self._random.random() < 0.5, None
        os.environ["VLLM_RELOAD_MODE"] = "direct" if self._is_direct else "layerwise"
        with self._device:
            self._model = Model(self._kind, self._config)
            reload.record_metadata_for_reloading(self._model)
        fill(self._model)
        process_weights_after_loading(self._model, self._model_config, self._device)
        if self._config.parallel_config.enable_eplb:
            self._balancer = EplbState(self._config.parallel_config, self._device)
            with mock.patch("vllm.config.utils.hash_config", return_value="model"):
                self._balancer.add_model(self._model, self._model_config)
            self._balancer.start_async_loop()
            self._first_placement = self._placement.clone()
        self._old_state = self._model.state_dict()
        self._inputs = [each.to(self._device) for each in self._new_inputs()]
        self._forward()
        self._graph = torch.cuda.CUDAGraph()
        if self._device.type == "cpu":
            self._outputs = self._graph.capture(self._forward)
        else:
            with torch.cuda.graph(self._graph):
                self._outputs = self._forward()

    def _stop_balancing(self):
        if self._balancer:
            self._balancer.stop_async_loop()

    @property
    def _placement(self):
        (state,) = self._balancer.model_states.values()
        return state.physical_to_logical_map

    @property
    def _has_moved(self):
        return self._balancer and not torch.equal(self._placement, self._first_placement)

    def _restore(self, write):
        shown = {name: each.detach().clone() for name, each in self._model.named_parameters()}
        if self._has_moved:
            with pytest.raises(UnsupportedError, match="EPLB has moved them"):
                write(shown)
            return "copy refused"
        numbers = self._numbers
        self.refit()
        self.run()
        self._numbers = numbers
        return write(shown)

    def _reload(self, tensors, is_checkpoint_format=True):
        with mock.patch.object(self._config, "model_config", self._model_config):
            reload_weights(self._config, self._model, tensors, None, is_checkpoint_format)

    def _generator(self, offset=0):
        return problems.generator(self._random.randrange(2**31) + offset)

    def _draw(self):
        return torch.randint(_POOL, (LAYERS, EXPERTS, 2), generator=self._generator())

    def _checkpoint(self):
        places = torch.ones_like(self._numbers).nonzero().tolist()
        sides = (self._pool.tensors(*each, int(self._numbers[tuple(each)])) for each in places)
        return [each for side in sides for each in side]

    def _sizes(self):
        return [16, 11][: self._config.parallel_config.data_parallel_size]

    def _new_inputs(self):
        count, generator = self._sizes()[self._rank], self._generator(self._rank)
        x = torch.randn(count, HIDDEN, generator=generator).bfloat16()
        logits = torch.randn(count, EXPERTS, generator=generator)
        return x, logits, torch.randint(VOCABULARY, (count,), generator=generator).int()

    def _batch(self):
        inputs = self._new_inputs()
        for static, values in zip(self._inputs, inputs, strict=True):
            static.copy_(values)
        return inputs

    def _forward(self):
        sizes = torch.tensor(self._sizes(), dtype=torch.int32)
        with set_forward_context(None, self._config, self._sizes()[self._rank], sizes):
            return self._model(*self._inputs)
