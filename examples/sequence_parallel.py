"""Trains a residual MLP with the sequence sharded over the ranks, beside the same model in one process.

    torchrun --standalone --nproc-per-node 2 examples/sequence_parallel.py

Each rank drops exactly its slice of the unsharded mask, so the losses agree up to the order of their sums.
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_module, distribute_tensor

from gems_dropout import nn

BATCH, LENGTH, WIDTH, STEPS = 4, 48, 32, 5


class ResidualMlp(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.widen = torch.nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.activate = nn.FusedDropoutBias(0.1, 4 * WIDTH, "gelu")
        self.narrow = torch.nn.Linear(4 * WIDTH, WIDTH, bias=False)
        self.add_norm = nn.DropoutAddNorm(WIDTH, 0.1)

    def forward(self, x: torch.Tensor, step: int) -> torch.Tensor:
        hidden = self.activate(self.widen(x), key=2 * step)
        return self.add_norm(self.narrow(hidden), x, key=2 * step + 1)


def train(device: torch.device, mesh: dist.DeviceMesh | None) -> list[float]:
    torch.manual_seed(0)
    model = ResidualMlp().to(device)
    input, target = torch.randn(2, LENGTH, BATCH, WIDTH).to(device)
    if mesh is not None:
        model = distribute_module(model, mesh)
        input, target = (distribute_tensor(each, mesh, [Shard(0)], src_data_rank=None) for each in (input, target))
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for step in range(STEPS):
        loss = (model(input, step) - target).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append((loss if mesh is None else loss.full_tensor()).item())
    return losses


if __name__ == "__main__":
    has_gpu_each = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpu_each else torch.device("cpu")
    dist.init_process_group("nccl" if has_gpu_each else "gloo")
    sharded, whole = train(device, init_device_mesh(device.type, (dist.get_world_size(),))), train(device, None)
    if dist.get_rank() == 0:
        for step, losses in enumerate(zip(sharded, whole, strict=True)):
            print("step {}: sharded {:.6f}, one process {:.6f}".format(step, *losses))
    torch.testing.assert_close(sharded, whole, rtol=1e-5, atol=0)
    dist.destroy_process_group()
