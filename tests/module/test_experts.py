"""`Experts` as PyTorch's users treat any module."""

import copy
import gc
import io
import weakref
from contextlib import nullcontext
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import distributed, nn

import fi_compat as fc
from fi_compat.backends.registry import REFERENCE
from fi_compat.layer import self_check
from tests.support import oracle, problems

RULE = oracle.Rule("DeepSeekV3", 2)
STORED = problems.experts(4, 128, 128)
OTHER = STORED.picked(torch.tensor([2, 3, 1, 0]))
BIAS, PLACES = torch.tensor([0.0, 0.1, -0.1, 0.05]), torch.tensor([1, 0, 3, 2])
X, LOGITS = problems.activations(16, 128), problems.logits_for(RULE, 16, 4, BIAS)
NAMES = ("gate_up", "gate_up_scale", "down", "down_scale")
SAMPLE = Path(__file__).with_name("samples") / "experts_state_1.safetensors"


@pytest.fixture(autouse=True, params=["sharing", "copying"])
def _both_kinds_of_state_dict(request, monkeypatch):
    """A backend that repacks gives copies. The rig has the real one."""
    monkeypatch.setattr(REFERENCE, "repacks", request.param == "copying")


def build(stored=STORED, device="cpu", **options):
    weights = type(stored.weights())(*(each.to(device) for each in stored.tensors), **stored.static)
    router = fc.SigmoidRouter(2, BIAS.to(device))
    return fc.Experts(weights, router, expert_map=PLACES.to(device), **options)


def assert_runs(module, stored, bias=BIAS, device="cpu"):
    weights, ids, _ = oracle.route(RULE, LOGITS, bias)
    got = module(X.to(device), router_logits=LOGITS.to(device)).cpu()
    oracle.assert_right(got, oracle.experts(X, *stored.dense, PLACES[ids], weights))


def state_of(stored):
    return dict(zip(NAMES, stored.tensors, strict=True), router_bias=BIAS, expert_map=PLACES)


def assert_same(first, second):
    assert first.keys() == second.keys()
    for name, tensor in first.items():
        assert (tensor.shape, tensor.dtype) == (second[name].shape, second[name].dtype)
        assert torch.equal(tensor.view(torch.uint8).cpu(), second[name].view(torch.uint8)), name


def test_the_state_is_the_checkpoint_s_and_survives_each_way_of_saving(tmp_path):
    module = build()
    assert_same(module.state_dict(), state_of(STORED))
    assert [name for name, _ in module.named_parameters()] == [*NAMES]
    torch.save(module.state_dict(), tmp_path / "torch")
    safetensors.torch.save_file(module.state_dict(), tmp_path / "safe")
    saved = torch.load(tmp_path / "torch"), safetensors.torch.load_file(tmp_path / "safe")
    saved += (copy.deepcopy(module.state_dict()),)
    module.load_state_dict(state_of(OTHER))
    for state in saved:
        assert {type(each) for each in state.values()} == {torch.Tensor}
        assert_same(state, state_of(STORED))


def test_a_state_dict_saved_by_the_first_release_with_one_loads():
    module, state = build(device="meta"), safetensors.torch.load_file(SAMPLE)
    module.load_state_dict(state)
    assert_same(module.state_dict(), state)
    assert_runs(module, problems.Experts("block", tuple(state[name] for name in NAMES), {}))


def by_view(tensor, new):
    for expert in range(4):
        for half, values in zip(tensor[expert].chunk(2), new[expert].chunk(2), strict=True):
            half.view(torch.uint8).copy_(values.view(torch.uint8))


def by_assignment(tensor, new):
    tensor.data = new


def by_index(tensor, new):
    tensor.view(torch.uint8)[torch.tensor([3, 1, 0, 2])] = new.view(torch.uint8)[[3, 1, 0, 2]]


def by_out(tensor, new):
    torch.add(new.view(torch.uint8), 0, out=tensor.detach().view(torch.uint8))


def by_list(tensor, new):
    torch._foreach_copy_(list(tensor.unbind()), list(new.unbind()))


def through_views_that_may_be_copies(tensor, new):
    tensor.to("cpu").contiguous().reshape(-1).copy_(new.reshape(-1))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("table", ["state_dict", "named_parameters"])
@pytest.mark.parametrize(
    "write", [by_view, by_assignment, by_index, by_out, by_list, through_views_that_may_be_copies]
)
def test_a_write_reaches_the_layer(write, table, mode):
    module = build()
    earlier = module.state_dict()
    with mode():
        tensors = dict(getattr(module, table)())
        for name in NAMES:
            is_whole = write is by_view and name == "down_scale"
            (torch.Tensor.copy_ if is_whole else write)(tensors[name], state_of(OTHER)[name])
    assert_runs(module, OTHER)
    assert_same(earlier, state_of(OTHER))  # As with any module, a state dict is no snapshot.


