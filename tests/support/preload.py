"""What the fork server imports once, so that no rank has to."""

import gc
import importlib
import os
import pkgutil
import warnings

import swift_megatron.trainers
from swift_megatron.config import TrainConfig
from swift_megatron.models.families import FAMILIES
from tests.support.cards import ONLY_CARDS

# A forked rank cannot use a card if this process has started CUDA, as asking CUDA itself for the cards would.
os.environ.update(CUDA_VISIBLE_DEVICES="", PYTORCH_NVML_BASED_CUDA_CHECK="1")
if not os.environ.get(ONLY_CARDS):
    os.environ["TRITON_INTERPRET"] = "1"
warnings.filterwarnings("ignore", module=r"megatron\.")
for name in (
    *(module.name for module in pkgutil.iter_modules(swift_megatron.trainers.__path__, "swift_megatron.trainers.")),
    "swift_megatron.training.run",
    "transformers.models.auto.tokenization_auto",
    "megatron.core.dist_checkpointing.strategies.torch",
    "torch.utils.tensorboard",
    "tests.support.emulator",
    "tests.support.training",
):
    importlib.import_module(name)
for family in FAMILIES:
    importlib.import_module("transformers").CONFIG_MAPPING[family]
# pydantic builds its serializer on first use.
TrainConfig(task="sft", model="model", dataset=["rows"]).model_dump()
# Collection would otherwise walk, and so copy, every page of these modules in each rank.
gc.freeze()
