"""The tensors through which vLLM's parameters tell our backend that they are being used."""

import copy
import io
import pickle
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (It registers the backend.)

from fi_compat.integrations.vllm.backend import watching


@pytest.fixture
def owner():
    return mock.Mock()


@pytest.fixture
def layer(owner):
    layer = nn.Linear(3, 2, bias=False).requires_grad_(False)
    watching.watch(layer.weight, owner)
    return layer


USES = {
    "copy": lambda t: t.copy_(torch.ones(2, 3)),
    "item": lambda t: t.__setitem__(0, 1.0),
    "out": lambda t: torch.add(torch.ones(2, 3), 1, out=t),
    "list": lambda t: torch._foreach_zero_([t]),
    "operator": lambda t: torch.ops.aten.zero_(t),
    "source": lambda t: torch.empty(2, 3).copy_(t),
    "address": lambda t: t.data_ptr(),
    "strides": lambda t: t.stride(),
    "numpy": lambda t: t.numpy(),
    "save": lambda t: torch.save(t, io.BytesIO()),
}


@pytest.mark.parametrize("use", USES)
def test_a_use_is_told_also_through_an_old_view(layer, owner, use):
    views = layer.weight, layer.weight.data, layer.state_dict()["weight"], layer.weight.T.T
    for view in views:
        owner.reset_mock()
        USES[use](view)
        assert owner.lend.called


def test_so_is_a_collective(layer, owner):
    distributed.init_process_group("fake", store=distributed.HashStore(), rank=1, world_size=2)
    try:
        distributed.broadcast(layer.weight.data, 0)
    finally:
        distributed.destroy_process_group()
    assert owner.lend.called


def test_what_is_asked_of_sleeping_weights_is_not(layer, owner):
    for each in (*layer.parameters(), *layer.state_dict().values(), layer.weight.data):
        assert (each.shape, each.dtype, each.is_cpu) == ((2, 3), torch.float32, True)
        assert each.untyped_storage().nbytes() == each.numel() * each.element_size()
    assert not owner.mock_calls


def test_a_copy_can_be_refused_before_it_writes(layer, owner):
    before = layer.weight.clone()
    owner.before_a_copy.side_effect = PermissionError
    with pytest.raises(PermissionError):
        layer.weight.data[0].copy_(torch.zeros(3))
    layer.weight.data.copy_(layer.weight)  # As a layerwise reload ends.
    assert torch.equal(layer.weight, before)


def test_copies_and_results_have_no_owner(layer, owner):
    weight = layer.weight
    made = weight + 0, weight.clone(), copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))
    assert all(torch.equal(each, weight) for each in made)
    owner.reset_mock()
    for each in made:
        each.zero_()
    assert not owner.mock_calls
    assert weight.any()
