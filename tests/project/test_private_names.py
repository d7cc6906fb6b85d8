"""The private names of PyTorch and Triton are there, and their absence would do no harm."""

import torch

from gems_dropout.runtime import torch_private, triton_private
from helpers import output_of, values


def test_this_pytorch_has_every_name():
    assert [name for name in torch_private.missing if torch.cuda._is_compiled() or "_cuda_" not in name] == []
    assert torch_private.CAN_INSPECT_CALLS


def test_reseeding_shows_even_with_the_same_seed():
    before = torch_private.last_seeding()
    assert torch_private.last_seeding() == before
    torch.manual_seed(torch.initial_seed())
    assert torch_private.last_seeding() != before


def test_a_storages_owners_are_counted():
    tensor = values(8)
    storage, view = tensor.untyped_storage(), tensor[1:]
    assert not torch_private.has_one_tensor(storage)
    del view
    assert torch_private.has_one_tensor(storage)


def test_without_a_name_the_backend_hands_back_and_the_explicit_door_works():
    program = """
import torch
del torch._C._autograd._get_creation_meta
import gems_dropout
x = torch.ones(32, device=gems_dropout.device, requires_grad=True)
def results():
    torch.manual_seed(1)
    y = torch.dropout(x, 0.5, True)
    return torch.stack([y, *torch.autograd.grad(y.sum(), x)])
expected = results()
with gems_dropout.use_gems(min_elements=0), gems_dropout.recompute_outputs():
    print(torch.equal(results(), expected), gems_dropout.stats()["dropout"].triton_calls)
gems_dropout.functional.dropout(x, key=0).sum().backward()
print(*[int(value) // 2 for value in x.grad], sep="")
"""
    assert output_of("-c", program) == "True 0\n01111010000010101111001011101010\n"


def test_without_tritons_names_a_launch_takes_the_public_route():
    calls = []
    triton_private.starter({(3, 2, 1): lambda *arguments, stream: calls.append((arguments, stream))}, (3, 2))(
        9, "a", "b"
    )
    assert calls == [(("a", "b"), 9)]
