"""transformers' expert parallelism: parameters are DTensors, and ids arrive already local."""

from typing import TYPE_CHECKING, NamedTuple, cast

from torch import Tensor, nn

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor


class ExpertMesh(NamedTuple):
    """The experts lie evenly across the ranks of a mesh."""

    mesh: "DeviceMesh"

    def whole(self, mine: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor, Shard

        return DTensor.from_local(mine, self.mesh, [Shard(0)], run_check=False)


def of(module: nn.Module) -> ExpertMesh | None:
    down = module.get_parameter("down_proj")
    if not hasattr(down, "placements") or not getattr(module, "_is_expert_parallel", False):
        return None
    shared = cast("DTensor", down)
    by_expert = shared.device_mesh.ndim == 1 and shared.placements[0].is_shard(0)
    return ExpertMesh(shared.device_mesh) if by_expert else None


def local(module: nn.Module, name: str) -> Tensor:
    """Return this rank's part of a parameter."""
    tensor = module.get_parameter(name).detach()
    return cast("DTensor", tensor).to_local() if hasattr(tensor, "placements") else tensor
