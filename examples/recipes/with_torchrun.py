"""`torchrun --nproc-per-node 2 with_torchrun.py`, which trains with DDP and then with FSDP2."""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gems_dropout
import toy


def replicated(model: torch.nn.Sequential) -> torch.nn.Module:
    return torch.nn.parallel.DistributedDataParallel(model)


def sharded(model: torch.nn.Sequential) -> torch.nn.Module:
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


gems_dropout.enable()
device = gems_dropout.device
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
for distribute in (replicated, sharded):
    torch.manual_seed(0)
    model = distribute(toy.model().to(device))
    torch.manual_seed(1 + dist.get_rank())  # Each rank has its own data and masks.
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in toy.batches():
        toy.loss(model(batch.to(device))).backward()
        optimizer.step()
        optimizer.zero_grad()
toy.print_triton_calls()
dist.destroy_process_group()