def test_arithmetic_in_place_and_assigned_tensors():
    module = build()
    module.down_scale.mul_(3)
    module.router_bias[1:] -= 9
    doubled = STORED.changed(lambda gate_up, scale, down, down_scale: down_scale.mul_(3))
    assert_runs(module, doubled, BIAS - 9 * (torch.arange(4) > 0))
    for name in NAMES:
        setattr(module, name, nn.Parameter(state_of(OTHER)[name], requires_grad=False))
    module.router_bias = BIAS
    assert_runs(module, OTHER)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"down": torch.zeros(4, 128, 128)}, "down has dtype torch.float32"),
        ({"down_scale": torch.ones(4, 2, 1)}, r"down_scale has shape \[4, 2, 1\]"),
        ({"down_scale": -torch.ones(4, 1, 1)}, "expected finite scales"),
        ({"expert_map": PLACES + 1}, r"expert_map\[2\] is 4"),
        ({"router_bias": BIAS.to("meta")}, "meta device"),
        ({"gate": BIAS}, r"Unexpected keys: \['gate'\]"),
    ],
)
def test_a_bad_load_changes_nothing(change, message):
    module = build()
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(state_of(OTHER) | change)
    with pytest.raises(fc.InputError, match="expected finite scales"):
        module.down_scale[2] = torch.nan
    assert_same(module.state_dict(), state_of(STORED))
    assert_runs(module, STORED)


class Tempered(fc.Router, nn.Module):
    def __init__(self):
        nn.Module.__init__(self)
        fc.Router.__init__(self, 2)
        self.register_buffer("heat", torch.ones(4))

    def select_experts(self, logits):
        return (logits * self.heat).softmax(-1).topk(2)


def nested(stored, heat=1.0):
    experts = fc.Experts(stored.weights(), Tempered())
    experts.router.heat.fill_(heat)
    return nn.Sequential(nn.ModuleDict({"experts": experts}))


def result_of(model):
    return model[0].experts(X, router_logits=LOGITS)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("down_scale", None),
        ("gate_up", None),
        ("down_scales", BIAS),
        ("down_scale", BIAS),
        ("router.heat", None),
        ("router.cold", BIAS),
        ("router.heat", BIAS[:2]),
    ],
)
def test_a_load_that_a_parent_refuses_changes_nothing(key, value, assign):
    model, state = nested(STORED), dict(nested(OTHER, 2.0).state_dict())
    before, state[f"0.experts.{key}"] = result_of(model), value
    state = {name: each for name, each in state.items() if each is not None}
    with pytest.raises(RuntimeError, match=f"0.experts.{key}.*left as they were"):
        model.load_state_dict(state, assign=assign)
    assert torch.equal(result_of(model), before)


def test_keys_with_another_prefix_get_the_parent_s_whole_report():
    state = {f"module.{name}": each for name, each in nested(OTHER).state_dict().items()}
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"module.0.experts.down"'):
        nested(STORED).load_state_dict(state)


@pytest.mark.parametrize("loader", ["load_state_dict", "its own walk"])
def test_a_parent_loads_shard_by_shard(loader):
    model, source = nested(STORED), nested(OTHER, 2.0)
    for key, value in source.state_dict().items():
        if loader == "load_state_dict":
            assert key not in model.load_state_dict({key: value}, strict=False).missing_keys
            continue
        for name, module in model.named_modules():  # Such loaders say strict, and drop the keys.
            module._load_from_state_dict({key: value}, name and f"{name}.", {}, True, [], [], [])
    assert torch.equal(result_of(model), result_of(source))


@pytest.mark.parametrize("wanted", [True, False])
def test_new_values_that_the_backend_suspects_are_self_checked(monkeypatch, wanted):
    def suspects(assessment, spec, tensors):
        return (tensors.second.scale.flatten() < 1e-7).nonzero().flatten().tolist()

    monkeypatch.setattr(REFERENCE, "is_reference", False)  # So that it is self-checked.
    monkeypatch.setattr(REFERENCE, "suspect_experts", suspects)
    module = build(self_check=wanted)
    monkeypatch.setattr(self_check, "run", lambda *_: self_check.Outcome("planted"))
    module.load_state_dict(state_of(OTHER))
    refused = pytest.raises(fc.UnsupportedError, match="planted") if wanted else nullcontext()
    with refused:
        module.load_state_dict({"down_scale": torch.full((4, 1, 1), 1e-8)}, strict=False)
    module.down_scale[1] = 1e-8
    module.down_scale[2] = 1.0
    with refused:
        module(X, router_logits=LOGITS)


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
def test_what_a_collective_writes_reaches_the_layer():
    module = build()
    distributed.scatter(module.router_bias, [-BIAS])
    distributed.scatter(module.state_dict()["down_scale"], [2 * STORED.tensors[3]])
    distributed.broadcast(module.gate_up_scale.data, 0)
    expected = build()
    expected.load_state_dict(
        state_of(STORED) | {"router_bias": -BIAS, "down_scale": 2 * STORED.tensors[3]}
    )
    assert torch.equal(module(X, router_logits=LOGITS), expected(X, router_logits=LOGITS))
    with pytest.raises(fc.UnsupportedError, match="Receive into a tensor of your own"):
        torch.ops.c10d.recv_([module.down_scale.data], distributed.group.WORLD.boxed(), 0, 0)


