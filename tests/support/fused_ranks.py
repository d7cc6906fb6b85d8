"""Runs on each rank: `fused_ranks.py BACKEND WORLD RANK DIRECTORY`. It fails unless fused models train as stock's."""

import datetime
import itertools
import sys
import warnings

import peft
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gems_dropout
from fusing import patterns_run, seeded, stock
from helpers import DEVICE, ON_GPU, served, values
from sdpa import NAME, serving
from stochastic_depth import WIDTH, Residual


def encoder():
    return nn.Sequential(*[nn.TransformerEncoderLayer(16, 1, 32, batch_first=True) for _ in range(2)])


def adapted_encoder():
    return peft.inject_adapter_in_model(peft.LoraConfig(r=4, lora_dropout=0.2, target_modules=["linear1"]), encoder())


def replicated(model):
    return nn.parallel.DistributedDataParallel(model)


def sharded(model):
    mesh = init_device_mesh(DEVICE.type, (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def trained(model, width=16, backend=stock):
    """This rank's part of each parameter, after three steps."""
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.01)
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        with backend():
            model(values(3, 6, width, seed=dist.get_rank())).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [each.to_local() if hasattr(each, "placements") else each for each in model.parameters()]


def check(make, distribute):
    expected = trained(distribute(seeded(make)))
    for model in (distribute(gems_dropout.fuse(seeded(make))), gems_dropout.fuse(distribute(seeded(make)))):
        torch.testing.assert_close(trained(model), expected, rtol=1e-4, atol=1e-4)
        assert len(patterns_run(model) - {"attention"}) == 2 + (make is adapted_encoder)
        trained(gems_dropout.unfuse(model))
        assert not any(site.pattern or site.fused_calls for site in gems_dropout.fusion_report(model))


def check_attention(distribute):
    gems_dropout.reset_stats()
    ours = trained(distribute(seeded(encoder)), backend=serving)
    assert served(NAME) == 6
    torch.testing.assert_close(ours, trained(distribute(seeded(encoder))), rtol=1e-4, atol=1e-4)


class AddsInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        config = peft.LoraConfig(r=4, lora_dropout=0.2, target_modules=["1"])
        self.mlp = peft.inject_adapter_in_model(config, nn.Sequential(nn.Tanh(), nn.Linear(16, 16)))

    def forward(self, x):
        hidden = self.mlp(x)
        hidden += x
        return hidden


def check_sharded_blocks():
    """FSDP2 loses its hook if a view is changed in place, and builds a slice from the class that it finds."""

    def make():
        return nn.Sequential(AddsInPlace(), AddsInPlace(), nn.Sequential(nn.GELU(), nn.Dropout(), nn.Tanh()))

    def shard(model):
        mesh = init_device_mesh(DEVICE.type, (dist.get_world_size(),))
        for module in (model[0].mlp, model[1].mlp, model[2], model):
            fully_shard(module, mesh=mesh)
        return model

    model = shard(gems_dropout.fuse(seeded(make)))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*view.*")
        torch.testing.assert_close(trained(model), trained(shard(seeded(make))), rtol=1e-4, atol=1e-4)
    assert len(patterns_run(model)) == 2 and type(model[2][:2]) is nn.Sequential


def check_skipping(distribute):
    """The first rank drops every sample, and its branches' parameters must still get gradients."""

    def make():
        return nn.Sequential(*[Residual(p=0.5 if dist.get_rank() else 0.9999) for _ in range(2)])

    model = distribute(gems_dropout.fuse(seeded(make), skip_dropped=True))
    torch.testing.assert_close(trained(model, WIDTH), trained(distribute(seeded(make)), WIDTH), rtol=1e-4, atol=1e-4)
    assert [site.reason for site in gems_dropout.fusion_report(model)] == [None, None]


if __name__ == "__main__":
    backend, world, rank, directory = sys.argv[1:]
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
    dist.init_process_group(backend, f"file://{directory}/store", datetime.timedelta(seconds=90), int(world), int(rank))
    # FSDP2 does not run over gloo on a GPU.
    ways = [replicated] if ON_GPU and backend == "gloo" else [replicated, sharded]
    for make, distribute in itertools.product([encoder, adapted_encoder], ways):
        check(make, distribute)
    for distribute in ways:
        check_skipping(distribute)
        check_attention(distribute)
    if sharded in ways:
        check_sharded_blocks()
    dist.destroy_process_group()
