"""Training steps with `attention=True`. cuDNN is off for every variant but itself, as current PyTorch chooses."""

import functools

from benchmark import steps, workloads
from benchmark.contenders import CUDNN, STOCK
from benchmark.small_gpt import Sdpa
from benchmark.steps import ATTENTION, ATTENTION_AND_FUSE, DROPOUT_OFF, STOCK_AGAIN

VARIANTS = (STOCK, STOCK_AGAIN, ATTENTION, ATTENTION_AND_FUSE, CUDNN, DROPOUT_OFF)
WORKLOADS = {
    "bert 64x512": functools.partial(workloads.bert, 64, 512),
    "distilbert 64x512": functools.partial(workloads.distilbert, 64, 512),
    "t5 96x512, row-major bias": functools.partial(workloads.t5_with_bias_in, (0, 1, 2, 3), 96, 512),
    "t5 96x512, permuted bias": functools.partial(workloads.t5_with_bias_in, (0, 2, 3, 1), 96, 512),
    "gpt, sdpa 64x512": functools.partial(workloads.small_gpt, Sdpa, 64, 512),
    "encoder 128x256": functools.partial(workloads.encoder, 128, 256),
    "bert 32x128": functools.partial(workloads.bert, 32, 128),
}


def measure(name: str) -> list[dict]:
    steps.free_the_last_model()
    trainer = steps.Trainer(lambda: WORKLOADS[name]()._replace(avoids_cudnn=True))
    return steps.rows_of(name, dict.fromkeys(VARIANTS, trainer))
