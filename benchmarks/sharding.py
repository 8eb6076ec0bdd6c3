"""Two common policies for `fully_shard`: which submodules gather their parameters together."""

from collections.abc import Callable

from torch import nn
from torch.distributed import get_world_size
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def shard_by_class(model: nn.Module, classes: tuple[type, ...]) -> nn.Module:
    """Each submodule of one of `classes` is a unit. The root takes the rest."""
    return _shard(model, lambda module, _: isinstance(module, classes))


def shard_by_size(model: nn.Module, least: int) -> nn.Module:
    """From the leaves up, a submodule is a unit once it holds `least` parameters that are in no other."""
    return _shard(model, lambda _, count: count >= least)


def _shard(model: nn.Module, is_unit: Callable[[nn.Module, int], bool]) -> nn.Module:
    mesh = init_device_mesh(next(model.parameters()).device.type, (get_world_size(),))
    uses = [id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False)]

    def visit(module: nn.Module) -> int:
        count = sum(map(visit, module.children())) + sum(each.numel() for each in module.parameters(recurse=False))
        # Tied weights must be in one unit, and a container is never called, so its hooks would not run.
        is_tied = any(uses.count(id(parameter)) > 1 for parameter in module.parameters())
        if (
            module is model
            or is_tied
            or isinstance(module, nn.ModuleList | nn.ModuleDict)
            or not is_unit(module, count)
        ):
            return count
        fully_shard(module, mesh=mesh)
        return 0

    visit(model)
    fully_shard(model, mesh=mesh)
    return model
