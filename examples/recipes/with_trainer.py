"""`python with_trainer.py FOLDER [CHECKPOINT]`, which saves checkpoints into the folder and can resume from one."""

import sys

import torch
import transformers

import gems_dropout
import toy


def train(folder: str, checkpoint: str | None = None) -> list[float]:
    gems_dropout.enable()
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32, "num_hidden_layers": 1}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=64, **sizes))
    rows = [{"input_ids": tokens, "labels": tokens[0] % 2} for tokens in torch.randint(64, (64, 8))]
    settings = transformers.TrainingArguments(folder, max_steps=4, save_steps=2, logging_steps=1, report_to="none")
    trainer = transformers.Trainer(model, settings, train_dataset=rows)
    trainer.train(resume_from_checkpoint=checkpoint)
    toy.print_triton_calls()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    train(*sys.argv[1:])
