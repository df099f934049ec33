import copy
import gc
import shutil
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fi_compat as fc
from fi_compat.integrations import transformers as integration
from fi_compat.integrations.transformers import modules
from fi_compat.numerics import fp8
from tests.support import oracle, problems, tiny_models
from tests.support.tiny_models import EXPERTS, HIDDEN

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TOKENS = torch.arange(3, 15).view(2, 6)
X = problems.activations(8, HIDDEN)
IDS = torch.stack([torch.arange(8), torch.arange(8) * 3 % 8 + 1], 1)  # 8 is another rank's.
MIX = torch.rand(8, 2, generator=problems.generator(0)) + 0.1


@pytest.fixture(autouse=True)
def _registered():
    integration.register()
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny_models.build("qwen3_moe", mlp_only_layers=[0]).save_pretrained(path)
    return path


def load(folder, implementation="fi_compat", **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation=implementation, **options
    )


def experts(model):
    return tiny_models.blocks(model)[1].experts


def run(model):
    return experts(model)(*(each.to(model.device) for each in (X, IDS, MIX))).cpu()


def expected(model):
    matrices = experts(model).gate_up_proj, experts(model).down_proj
    return oracle.experts(X, *(each.float().cpu() for each in matrices), IDS, MIX)


def assert_same_files(first, second):
    first, second = (load_file(each / "model.safetensors") for each in (first, second))
    assert first.keys() == second.keys()
    for name, tensor in first.items():
        assert tensor.dtype == second[name].dtype
        assert torch.equal(tensor.view(torch.uint8), second[name].view(torch.uint8)), name


@pytest.mark.filterwarnings("error::fi_compat.FiCompatWarning")
@pytest.mark.parametrize("device", DEVICES)
def test_a_float_model_runs_in_fp8_and_saves_what_was_loaded(device, folder, tmp_path):
    model, plain = load(folder, device_map=device), load(folder, "eager")
    if device == "cuda" or not torch.cuda.is_available():
        assert list(integration.plans(model)) == ["model.layers.1.mlp.experts"]
    oracle.assert_right(run(model), expected(plain))
    plain(TOKENS)
    assert not integration.plans(plain)
    (plan,) = integration.plans(model).values()
    assert (plan.backend == "reference") == (device == "cpu")
    assert model.generate(TOKENS.to(device), min_new_tokens=2, max_new_tokens=2).shape == (2, 8)

    before = run(model)
    model.save_pretrained(tmp_path)
    assert_same_files(folder, tmp_path)
    assert "fi_compat" not in (tmp_path / "config.json").read_text()
    assert torch.equal(run(model), before)


@pytest.mark.parametrize("device", DEVICES)
def test_the_float_weights_are_freed(device, folder):
    model = load(folder, "eager", device_map=device)
    storages = [weakref.ref(each.untyped_storage()) for each in experts(model).parameters()]
    assert all(each() is not None for each in storages)
    model.set_experts_implementation("fi_compat")
    run(model)
    gc.collect()
    assert [each() for each in storages] == [None, None]


def assert_same_floats(model, plain):
    for name, tensor in experts(plain).named_parameters():
        assert torch.equal(experts(model).get_parameter(name), tensor), name


@pytest.mark.parametrize("way", ["changed before", "updated after", "built here", "pickled file"])
def test_floats_that_no_checkpoint_gives_back_are_saved_exactly(way, folder, tmp_path):
    plain = load(folder, "eager")
    experts(plain).down_proj[3, 5] *= -1
    if way == "changed before":
        model = load(folder, "eager")
        experts(model).down_proj[3, 5] *= -1
        model.set_experts_implementation("fi_compat")
    elif way == "updated after":
        model = load(folder)
        run(model)
        model.load_state_dict(plain.state_dict())
    elif way == "built here":
        model = copy.deepcopy(plain)
        model.set_experts_implementation("fi_compat")
    else:
        plain.config.save_pretrained(tmp_path)
        torch.save(plain.state_dict(), tmp_path / "pytorch_model.bin")
        model = load(tmp_path)
    oracle.assert_right(run(model), expected(plain))
    model.save_pretrained(tmp_path / "saved")
    assert_same_floats(load(tmp_path / "saved", "eager"), plain)
    model.set_experts_implementation("eager")
    model(TOKENS)
    assert_same_floats(model, plain)


def floats_on_the_host(model):
    return sum(len(each._kept) for each in experts(model).fi_compat._originals())


