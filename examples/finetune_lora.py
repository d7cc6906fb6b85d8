"""Fine-tunes a language model with LoRA through `Trainer`, with and without `fuse`, and compares the two runs.

Both runs start from one seed. On a GPU they drop the same elements, so their losses differ only by rounding.
"""

import argparse
import inspect
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import transformers

import gems_dropout

HAS_GPU = torch.cuda.is_available()


class Run(NamedTuple):
    losses: list[float]
    step_seconds: float
    peak_bytes: int


class Stopwatch(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *arguments: object, **keywords: object) -> None:
        if HAS_GPU:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    def step_seconds(self) -> float:
        """The median, since the first steps compile kernels."""
        return statistics.median(later - earlier for earlier, later in zip(self.times, self.times[1:], strict=False))


def load(options: argparse.Namespace) -> tuple[torch.nn.Module, torch.Tensor]:
    """The model, and the text's tokens."""
    text = options.text.read_text(errors="replace") if options.text else inspect.getsource(argparse)
    if options.from_config:
        width = options.from_config
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": max(width // 128, 1)}
        config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=options.layers, **sizes)
        return transformers.LlamaForCausalLM(config), torch.tensor(list(text.encode()))
    tokens = transformers.AutoTokenizer.from_pretrained(options.model)(text, verbose=False)["input_ids"]
    return transformers.AutoModelForCausalLM.from_pretrained(options.model), torch.tensor(tokens)


def train(options: argparse.Namespace, *, fused: bool) -> Run:
    transformers.set_seed(0)
    model, tokens = load(options)
    if len(tokens) < options.length:
        raise SystemExit(f"The text has {len(tokens)} tokens, which is fewer than --length.")
    adapters = peft.LoraConfig(r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear")
    model = peft.get_peft_model(model.to(torch.bfloat16 if HAS_GPU else torch.float32), adapters)
    if fused:
        gems_dropout.fuse(model)
    starts = torch.randint(len(tokens) - options.length + 1, (options.steps * options.batch,))
    rows = [dict.fromkeys(["input_ids", "labels"], tokens[start : start + options.length]) for start in starts]
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as directory:
        settings = transformers.TrainingArguments(
            directory,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            learning_rate=1e-3,
            bf16=HAS_GPU,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        trainer = transformers.Trainer(model, settings, train_dataset=rows, callbacks=[stopwatch])
        trainer.remove_callback(transformers.PrinterCallback)
        if HAS_GPU:
            torch.cuda.reset_peak_memory_stats()
        trainer.train()
    if fused:
        sites = [site for site in gems_dropout.fusion_report(model) if site.pattern]
        ran, missed = sum(site.fused_calls for site in sites), sum(site.unfused_calls for site in sites)
        print(f"{len(sites)} modules are fused, and {ran} of their {ran + missed} calls ran fused.")
        for reason in {site.reason for site in sites if site.reason}:
            print(f"Some did not, because {reason}.")
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return Run(losses, stopwatch.step_seconds(), torch.cuda.max_memory_allocated() if HAS_GPU else 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--from-config", type=int, metavar="WIDTH", help="build a Llama this wide, with no network")
    parser.add_argument("--layers", type=int, default=4, help="of that Llama")
    parser.add_argument("--text", type=Path, help="what to train on; by default a module of Python's own library")
    parser.add_argument("--steps", type=int, default=40 if HAS_GPU else 4)
    parser.add_argument("--batch", type=int, default=16 if HAS_GPU else 2)
    parser.add_argument("--length", type=int, default=1024 if HAS_GPU else 32)
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    if options.text and not options.text.is_file():
        parser.error(f"no such file: {options.text}")

    stock, fused = train(options, fused=False), train(options, fused=True)
    print(f"\n{'':<16}{'stock':>10}{'fused':>10}")
    for step in range(0, options.steps, max(options.steps // 10, 1)):
        print(f"{f'loss at step {step + 1}':<16}{stock.losses[step]:>10.4f}{fused.losses[step]:>10.4f}")
    print(f"{'step time, ms':<16}{stock.step_seconds * 1e3:>10.1f}{fused.step_seconds * 1e3:>10.1f}")
    if HAS_GPU:
        print(f"{'peak, GiB':<16}{stock.peak_bytes / 2**30:>10.2f}{fused.peak_bytes / 2**30:>10.2f}")
    else:
        print("\nThere is no GPU, so these times say nothing. With TRITON_INTERPRET=1 the kernels run on the CPU.")


if __name__ == "__main__":
    main()