@pytest.mark.parametrize("way", ["assign", "to_empty", "in parts"])
def test_creation_on_the_meta_device(way):
    model = nn.ModuleDict({"experts": build(device="meta"), "gate": nn.Linear(2, 2, device="meta")})
    assert all(each.is_meta for each in model.state_dict().values())
    with pytest.raises(fc.UnsupportedError, match=r"no values yet for gate_up.*load_state_dict"):
        assert_runs(model["experts"], STORED)
    state = {f"experts.{name}": each for name, each in state_of(OTHER).items()}
    state |= {"gate.weight": torch.ones(2, 2), "gate.bias": torch.ones(2)}
    if way == "in parts":
        for key, tensor in state.items():
            missing, unexpected = model.load_state_dict({key: tensor}, strict=False, assign=True)
            assert (set(missing), unexpected) == (state.keys() - {key}, [])
    else:
        model = model.to_empty(device="cpu") if way == "to_empty" else model
        model.load_state_dict(state, assign=way == "assign")
    assert_runs(model["experts"], OTHER)
    assert not any(each.is_meta for each in model.parameters())


@pytest.mark.parametrize("format", ["static", "per-tensor", "per-channel", "mxfp8", "nvfp4"])
def test_every_format_s_state_loads_into_an_empty_module(format):
    weights = problems.experts(4, 128, 128, format).weights()
    module = fc.Experts(weights, fc.SoftmaxRouter(2))
    empty = copy.deepcopy(module).to("meta").to_empty(device="cpu")
    assert not empty(X, router_logits=LOGITS).any()
    empty.load_state_dict(module.state_dict())
    assert torch.equal(empty(X, router_logits=LOGITS), module(X, router_logits=LOGITS))


def test_casts_change_nothing_and_copies_are_their_own():
    module, saved = build().half().to(torch.float64), io.BytesIO()
    torch.save(module, saved)
    saved.seek(0)
    for twin in (copy.deepcopy(module), torch.load(saved, weights_only=False)):
        assert_runs(twin, STORED)
        for name in NAMES:
            getattr(twin, name).copy_(state_of(OTHER)[name])
        twin.router_bias.neg_()
        assert_runs(twin, OTHER, -BIAS)
    assert_same(module.state_dict(), state_of(STORED))


def test_there_is_one_copy_and_it_goes_with_the_module():
    def held():
        tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
        storages = (each.untyped_storage() for each in tensors if each.is_cpu)
        return {each.data_ptr(): each for each in storages if each.nbytes() >= 2**16}

    before = held()
    module = build()
    new = [each for address, each in held().items() if address not in before]
    assert sum(each.nbytes() for each in new) == STORED.tensors[0].nbytes + STORED.tensors[2].nbytes
    new = [*map(weakref.ref, new)]
    del module
    assert [each() for each in new] == [None, None]


def test_it_compiles_into_one_graph_that_follows_updates():
    torch._dynamo.reset()
    module = build()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_runs(compiled, STORED)
    module.load_state_dict(state_of(OTHER))
    assert_runs(compiled, OTHER)


def test_a_gpu_backend_on_a_cpu_is_refused_only_when_it_is_called():
    module = build(backend="triton")
    assert_same(module.state_dict(), state_of(STORED))
    with pytest.raises(fc.UnsupportedError, match="this is a CPU"):
        assert_runs(module, STORED)
    with pytest.raises(fc.InputError, match="Did you mean 'triton'"):
        build(device="meta", backend="tritn")


@pytest.mark.gpu
def test_it_plans_again_on_each_device_and_holds_one_copy_there():
    module = build()
    assert_runs(copy.deepcopy(module).cuda(), STORED, device="cuda")
    before = torch.cuda.memory_allocated()
    assert module.cuda().plan.backend == "triton"
    size = sum(each.nbytes for each in STORED.tensors)
    assert size <= torch.cuda.memory_allocated() - before < 1.1 * size
    module.load_state_dict(state_of(OTHER))
    assert_runs(module, OTHER, device="cuda")
    assert module.cpu().plan.backend == "reference"
    assert_runs(module, OTHER)