def test_only_what_the_checkpoint_lacks_stays_on_the_host(folder, tmp_path):
    repository = tmp_path / "models--our--model"
    shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
    model = load("our/model", cache_dir=tmp_path, revision="a" * 40, local_files_only=True)
    run(model)
    assert floats_on_the_host(model) == 0
    assert_same_floats(model, load(folder, "eager"))
    experts(model).down_proj[3] *= 2
    run(model)
    assert floats_on_the_host(model) == 1
    integration.discard_floats(model)
    experts(model).down_proj[4] *= 2
    run(model)
    assert floats_on_the_host(model) == 0


@pytest.mark.parametrize("format", ["block", "per-tensor", "per-channel", "mxfp8"])
def test_rounded_values_stand_for_lost_floats_only_on_request(format, folder, tmp_path):
    integration.register(format=format)
    source = shutil.copytree(folder, tmp_path / "source")
    model = load(source)
    before = run(model)
    source.rename(tmp_path / "moved")
    with pytest.raises(fc.FiCompatError, match="no longer has the floats"):
        model.save_pretrained(tmp_path / "saved")
    assert not list(tmp_path.glob("saved/*.safetensors"))
    model.set_experts_implementation("eager")
    with pytest.raises(fc.FiCompatError, match="Put that checkpoint back"):
        run(model)
    model.set_experts_implementation("fi_compat")
    assert torch.equal(run(model), before)

    (tmp_path / "moved").rename(source)
    assert_same_floats(model, load(folder, "eager"))
    shutil.rmtree(source)
    integration.discard_floats(model)
    model.save_pretrained(tmp_path / "saved")
    assert oracle.relative_errors(expected(load(tmp_path / "saved", "eager")), before)[1] < 0.01


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "settings",
    [{}, {"scale_fmt": "ue8m0"}, {"weight_block_size": None, "activation_scheme": "static"}],
)
def test_fp8_experts_are_held_once_and_saved_unchanged(settings, device, folder, tmp_path):
    model = load(folder, "eager")
    wanted = expected(model)
    tiny_models.to_fp8(model, **settings).to(device)
    model.save_pretrained(tmp_path / "before", save_original_format=False)
    storage = weakref.ref(experts(model).gate_up_proj.untyped_storage())
    model.set_experts_implementation("fi_compat")
    oracle.assert_right(run(model), wanted)
    assert storage() is None
    model.save_pretrained(tmp_path / "after", save_original_format=False)
    assert_same_files(tmp_path / "before", tmp_path / "after")


@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers dequantises for want of a GPU")
def test_experts_whose_scales_transformers_dropped_are_refused(folder, tmp_path):
    tiny_models.to_fp8(load(folder, "eager")).save_pretrained(tmp_path, save_original_format=False)
    assert experts(load(tmp_path, "eager")).down_proj.max() == 448
    with pytest.raises(fc.FiCompatError, match="without their scales"):
        load(tmp_path)


@pytest.fixture
def _fp8_anywhere(device, monkeypatch):
    if device == "cpu":  # Or transformers would dequantise or refuse, for want of a GPU.
        quantizer = transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING["fp8"]
        monkeypatch.setattr(quantizer, "validate_environment", lambda *args, **kwargs: None)


@pytest.mark.usefixtures("_fp8_anywhere")
@pytest.mark.parametrize(
    ("device", "settings"),
    [
        ("cpu", {}),
        ("cpu", {"weight_block_size": (1, 32), "scale_fmt": "ue8m0"}),
        pytest.param("cuda", {}, marks=pytest.mark.gpu),
    ],
)
def test_experts_that_transformers_quantises_while_reading(device, settings, folder):
    scheme = transformers.FineGrainedFP8Config(**settings)
    model = load(folder, quantization_config=scheme, device_map=device)
    assert type(experts(model)).__name__ == "FP8Experts"
    stored, floats = experts(model).state_dict(), experts(load(folder, "eager")).state_dict()
    dequantized = []
    for name, original in floats.items():
        values, scales = stored[name].cpu(), stored[f"{name}_scale_inv"].cpu()
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
        dequantized.append(torch.stack([*map(fp8.dequantize, values, scales.float())]))
        assert (dequantized[-1] - original).norm() < 2**-4 * original.norm()  # Half an FP8 step.
    oracle.assert_right(run(model), oracle.experts(X, *dequantized, IDS, MIX))


