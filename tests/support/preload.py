"""What the fork server imports once, so that no rank has to."""

import gc
import importlib
import os
import pkgutil
import warnings

import swift_megatron.trainers
from swift_megatron.config import TrainConfig
from swift_megatron.models.families import FAMILIES

# Forked ranks never use a card, and torch and Triton read these once.
os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
warnings.filterwarnings("ignore", module=r"megatron\.")
for name in (
    *(module.name for module in pkgutil.iter_modules(swift_megatron.trainers.__path__, "swift_megatron.trainers.")),
    *(f"transformers.models.{family}.configuration_{family}" for family in FAMILIES),
    "swift_megatron.training.run",
    "transformers.models.auto.tokenization_auto",
    "megatron.core.dist_checkpointing.strategies.torch",
    "torch.utils.tensorboard",
    "tests.support.emulator",
    "tests.support.training",
):
    importlib.import_module(name)
# pydantic builds its serializer on first use.
TrainConfig(task="sft", model="model", dataset=["rows"]).model_dump()
# Collection would otherwise walk, and so copy, every page of these modules in each rank.
gc.freeze()
