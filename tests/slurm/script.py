"""A user's script: `python script.py <flags>` trains, and then again with a mistake in task 1 alone."""

import os
import sys

from swift_megatron import train
from swift_megatron.config import parse_train_args

config = parse_train_args("sft", sys.argv[1:]).config
train(config)
if os.environ["SLURM_PROCID"] == "1":
    config = config.replace(dataset=["absent.jsonl"])
train(config.replace(output_dir=f"{config.output_dir}-again"))
