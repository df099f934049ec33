"""A server's life, drawn from a seed: prepare, call, update, move experts, capture and replay.

On a CPU there are no CUDA graphs. There a capture keeps what a graph would: the executor and the
very tensors of one launch. A replay runs those again, with none of the code that led to them.
"""

import contextlib
import random
from unittest import mock

import torch

import fi_compat as fc
from fi_compat import fused_moe
from fi_compat.layer.executor import Executor
from tests.support import cases, oracle, problems
from tests.support.flashinfer_calls import call_for
from tests.support.oracle import Rule

EXPERTS, LOCAL = 32, 16
RULES = (Rule("DeepSeekV3", 4, (8, 4), 2.5), Rule("Renormalize", 4))
TOKENS = (1, 5, 40, 240)
STEPS = ("prepare", "move", "replan", *["call", "update", "capture"] * 2, *["replay"] * 4)
_BATCH = ("routing_logits", "hidden_states", "hidden_states_scale")


class World:
    """What the server ought to compute just now."""

    def __init__(self, seed, format, device):
        self.draw, self.device = random.Random(seed), device
        self.case = cases.SMALL.but(rule=RULES[seed % 2], format=format, hidden=512, inner=256)
        self.places = None
        self.new_values()

    def generator(self):
        return problems.generator(self.draw.getrandbits(31))

    def new_values(self):
        case, random = self.case, self.generator()
        pool = problems.experts(EXPERTS, case.hidden, case.inner, case.format, self.device)
        self.stored = pool.picked(torch.randperm(EXPERTS, generator=random)[:LOCAL])
        gate_up = self.stored.tensors[0].view(torch.uint8)
        match self.draw.choice(["live", "live", "dead expert", "dead block", "zeros"]):
            case "dead expert":
                gate_up[self.draw.randrange(4) :: 4] = 0
            case "dead block":
                gate_up[::2, 128:256] = 0
            case "zeros":
                gate_up.zero_()
        centre, spread = self.draw.choice([(0, 0), (0, 0.1), (0.8, 0.03), (7, 0.07)])
        bias = (centre + spread * torch.randn(EXPERTS, generator=random)).to(self.device)
        self.bias = bias if case.rule.biased else None

    def move(self):
        """Experts change places. Under a map, some places are spare and some serve two ids."""
        self.stored = self.stored.picked(torch.randperm(LOCAL, generator=self.generator()))
        if self.places is not None:
            self.new_places()

    def new_places(self):
        places = torch.randint(-LOCAL // 2, LOCAL, (EXPERTS,), generator=self.generator())
        self.places = places.clamp_min(-1).to(self.device)

    def batch(self, tokens):
        seed, rule = self.draw.getrandbits(31), self.case.rule
        x = problems.activations(tokens, self.case.hidden, self.device, seed)
        logits = problems.logits_for(rule, tokens, EXPERTS, self.bias, self.device, seed)
        # Up to 0.6.7 their type decides who routes, so one layer goes both ways.
        return x, logits.bfloat16() if seed % 2 else logits


class Prepared:
    """`prepare` and `fp8_moe`. The tensors that it was given are spoiled straight afterwards."""

    def __init__(self, world, **options):
        self.world = world
        world.places = None
        if world.draw.random() < 0.6:
            world.new_places()
        with self.lent() as (weights, router, expert_map):
            self.start(weights, router, expert_map=expert_map, **options)

    @contextlib.contextmanager
    def lent(self):
        world = self.world
        stored = world.stored.picked(torch.arange(LOCAL))
        bias, places = (
            None if each is None else each.clone() for each in (world.bias, world.places)
        )
        yield (
            stored.weights(num_experts=EXPERTS),
            problems.router_for(world.case.rule, bias),
            places,
        )
        for tensor in (*stored.tensors, *stored.static.values(), bias, places):
            if tensor is not None:
                tensor.zero_()

    def start(self, *arguments, **options):
        self.layer = fc.prepare(*arguments, **options)

    def update(self):
        with self.lent() as (weights, router, expert_map):
            self.layer.update(weights, router, expert_map=expert_map)

    def inputs(self, tokens):
        world = self.world
        x, logits = world.batch(tokens)
        weights, ids, _ = oracle.route(world.case.rule, logits, world.bias)
        ids = ids if world.places is None else world.places[ids]
        rounding = world.stored.rounding if self.layer.plan.backend == "trtllm" else None
        expected = oracle.experts(x, *world.stored.dense, ids, weights, rounding=rounding)
        return {"x": x, "router_logits": logits}, expected

    def call(self, inputs):
        return fc.fp8_moe(layer=self.layer, **inputs)


class Module(Prepared):
    """`Experts`, updated in each of the ways that loaders and trainers have."""

    def start(self, *arguments, **options):
        self.layer = fc.Experts(*arguments, **options)

    def update(self):
        way = self.world.draw.choice(["update", "load", "state", "parameters", "by expert"])
        if way == "update":
            return super().update()
        with self.lent() as (weights, _, expert_map):
            new = vars(weights) | {"router_bias": self.world.bias, "expert_map": expert_map}
            held = dict([*self.layer.named_parameters(), *self.layer.named_buffers()])
            if way == "load":
                self.layer.load_state_dict({name: new[name] for name in held})
            for name, tensor in (self.layer.state_dict() if way == "state" else held).items():
                if way == "by expert" and name in ("gate_up", "down"):
                    for start in range(0, LOCAL, 6):
                        tensor[start : start + 6] = new[name][start : start + 6]
                elif way != "load":
                    tensor.data.copy_(new[name])
        saved = self.layer.state_dict()["gate_up"].view(torch.uint8)
        assert torch.equal(saved.cpu(), self.world.stored.tensors[0].view(torch.uint8).cpu())

    def call(self, inputs):
        return self.layer(**inputs)


class DropIn:
    """FlashInfer's signatures, on weights that change as in an engine's reload."""

    def __init__(self, world, **options):
        self.world, self.layout = world, world.draw.choice(["plain", "shuffled blocked"])
        world.places = None
        call = self.spelled(1)
        self.function = getattr(fused_moe, call.name)
        self.held = {
            name: each.clone() if torch.is_tensor(each) else each
            for name, each in call.arguments.items()
            if name not in _BATCH
        }

    def spelled(self, tokens):
        world = self.world
        x, logits = world.batch(tokens)
        case = world.case.but(share=(0, LOCAL))
        return call_for(case, world.device, self.layout, logits, world.bias, world.stored, x)

    def update(self):
        for name, new in self.spelled(1).arguments.items():
            if torch.is_tensor(self.held.get(name)):
                self.held[name].data.copy_(new)

    def inputs(self, tokens):
        call = self.spelled(tokens)
        call.rounds = self.world.rounds
        inputs = {name: call.arguments[name] for name in _BATCH if name in call.arguments}
        return inputs, call.expected

    def call(self, inputs):
        result = self.function(**self.held, **inputs)
        return result[0] if isinstance(result, list) else result


APIS = {"prepare": Prepared, "module": Module, "drop-in": DropIn}


def captured(server, tokens):
    """Return a function that replays one call on other inputs."""
    inputs, _ = server.inputs(tokens)
    if server.world.device == "cuda":
        server.call(inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = server.call(inputs)

        def again():
            graph.replay()
            return out
    else:
        name = next(name for name in inputs if "logits" in name)
        # Strides rule out the shortcut.
        inputs[name] = inputs[name].repeat_interleave(2, 1)[:, ::2]
        with mock.patch.object(
            Executor, "launch", autospec=True, side_effect=Executor.launch
        ) as spy:
            server.call(inputs)

        def again():
            return Executor.launch(*spy.call_args.args)

    def replay():
        fresh, expected = server.inputs(tokens)
        for name, tensor in inputs.items():
            tensor.copy_(fresh[name])
        return again(), expected

    return replay


def live(api, seed, format, device, steps=24, **options):
    """Return how many rows were judged, having found none wrong."""
    world, history, rows = World(seed, format, device), [], 0
    world.rounds = options.get("backend") not in ("reference", "triton")
    server, graphs = APIS[api](world, **options), []
    allowed = 0.25 if format == "nvfp4" else 0.15
    # Every life ends with graphs that are older than its weights.
    for step in [*world.draw.choices(STEPS, k=steps), "capture", "update", "replay", "call"]:
        history.append(step)
        results = []
        if step == "prepare":
            server, graphs = APIS[api](world, **options), []
        elif step in ("update", "move"):
            world.new_values() if step == "update" else world.move()
            server.update()
        elif step == "replan":
            fused_moe.replan()
        elif step == "capture":
            graphs.append(captured(server, world.draw.choice(TOKENS)))
        elif step == "replay":
            results = [replay() for replay in graphs[-3:]]
        else:
            inputs, expected = server.inputs(world.draw.choice(TOKENS))
            results = [(server.call(inputs), expected)]
        for got, expected in results:
            worst = oracle.relative_errors(got, expected)[1]
            assert worst <= allowed, f"a row is off by {worst:.2g} after {', '.join(history)}"
            rows += len(got)
    return rows
