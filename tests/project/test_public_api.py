"""Programs written against these names must keep working. Add to the list, and change no line of it."""

import inspect

import torch

import gems_dropout
import gems_dropout.compiled.fused_ops  # Otherwise the first compiled graph defines its ops.
from helpers import ROOT


def signature(target):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(target).parameters.values()]
    return str(inspect.Signature(parameters)).replace("<factory>", "{}")


def public_api():
    for name in ("", "functional", "nn", "ops", "runtime", "testing"):
        module = getattr(gems_dropout, name) if name else gems_dropout
        for attribute in module.__all__:
            target, path = getattr(module, attribute), f"{name}.{attribute}".lstrip(".")
            yield path + (signature(target) if callable(target) else "")
            if inspect.isclass(target) and issubclass(target, torch.nn.Module):
                yield f"{path}.forward{signature(target.forward)}"
    # Exported programs hold these schemas.
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        if name.startswith("gems_dropout::"):
            yield str(getattr(torch.ops.gems_dropout, name.split("::")[1]).default._schema)


def test_names_and_signatures_are_pinned():
    assert list(public_api()) == (ROOT / "tests/project/public_api.txt").read_text().splitlines()
