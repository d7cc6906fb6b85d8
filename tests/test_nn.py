import copy
import pickle

import pytest
import torch

import gems_dropout
import reference
from gems_dropout import functional, nn
from helpers import DEVICE, assert_same, rng_state, values

DROP_INS = ["Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "AlphaDropout", "FeatureAlphaDropout"]


@pytest.mark.filterwarnings("ignore:(?i)dropout[23]d")
@pytest.mark.parametrize(
    ("name", "rank"),
    [("Dropout", 2), ("AlphaDropout", 2), ("FeatureAlphaDropout", 4)]
    + [(f"Dropout{dims}d", dims + extra) for dims in (1, 2, 3) for extra in (1, 2)],
)
def test_modules_share_the_dimensions_that_torchs_do(name, rank):
    input = torch.ones((24, 5, 4, 3, 3)[:rank], device=DEVICE)
    theirs = getattr(torch.nn, name)(0.5)(input)
    shared = [dim for dim in range(rank) if not theirs.diff(dim=dim).any()]
    module = getattr(nn, name)(0.5)
    assert isinstance(module, getattr(torch.nn, name)) and module.state_dict() == {}
    assert_same(module(input, key=4), reference.portable_dropout(input, 0.5, 4, shared, alpha="Alpha" in name))
    assert module.eval()(input) is input


@pytest.mark.parametrize("module", [nn.Dropout, nn.DropPath, nn.FusedDropoutBias])
def test_a_module_draws_from_its_generator_and_can_be_pickled(module):
    original, state = module(0.5, generator=torch.Generator(DEVICE).manual_seed(3)), rng_state()
    restored = pickle.loads(pickle.dumps(original))
    output = original(values(64, 4))
    assert_same(restored(values(64, 4)), output)
    assert (output == 0).any() and torch.equal(rng_state(), state) and "p=0.5" in repr(original)


@pytest.mark.parametrize(
    "make", [nn.Dropout, nn.DropPath, lambda p, **rest: nn.DropoutAddNorm(4, p, device=DEVICE, **rest)]
)
def test_copies_share_the_generator_and_nothing_else(make):
    generator = torch.Generator(DEVICE)
    original = torch.nn.Sequential(make(0.5, generator=generator))
    first, second = (copy.deepcopy(original)[0] for _ in range(2))
    assert first.generator is second.generator is generator and type(first) is type(original[0])
    assert not torch.equal(first(values(64, 4)), second(values(64, 4)))
    assert set(first.parameters()).isdisjoint(second.parameters()) and first._forward_hooks is not second._forward_hooks


def test_the_layers_of_an_encoder_draw_masks_of_their_own():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    layer.dropout = nn.Dropout(generator=torch.Generator(DEVICE))
    first, second = (each.dropout(values(99)) for each in torch.nn.TransformerEncoder(layer, 2).layers)
    assert not torch.equal(first, second)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    ("make", "training"),
    [
        (lambda: torch.nested.nested_tensor([values(3, 8), values(5, 8)], layout=torch.jagged), True),
        (lambda: torch.nested.nested_tensor([values(3, 8), values(5, 8)]), True),
        (lambda: torch.nested.nested_tensor([values(3, 8), values(5, 8)], layout=torch.jagged), False),
        (lambda: torch.arange(24, device=DEVICE).view(3, 8), False),
    ],
)
def test_a_converted_module_takes_what_torchs_takes(make, training):
    theirs = torch.nn.Dropout().train(training)
    ours = nn.convert(copy.deepcopy(theirs))
    assert_same(*[torch.manual_seed(1) and module(make()).unbind() for module in (ours, theirs)])
    with pytest.raises(TypeError, match="input must be"):
        ours.train()(make(), key=1)


@pytest.mark.parametrize("name", ["Dropout", "AlphaDropout"])
def test_p_may_be_a_tensor_that_changes(name):
    p = torch.tensor(0.25)
    for module in (nn.convert(getattr(torch.nn, name)(p)), getattr(nn, name)(p)):
        for value in (0.25, 0.5):
            p.fill_(value)
            expected = reference.portable_dropout(values(99), value, 1, alpha="Alpha" in name)
            assert_same(module(values(99), 1), expected)


def test_convert_swaps_in_place_and_keeps_everything_else():
    class Custom(torch.nn.Dropout):
        pass

    inner = torch.nn.Sequential(*[getattr(torch.nn, name)(0.2, True) for name in DROP_INS]).eval()
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), inner, Custom())
    keys = list(model.state_dict())
    assert nn.convert(model) is model and list(model.state_dict()) == keys and type(model[2]) is Custom
    assert [(type(each), each.p, each.inplace, each.training) for each in inner] == [
        (getattr(nn, name), 0.2, True, False) for name in DROP_INS
    ]
    assert_same(inner[0].train()(values(99), key=1), reference.portable_dropout(values(99), 0.2, 1))


