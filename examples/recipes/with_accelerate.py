"""`accelerate launch with_accelerate.py`"""

import accelerate
import torch

import gems_dropout
import toy

gems_dropout.enable()
accelerator = accelerate.Accelerator()
model = toy.model()
optimizer = torch.optim.AdamW(model.parameters())
model, optimizer, batches = accelerator.prepare(model, optimizer, toy.batches())
for batch in batches:
    accelerator.backward(toy.loss(model(batch)))
    optimizer.step()
    optimizer.zero_grad()
toy.print_triton_calls()
accelerator.end_training()
