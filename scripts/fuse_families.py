"""Compares a fused model with the unfused one, for each transformers family that builds from a tiny config.

Each family gets a process, and a line. Without a GPU, set TRITON_INTERPRET=1.
"""

import argparse
import collections
import copy
import dataclasses
import enum
import inspect
import multiprocessing
import re
import resource
import signal
import sys
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import gems_dropout

MAX_PARAMETERS = 60_000_000
MAX_BYTES_ON_A_CPU = 16 * 2**30
MAX_SECONDS = 120
TOLERANCE = 2e-3  # of a tensor's norm, in fp32
DEVICE = gems_dropout.device
ATTENTION = re.compile("attention|softmax, dropout, matmul")

# By a pattern for a setting's name, the most that it may be.
_SHALLOW = {
    r"((num|n)_\w*layers?|((en|de)coder_)?layers|depths?)": 2,
    r"(num_local_experts|num_experts|n_routed_experts)": 4,
    r"(num_experts_per_tok|top_k_experts)": 2,
    r"(n_group|topk_group)": 1,
    r"(image_size|max_source_positions)": 64,
    r"window_size": 2,
}
_HEADS = {r"((num|n)_\w*heads?|((en|de)coder_)?attention_heads)": 2}
_NARROW = {
    r"(hidden_sizes?|d_model|n_embd|(emb_|embed_|hidden_|projection_|word_embed_proj_)?dim|embedding_size)": 32,
    r"(\w*intermediate_size|\w*ffn_dim|d_ff|d_inner|n_inner|ffn_hidden_size|dff)": 64,
    r"(head_dim|d_kv|d_head|rotary_dim)": 16,
}
# A family's sizes depend on each other in ways of its own. The first of these with which it trains is taken.
_LIMITS = (
    _SHALLOW | _HEADS | _NARROW,
    _SHALLOW | _HEADS | {r"\w*(hidden|intermediate|embed\w*)_(size|dim)": 128},
    _SHALLOW,
)
# The interpreter takes a large part of a second for each window of each head.
_FEW_WINDOWS = tuple(_LIMITS[0] | {r"image_size": 16, r"window_size": side} for side in (8, 2))


class Options(NamedTuple):
    attention: str | None  # transformers' name for its implementation
    inductor: bool


class Outcome(enum.Enum):
    ATTENDS = "ran the attention kernel and matched"
    MATCHES = "ran other kernels and matched"
    NO_KERNEL = "ran no kernel and matched"
    UNUSABLE = "does not build or train from a tiny config"
    DIFFERS = "DIFFERS"


