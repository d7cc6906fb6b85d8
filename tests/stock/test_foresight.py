"""The host's mask of stochastic depth is the one that a GPU would draw."""

import numpy as np
import pytest
import torch

import reference
from gems_dropout.stock import foresight
from gems_dropout.stock.sample_masks import RECIPES
from helpers import DEVICE, rng_state, set_rng_state

pytestmark = pytest.mark.once
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("p", [0.4, 0.001, 0.97])
@pytest.mark.parametrize("dtype", DTYPES)
def test_both_recipes_follow_the_references_words(dtype, p):
    seed, offset, count = 2**63 + 5, 2**35 + 8, 20000
    words = reference.philox(seed, np.full(count, offset // 4, np.uint64), np.arange(count, dtype=np.uint64))[:, 0]
    uniform = torch.from_numpy(words.astype(np.float32) * np.float32(2**-32) + np.float32(2**-33))
    drawn = torch.where(uniform.to(dtype) == 1, 0, uniform.to(dtype))
    expected = {"bernoulli": uniform < 1 - p, "floor": (drawn.float() + (1 - p)).to(dtype).floor() == 1}
    for name, kept in expected.items():
        assert (foresight.kept_at(seed, offset, RECIPES[name], dtype, p, count) == kept.numpy()).all()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_it_foretells_the_next_draw_and_moves_the_generator_alike(recipe, dtype):
    recipe = RECIPES[recipe]
    for p in (0.001, 0.3):
        before, draw = rng_state(), foresight.NextDraw(DEVICE, recipe, dtype, p, 20000)
        foretold = draw.kept()
        assert torch.equal(rng_state(), before) and draw.make()
        after = rng_state()
        assert not draw.make()
        set_rng_state(before)
        drawn = recipe.drawn(torch.empty(recipe.count(20000), dtype=dtype, device=DEVICE), p)
        assert (foretold == (drawn >= 1).cpu().numpy()).all() and torch.equal(rng_state(), after)