@pytest.mark.usefixtures("_fp8_anywhere")
@pytest.mark.parametrize("device", DEVICES)
def test_an_fp8_checkpoint_loads_runs_and_saves(device, folder, tmp_path):
    plain = load(folder, "eager")
    wanted = expected(plain)
    tiny_models.to_fp8(plain).config.save_pretrained(tmp_path)
    stored = load_file(folder / "model.safetensors")
    for name in [name for name in stored if ".experts." in name]:
        stored[name], stored[f"{name}_scale_inv"] = fp8.quantize(stored[name], 128, 128)
    save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    model = load(tmp_path, device_map=device)
    oracle.assert_right(run(model), wanted)
    assert integration.plans(model)
    assert model(TOKENS.to(device)).logits.isfinite().all()
    assert type(experts(model)).__name__ == "FP8Experts"

    model.save_pretrained(tmp_path / "ours")
    load(tmp_path, "eager", device_map=device).save_pretrained(tmp_path / "plain")
    assert_same_files(tmp_path / "plain", tmp_path / "ours")
    # transformers 5.17 cannot read its own save of FP8 experts, unless they stay fused.
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert torch.equal(run(load(tmp_path / "fused", device_map=device)), run(model))


@pytest.mark.parametrize("device", DEVICES)
def test_moving_copying_reloading_and_switching_back(device, folder):
    model, plain = load(folder), load(folder, "eager")
    with torch.inference_mode():
        run(model)
    oracle.assert_right(run(model.to(device, torch.float32)), expected(plain))
    assert torch.equal(run(copy.deepcopy(model)), run(model))
    assert model(TOKENS.to(device)).logits.dtype == torch.float32

    model.set_experts_implementation("eager")
    model(TOKENS.to(device))
    assert torch.equal(experts(model).down_proj.cpu(), experts(plain).down_proj.float())
    assert not integration.plans(model)

    model.set_experts_implementation("fi_compat")
    run(model)
    experts(plain).down_proj.neg_()
    model.load_state_dict(plain.state_dict())
    oracle.assert_right(run(model), expected(plain))


def pair(folder, settings, device):
    """A model with fi_compat, and a plain one with other experts."""
    model, plain = load(folder, "eager"), load(folder, "eager")
    for tensor in experts(plain).parameters():
        tensor.copy_(2 * tensor.roll(1, 0))
    wanted = expected(plain)
    if settings is not None:
        model, plain = (tiny_models.to_fp8(each, **settings) for each in (model, plain))
    model.to(device).set_experts_implementation("fi_compat")
    return model, plain, wanted


@pytest.mark.filterwarnings("error::fi_compat.FiCompatWarning")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "settings",
    [None, {"scale_fmt": "ue8m0"}, {"weight_block_size": None, "activation_scheme": "static"}],
)
@pytest.mark.parametrize(
    "way", ["state_dict", "named_parameters", "held before", "by expert", "load", "assign", "set"]
)
def test_an_update_reaches_the_experts(way, settings, device, folder):
    model, plain, wanted = pair(folder, settings, device)
    held = dict(model.named_parameters())
    assert not oracle.is_right(run(model), wanted)
    assert model.num_parameters() == plain.num_parameters()
    new = {name: each.to(device) for name, each in plain.state_dict().items()}
    if way in ("load", "assign"):
        model.load_state_dict(new, assign=way == "assign")
    elif way == "set":
        for name, tensor in experts(plain).state_dict().items():
            setattr(experts(model), name, torch.nn.Parameter(tensor.to(device), False))
    elif way == "by expert":
        for name, tensor in experts(plain).named_parameters():
            for expert, values in enumerate(tensor):
                experts(model).get_parameter(name).data[expert] = values
    else:
        for name, tensor in (held if way == "held before" else dict(getattr(model, way)())).items():
            tensor.data.copy_(new[name])
    for name, saved in experts(model).state_dict().items():
        given = experts(plain).get_parameter(name)
        assert torch.equal(saved.cpu().view(torch.uint8), given.view(torch.uint8)), name
    oracle.assert_right(run(model), wanted)
    assert integration.plans(model)


def test_part_of_a_float_expert_can_be_changed_and_nan_is_refused(folder):
    model, plain = load(folder), load(folder, "eager")
    for each in (model, plain):
        experts(each).gate_up_proj[2:5, :64] *= -3
    with pytest.raises(fc.InputError, match="nan"):
        experts(model).down_proj[3, 0, 0] = torch.nan
    oracle.assert_right(run(model), expected(plain))