def _shrink(config: transformers.PretrainedConfig, limits: dict[str, int]) -> None:
    for name, value in list(vars(config).items()):
        most = next((most for pattern, most in limits.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PretrainedConfig):
            _shrink(value, limits)
        elif type(value) is int and most:
            vars(config)[name] = min(value, most)
        elif type(value) in (list, tuple) and {*map(type, value)} == {int} and most:  # one for each stage
            vars(config)[name] = [min(each, most) for each in value]
        elif type(value) in (int, float) and re.search("dropout|pdrop", name) and value < 1:
            vars(config)[name] = 0.1
        elif name == "use_cache":
            vars(config)[name] = False


def _tiny_model(family: str, limits: dict[str, int], attention: str | None) -> torch.nn.Module:
    config = transformers.AutoConfig.for_model(family)
    _shrink(config, limits)
    with torch.device("meta"):
        if (
            sum(each.numel() for each in transformers.AutoModel.from_config(copy.deepcopy(config)).parameters())
            > MAX_PARAMETERS
        ):
            raise ValueError("it stays too large")
    return transformers.AutoModel.from_config(config, attn_implementation=attention).float().to(DEVICE).train()


def _inputs_to_try(model: torch.nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    config, taken = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or config
    side = size if type(size := getattr(vision, "image_size", None)) is int else 64
    side = min(side, 16) if config.model_type == "swin2sr" else side  # Its windows are of pixels, and not of patches.
    tokens, bins = torch.randint(3, 20, (2, 16)), getattr(config, "num_mel_bins", 80)
    kinds = {
        "input_ids": tokens,
        "pixel_values": torch.randn(2, getattr(vision, "num_channels", 3), side, side),
        "input_values": torch.randn(2, 4000),
        "input_features": torch.randn(2, bins, 2 * getattr(config, "max_source_positions", 32)),
    }
    known = {name: each for name, each in kinds.items() if name in taken}
    more = {"decoder_input_ids": tokens} if "decoder_input_ids" in taken else {}
    for chosen in [known, *[{name: each} for name, each in known.items()]]:
        yield {name: each.to(DEVICE) for name, each in (chosen | more).items()}


@dataclasses.dataclass
class _Step:
    tensors: list[torch.Tensor]  # the outputs, then the gradients
    generator: torch.Tensor


def _step(model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> _Step:
    transformers.set_seed(0)
    with gems_dropout.use_gems(min_elements=0, attention=DEVICE == "cpu"):  # A CPU's own dropout draws other masks.
        outputs = [each for each in tree_leaves(model(**inputs)) if getattr(each, "requires_grad", False)]
        weights = [
            torch.linspace(-1, 1, each.numel(), device=DEVICE).mul(99).sin().view(each.shape) for each in outputs
        ]
        trained = [each for each in model.parameters() if each.requires_grad]
        gradients = torch.autograd.grad(outputs, trained, weights, materialize_grads=True)
    generator = torch.get_rng_state() if DEVICE == "cpu" else torch.cuda.get_rng_state()
    return _Step([*outputs, torch.cat([each.flatten() for each in gradients])], generator)


def _unfused(family: str, attention: str | None) -> tuple[torch.nn.Module, dict[str, torch.Tensor], _Step]:
    failure: Exception = ValueError("its results are not finite")
    has_windows = "swin" in family
    for limits in (_FEW_WINDOWS if has_windows else ()) + _LIMITS:
        transformers.set_seed(0)
        try:
            model = _tiny_model(family, limits, attention)
        except Exception as error:
            failure = error
            continue
        for inputs in _inputs_to_try(model):
            try:
                step = _step(copy.deepcopy(model), inputs)
            except Exception as error:
                failure = error
                continue
            if all(each.isfinite().all() for each in step.tensors):
                return model, inputs, step
    raise failure


def compare(family: str, options: Options, report: Connection) -> None:
    """It reports as it goes, so that a crash or a hang counts against `fuse` once the unfused model has run."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    signal.alarm(MAX_SECONDS)
    if DEVICE == "cpu":
        resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES_ON_A_CPU, MAX_BYTES_ON_A_CPU))
    try:
        model, inputs, expected = _unfused(family, options.attention)
    except Exception as error:
        return report.send((Outcome.UNUSABLE, repr(error)[:100]))
    report.send((Outcome.DIFFERS, "it raised, crashed or hung when fused"))
    signal.alarm(2 * MAX_SECONDS)
    found = _step(gems_dropout.fuse(model, inductor=options.inductor), inputs)
    pairs = zip(found.tensors, expected.tensors, strict=True)
    distance = max(((ours - theirs).norm() / theirs.norm().clamp(1e-6)).item() for ours, theirs in pairs)
    is_alike = distance < TOLERANCE and torch.equal(found.generator, expected.generator)
    sites = gems_dropout.fusion_report(model)
    fused, patterns = sum(each.fused_calls for each in sites), sum(bool(each.pattern) for each in sites)
    attends = any(each.fused_calls and ATTENTION.search(each.pattern) for each in sites if each.pattern)
    outcome = Outcome.ATTENDS if attends else Outcome.MATCHES if fused else Outcome.NO_KERNEL
    outcome = outcome if is_alike else Outcome.DIFFERS
    reason = "" if fused else "".join([f": {each.reason}" for each in sites if each.route != "idle"][-1:])
    reason = next((f": {each.reason}" for each in sites if "is not compiled" in (each.reason or "")), reason)
    report.send((outcome, f"{fused} fused calls in {patterns} modules, distance {distance:.0e}{reason}"))


def outcome_of(family: str, options: Options) -> tuple[Outcome, str]:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=compare, args=(family, options, sender))
    process.start()
    process.join()
    found = Outcome.UNUSABLE, "it crashed or hung unfused"
    while receiver.poll():
        found = receiver.recv()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=sorted(MODEL_MAPPING_NAMES), help="all by default")
    parser.add_argument("--eager", action="store_true", help="write attention out, where a family would call SDPA")
    parser.add_argument("--inductor", action="store_true", help="compile the blocks")
    given = parser.parse_args()
    families, options = given.families, Options("eager" if given.eager else None, given.inductor)
    if unknown := sorted(set(families) - set(MODEL_MAPPING_NAMES)):
        parser.error(f"transformers has no family {unknown[0]!r}")
    torch.set_num_threads(1)  # OpenMP does not survive a fork.
    if DEVICE == "cpu":  # Each process would repeat the imports and the self-check. A GPU's driver cannot be forked.
        model, inputs, _ = _unfused("bert", options.attention)
        _step(gems_dropout.fuse(model, inductor=options.inductor), inputs)
    counts: collections.Counter[Outcome] = collections.Counter()
    for family in families:
        outcome, detail = outcome_of(family, options)
        counts[outcome] += 1
        print(f"{family}: {outcome.value} ({detail})", flush=True)
    print(f"transformers {transformers.__version__}, {len(families)} families:")
    print(*[f"{counts[each]:4} {each.value}" for each in Outcome], sep="\n")
    if counts[Outcome.DIFFERS] or not counts[Outcome.MATCHES] + counts[Outcome.ATTENDS]:
        sys.exit("A fused model differs from the unfused one, or none ran a kernel.")


if __name__ == "__main__":
    main()