def test_out_dtype_gives_what_layer_norm_gives_under_autocast():
    input, module = (
        values(6, 8, dtype=torch.bfloat16),
        nn.DropoutAddNorm(8, 0.0, device=DEVICE, out_dtype=torch.float32),
    )
    torch.testing.assert_close(module(input), torch.nn.functional.layer_norm(input.float(), (8,)))
    del module.out_dtype  # as in a pickle of the first format
    assert module(input).dtype == torch.bfloat16


def test_fused_dropout_bias_trains_its_bias():
    module = nn.FusedDropoutBias(0.3, 8, "silu", device=DEVICE)
    output = module(values(6, 8), values(6, 8, seed=1), key=2)
    output.sum().backward()
    assert_same(
        output, functional.fused_dropout(values(6, 8), 0.3, activation="silu", residual=values(6, 8, seed=1), key=2)
    )
    assert dict(module.named_parameters()).keys() == {"bias"} and module.bias.grad.any()


@pytest.mark.parametrize(("norm", "theirs"), [("layer", torch.nn.LayerNorm), ("rms", torch.nn.RMSNorm)])
def test_dropout_add_norm_loads_a_norms_state_dict(norm, theirs):
    original = theirs(8, eps=1e-3, device=DEVICE)
    for each in original.parameters():
        torch.nn.init.normal_(each)
    module = nn.DropoutAddNorm(8, 0.3, 1e-3, norm=norm, device=DEVICE)
    module.load_state_dict(original.state_dict())
    input, residual = values(6, 8), values(6, 8, seed=1)
    torch.testing.assert_close(
        module(input, residual, key=2), original(reference.portable_dropout(input, 0.3, 2) + residual)
    )
    torch.testing.assert_close(module.eval()(input, residual), original(input + residual))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Dropout(1.5), "p has"),
        (lambda: nn.DropPath(-1), "p has"),
        (lambda: nn.FusedDropoutBias(activation="tanh"), "activation 'tanh'"),
        (lambda: nn.DropoutAddNorm(8, norm="batch"), "norm 'batch'"),
        (lambda: nn.DropoutAddNorm(8, eps=-1.0), "eps"),
        (lambda: nn.DropoutAddNorm((4, 8)), "normalized_shape"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


FUSED_MODULES = [lambda: nn.FusedDropoutBias(0.5, 8, device=DEVICE), lambda: nn.DropoutAddNorm(8, 0.5, device=DEVICE)]
WAYS_TO_STOP = {
    "p on every nn.Dropout": lambda module, dropouts: [setattr(each, "p", 0) for each in dropouts],
    "eval on every nn.Dropout": lambda module, dropouts: [each.eval() for each in dropouts],
    "its own p": lambda module, dropouts: setattr(module, "p", 0),
    "its own flag": lambda module, dropouts: setattr(module, "training", False),
    "an Identity in its place": lambda module, dropouts: setattr(module, "dropout", torch.nn.Identity()),
}


@pytest.mark.parametrize("way", WAYS_TO_STOP)
@pytest.mark.parametrize("make", FUSED_MODULES)
def test_a_fused_module_stops_dropping_as_a_dropout_would(make, way):
    module, expected = make(), make().eval()(values(6, 8))
    assert not torch.equal(module(values(6, 8)), expected) and module.p == 0.5
    WAYS_TO_STOP[way](module, [each for each in module.modules() if type(each) is torch.nn.Dropout])
    assert_same([each(values(6, 8)) for each in (module, pickle.loads(pickle.dumps(module)))], [expected] * 2)
    assert set(module.state_dict()) <= {"weight", "bias"} and not gems_dropout.fusion_report(module)


def test_drop_path_takes_timms_name_for_p():
    path, input = nn.DropPath(drop_prob=0.25), values(64, 2)
    expected = reference.portable_dropout(input, 0.25, 3, (1,))
    assert_same([path(input, key=3), functional.drop_path(input, drop_prob=0.25, key=3)], [expected] * 2)
    assert path.p == path.drop_prob == 0.25
    path.drop_prob = 0
    assert path(input) is input and path.p == 0
    with pytest.raises(TypeError, match="not both"):
        nn.DropPath(0.1, drop_prob=0.2)