def test_a_copy_is_updated_alone_and_a_stale_state_dict_says_so(folder):
    model, plain = load(folder), load(folder, "eager")
    twin, state = copy.deepcopy(model), experts(model).state_dict()
    experts(twin).down_proj.neg_()
    oracle.assert_right(run(twin), -expected(plain))
    oracle.assert_right(run(model), expected(plain))
    model.set_experts_implementation("eager")
    model(TOKENS)
    with pytest.raises(fc.FiCompatError, match="Take the state dict again"):
        state["down_proj"].zero_()


@pytest.mark.parametrize("device", DEVICES)
def test_a_converted_module_compiles_into_one_graph_that_follows_updates(device, folder):
    model, plain, wanted = pair(folder, None, device)
    inputs, before = [each.to(device) for each in (X, IDS, MIX)], run(model)
    torch._dynamo.reset()
    compiled = torch.compile(experts(model), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs).cpu(), before)
    model.load_state_dict(plain.state_dict())
    oracle.assert_right(compiled(*inputs).cpu(), wanted)


def test_gradients_are_refused(folder):
    model = load(folder)
    with torch.enable_grad():
        with pytest.raises(fc.FiCompatError, match="computes no gradients"):
            model(TOKENS)
        assert not model.requires_grad_(False)(TOKENS).logits.requires_grad
        with pytest.raises(fc.FiCompatError, match="computes no gradients"):
            model.train()(TOKENS)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", ["deepseek_v4", "gemma4_text", "minimax_m3_vl_text"])
def test_clamps_and_geglu_follow_the_module(model_type, device):
    model = tiny_models.build(model_type).to(device)
    ours = IDS % EXPERTS
    inputs = [each.to(device) for each in (X, ours, MIX)]
    model.set_experts_implementation("eager")
    wanted = experts(model)(*inputs).cpu()
    model.set_experts_implementation("fi_compat")
    oracle.assert_right(experts(model)(*inputs).cpu(), wanted)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", ["block", "per-tensor"])
def test_a_cap_after_silu_follows_the_module(format, device):
    integration.register(format=format)
    model = tiny_models.build("bailing_hybrid", expert_swiglu_limit_list=[0, 0.75]).to(device)
    inputs = [each.to(device) for each in (X, IDS % EXPERTS, MIX)]
    model.set_experts_implementation("eager")
    wanted = experts(model)(*inputs).cpu()
    model.set_experts_implementation("fi_compat")
    oracle.assert_right(experts(model)(*inputs).cpu(), wanted)
    experts(model).gate_up_proj.copy_(experts(model).gate_up_proj.flip(0))
    updated = experts(model)(*inputs).cpu()
    model.set_experts_implementation("eager")
    oracle.assert_right(updated, experts(model)(*inputs).cpu())


@pytest.mark.parametrize("limit", [4, 7, 16])
def test_a_high_cap_is_not_taken_for_the_one_before_silu(limit):
    model = tiny_models.build("bailing_hybrid", expert_swiglu_limit_list=[0, limit])
    assert modules.weights_of(experts(model), None).activation == fc.SwiGLUStep(limit)


def test_another_activation_is_refused_at_load(folder):
    with pytest.raises(fc.FiCompatError, match=r"layers.1.mlp.experts: its activation \(GELU"):
        load(folder, hidden_act="gelu")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("block_size", (64, 64), r"weight_block_size is \[64, 64\]"),
        ("is_concatenated", False, "is_concatenated is False"),
        ("down_proj_bias", torch.nn.Parameter(torch.ones(EXPERTS, HIDDEN)), "has down_proj_bias"),
        ("down_proj", torch.nn.Parameter(torch.ones(1, dtype=torch.int8), False), "torch.int8"),
        ("down_proj", torch.nn.Parameter(torch.ones(1)), "or floats without"),
        ("down_proj", torch.nn.Parameter(torch.ones(1, device="meta")), "offloaded"),
    ],
)
def test_other_experts_are_refused_and_left_as_they_were(name, value, message, folder):
    model = tiny_models.to_fp8(load(folder, "eager"))
    setattr(experts(model), name, value)
    model.set_experts_implementation("fi_compat")
    before = dict(model.named_parameters())
    with pytest.raises(fc.FiCompatError, match=message):
        run(model)
    assert dict(model.named_parameters()).keys() == before.keys()


def test_a_model_that_would_ignore_the_option_is_refused(tmp_path):
    tiny_models.build("llama4_text").save_pretrained(tmp_path)
    with pytest.raises(fc.FiCompatError, match="fi_compat would never run"):
        load(tmp_path)
