"""Flags for the run as a whole, the model, freezing and LoRA."""

import json
from typing import Any, Literal

from pydantic import field_validator

from swift_megatron.config.fields import FlagGroup, derived, flag
from swift_megatron.config.tasks import SUPERVISED

Dtype = Literal["float32", "bfloat16", "float16"]


class RunFlags(FlagGroup):
    title = "Run"

    task: str = flag(..., "What to train. The command and --rlhf_type set it.")
    external_plugins: list[str] = flag([], "Python files to import first; they may add rewards, losses and flags.")
    seed: int = flag(42, "Seed for new weights, dropout and sampling.", ge=0, lt=2**32)
    ddp_timeout: int = flag(1800, "Seconds that a rank waits for the others before the run stops.", gt=0)
    max_nonfinite_steps: int = flag(
        10, "Stop after this many steps in a row with a non-finite gradient, or without any reward.", ge=1
    )
    print_config: bool = flag(False, "Print the resolved configuration and what became of each flag, then exit.")
    ignore_args_error: bool = flag(False, "Skip unknown flags, with a note, instead of stopping.")


class ModelFlags(FlagGroup):
    title = "Model"

    mcore_model: str | None = flag(None, "Megatron checkpoint to take the weights from; see --finetune.")
    model: str = derived(
        lambda c: c["mcore_model"] or "", "--mcore_model", "Hugging Face model folder or hub id.", min_length=1
    )
    torch_dtype: Dtype | None = flag(None, "Precision of the weights; unset means the model's own.")
    trust_remote_code: bool = flag(False, "Allow code that ships with the model or tokenizer to run.")
    rope_scaling: str | None = flag(None, "Stretch the context: yarn, linear, dynamic, or JSON with rope parameters.")
    max_model_len: int | None = flag(None, "Context length from which --rope_scaling takes its factor.", ge=1)
    new_special_tokens: list[str] = flag([], "Tokens to add to the vocabulary, or a .txt file of them.")
    moe_aux_loss_coeff: float = flag(0.0, "Weight of the MoE load-balancing loss.", ge=0)
    moe_z_loss_coeff: float = flag(0.0, "Weight of the MoE router's z-loss.", ge=0)
    mtp_num_layers: int | None = flag(
        None, "Train multi-token-prediction (MTP) layers for this many further tokens.", tasks=SUPERVISED, ge=1
    )
    mtp_loss_scaling_factor: float = flag(0.1, "Weight of the MTP layers' mean loss.", tasks=SUPERVISED, ge=0)
    mtp_decoder_input_detach: bool = flag(
        False, "Give the embedding no gradient through the MTP layers' own input.", tasks=SUPERVISED
    )
    mtp_shared_weights: bool = flag(False, "Use one MTP layer for all further tokens.", tasks=SUPERVISED)
    fp8_format: Literal["e4m3", "hybrid"] | None = flag(None, "Run matmuls in FP8, in this format.")
    fp8_recipe: Literal["delayed", "tensorwise", "blockwise", "mxfp8"] = flag(
        "tensorwise", "How FP8 scales are chosen."
    )
    fp8_amax_history_len: int = flag(1024, "Steps of history behind a delayed FP8 scale.", ge=1)
    fp8_amax_compute_algo: Literal["max", "most_recent"] = flag("max", "How that history becomes a scale.")
    transformer_impl: Literal["local", "transformer_engine"] = derived(
        lambda c: "transformer_engine" if c["fp8_format"] else "local",
        "local; transformer_engine with --fp8_format",
        "Whose layers to build: plain PyTorch, or NVIDIA's Transformer Engine.",
    )

    @field_validator("mtp_num_layers", mode="before")
    @classmethod
    def _no_layers_is_unset(cls, value: Any) -> Any:
        return None if value in (0, "0") else value

    @field_validator("rope_scaling", mode="before")
    @classmethod
    def _rope_type_or_object(cls, value: Any) -> str | None:
        if value is None or str(value).lower() in ("none", "null"):
            return None
        if value in ("yarn", "linear", "dynamic"):
            return value
        try:
            keys = json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError):
            keys = None
        if not isinstance(keys, dict) or not keys:
            raise ValueError("""give yarn, linear, dynamic or a JSON object such as '{"type": "yarn", "factor": 4}'""")
        for key in keys.keys() & {"factor", "original_max_position_embeddings"}:
            if not isinstance(keys[key], int | float) or not 1 <= keys[key] < float("inf"):
                raise ValueError(f"its {key} must be a number of at least 1")
        return json.dumps(keys, sort_keys=True)


class FreezingFlags(FlagGroup):
    title = "Freezing"

    freeze_parameters: list[str] = flag([], "Freeze parameters whose Hugging Face or Megatron name starts so.")
    freeze_parameters_regex: str | None = flag(None, "Freeze parameters in whose name this expression is found.")
    freeze_parameters_ratio: float = flag(0.0, "Freeze this share of the parameters, from the bottom up.", ge=0, le=1)
    trainable_parameters: list[str] = flag([], "Train parameters whose name starts so, whatever froze them.")
    trainable_parameters_regex: str | None = flag(None, "Train parameters in whose name this expression is found.")
    freeze_vit: bool = flag(True, "With images, leave the vision tower alone, also under LoRA.")
    freeze_aligner: bool = flag(True, "With images, leave the layers between the tower and the text model alone.")
    freeze_llm: bool = flag(False, "With images, leave the text model alone.")
    vit_lr: float | None = flag(None, "Peak learning rate of the vision tower; unset means --lr.", ge=0)
    aligner_lr: float | None = flag(None, "Peak learning rate of the aligner; unset means --lr.", ge=0)
    vit_gradient_checkpointing: bool | None = flag(
        None, "Recompute the tower's layers in the backward pass; unset means whenever they are trained."
    )


class LoraFlags(FlagGroup):
    title = "LoRA"

    tuner_type: Literal["full", "lora"] = flag("full", "Train every weight or only adapters. An adapter implies lora.")
    adapters: list[str] = flag(
        [], "PEFT adapter folder to start from; its config sets rank, alpha and dropout.", max_length=1
    )
    mcore_adapter: str | None = flag(None, "LoRA checkpoint to take the adapter from; see --finetune.")
    lora_rank: int = flag(8, "Rank of each adapter.", ge=1)
    lora_alpha: float = flag(32.0, "An adapter's output is scaled by alpha / rank.", gt=0)
    lora_dropout: float = flag(0.05, "Dropout on an adapter's input.", ge=0, lt=1)
    lora_bias: Literal["none", "all"] = flag("none", "Which biases to train as well.")
    lora_dtype: Dtype | None = flag(None, "Precision of the adapters; unset means that of the weights.")
    lora_full_vit: bool = flag(False, "With images, train the tower and the aligner in full, as ms-swift's lora_llm.")
    use_rslora: bool = flag(False, "Scale by alpha / sqrt(rank) instead.")
    use_dora: bool = flag(False, "DoRA: also train the length of each row of an adapted weight.")
    target_modules: list[str] = flag(
        ["all-linear"], "Where adapters go: all-linear, all-router, or module names such as linear_qkv.", min_length=1
    )
    target_regex: str | None = flag(None, "Regular expression over module names; replaces --target_modules.")
    modules_to_save: list[str] = flag([], "Modules to train in full, such as word_embeddings and output_layer.")
