"""Trains the example transformer with stock dropout and through the backend, and compares the runs."""

import sys

import gems_dropout
from train_transformer import ON_GPU, build, parse_options, print_side_by_side, train

options = parse_options(__doc__)
if not ON_GPU:
    sys.exit("This comparison needs a GPU. Without one, use `gems-dropout run examples/train_transformer.py`.")

runs = {"stock": train(build(options), options, "stock")}
with gems_dropout.use_gems():
    runs["gems_dropout"] = train(build(options), options, "gems_dropout")
    with gems_dropout.recompute_outputs():
        runs["+ recompute_outputs"] = train(build(options), options, "+ recompute_outputs")

print_side_by_side(runs)
ops = gems_dropout.stats().values()
in_triton = sum(op.triton_calls for op in ops)
in_stock = sum(count for op in ops for reason, count in op.stock_calls.items() if reason != "nothing to draw")
print(f"{in_triton} of {in_triton + in_stock} training calls ran in Triton.")
if any(run.losses != runs["stock"].losses for run in runs.values()):
    sys.exit("The losses differ from stock's.")
print(f"All {options.steps} losses equal stock's to the last bit.")
