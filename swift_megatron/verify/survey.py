"""Tries model types from end to end: a small copy loads, trains a step, is saved and loads in transformers again."""

import functools
import gc
import re
import tempfile
import traceback
from pathlib import Path
from typing import Any

import numpy as np
import torch

from swift_megatron.config import TrainConfig
from swift_megatron.errors import UserError
from swift_megatron.models.export import save_model
from swift_megatron.models.shrunken import shrunken_config
from swift_megatron.parallel.topology import Topology
from swift_megatron.training.small_copy import LOGPROB_LIMIT, Errors, SmallCopy
from swift_megatron.utils.quiet import quiet_transformers
from swift_megatron.verify.survey_table import Outcome
from swift_megatron.verify.type_configs import default_config

_SEED = 7


def try_type(model_type: str, topology: Topology) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="swift-megatron-models-") as folder, quiet_transformers():
        try:
            return _try(model_type, topology, Path(folder))
        except UserError as error:
            return Outcome(model_type, "refused", _cause(error, folder))
        except Exception as error:  # A crash is no refusal, and the other types are still worth trying.
            place = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{type(error).__name__} in {Path(place.filename).name}:{place.lineno}: {_cause(error, folder)}"
            return Outcome(model_type, "wrong", cause)
        finally:
            gc.collect(1)


def _try(model_type: str, topology: Topology, folder: Path) -> Outcome:
    try:
        hf_config = default_config(model_type)
    except Exception:  # Each config class validates in its own way.
        return Outcome(model_type, "refused", "transformers has no valid default config to try")
    config = TrainConfig(task="dpo", model=model_type, dataset=["none"], torch_dtype="float32", lr_warmup_iters=0)
    small = SmallCopy(shrunken_config(hf_config), config, topology, folder, _SEED)
    errors = small.compare()
    if fault := errors.fault(small.slack) or _fault_after_saving(small, folder / "trained"):
        return Outcome(model_type, "wrong", fault)
    hosting = small.source.architecture.hosting
    kind, way = ("first-class", "") if hosting is None else ("hosted", hosting.summary)
    return Outcome(model_type, kind, way, errors.logprobs, errors.gradient)


@torch.no_grad()
def _fault_after_saving(small: SmallCopy, folder: Path) -> str | None:
    before = small.logprobs()
    small.learner.update(0)
    after = small.logprobs()
    if not np.abs(after - before).max() > 10 * LOGPROB_LIMIT:
        return "a step does not change it"
    save_model(small.learner.model, _tokenizer(), folder)
    loaded, report = type(small.plain).from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager", output_loading_info=True
    )
    if strays := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
        return f"once saved, transformers misses or does not expect {strays[0]}"
    fault = Errors(float(np.abs(small.plain_logprobs(loaded).cpu().numpy() - after).max())).fault(small.slack)
    return fault and f"once saved, {fault}"


@functools.cache
def _tokenizer() -> Any:
    """A saved model has one."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"?": 0}, unk_token="?")))


def _cause(error: Exception, folder: str) -> str:
    """The message's first sentence, without the temporary folder or the type's name."""
    text = re.sub(rf"{re.escape(folder)}[\w/.]*:?", "", str(error))
    text = re.sub(r"^model_type '[^']*' cannot be trained: ", "", text)
    return " ".join(text.split()).partition(". ")[0].rstrip(".")[:300]
