"""Builds this rank's chunks of a model, with weights allocated but not yet filled."""

from typing import Any

import torch
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig

from swift_megatron.config import TrainConfig
from swift_megatron.cpu.allocator import keep_few_kernels
from swift_megatron.cpu.stand_ins import cuda_tensor_methods
from swift_megatron.models.gpt import PackedGPT
from swift_megatron.models.hosted.chunk import HostedChunk
from swift_megatron.models.hosted.spec import HostedSpec
from swift_megatron.models.layers.decoder_layer import GatedActivation
from swift_megatron.models.layers.expert_choices import hand_choices_to_router
from swift_megatron.models.layers.fp8 import fp8_options
from swift_megatron.models.layers.router_losses import RouterLosses
from swift_megatron.models.spec import ModelSpec
from swift_megatron.parallel.topology import Topology


def build_chunks(
    architecture: ModelSpec, config: TrainConfig, topology: Topology, dtype: torch.dtype, *, trainable: bool
) -> list[PackedGPT]:
    """The weights start on the CPU, untouched, so that ones shared with another model cost no device memory."""
    layout = topology.layout
    if topology.device.type == "cpu" and not architecture.experts:
        # Experts' matmuls have hundreds of shapes, which do come again.
        keep_few_kernels()
    megatron_config = transformer_config(architecture, config, topology, dtype, trainable=trainable)
    backend = _backend(config.transformer_impl)
    counts = layout.chunk_layers(architecture.num_layers)
    chunks: list[Any] = []
    for vp_stage in range(layout.vpp):
        index = vp_stage * layout.pp + topology.pp.rank()
        own = range(sum(counts[:index]), sum(counts[: index + 1]))
        if isinstance(architecture, HostedSpec):
            stage = vp_stage if layout.vpp > 1 else None
            chunks.append(HostedChunk(architecture, own, config, topology, megatron_config, stage))
            continue
        layers = architecture.layers[own.start : own.stop]
        specs = TransformerBlockSubmodules(
            [layer.module_spec(backend) for layer in layers], architecture.final_norm.module_spec(backend)
        )
        with cuda_tensor_methods(topology.device):
            chunk = PackedGPT(
                architecture,
                layout,
                topology.device,
                backend,
                config=megatron_config,
                transformer_layer_spec=specs,
                vocab_size=architecture.padded_vocab(layout.tp),
                max_sequence_length=architecture.max_positions,
                pre_process=index == 0,
                post_process=index == len(counts) - 1,
                share_embeddings_and_output_weights=architecture.tied,
                vp_stage=vp_stage if layout.vpp > 1 else None,
            )
        built = [*chunk.decoder.layers, *(chunk.mtp_block.layers if chunk.mtp_block else ())]
        for layer in (layer for layer in built if hasattr(layer.mlp, "router")):
            if config.moe_aux_loss_coeff or config.moe_z_loss_coeff:
                RouterLosses(layer, layer.mlp.router, config.moe_aux_loss_coeff, config.moe_z_loss_coeff)
            if config.router_replay_mode != "disabled":
                layer.register_forward_pre_hook(hand_choices_to_router, with_kwargs=True)
        # Moving a buffer replaces it, so that must happen before a weight shard points at it.
        for module in chunk.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(topology.device))
        chunks.append(chunk)
    return chunks


def transformer_config(
    architecture: ModelSpec, config: TrainConfig, topology: Topology, dtype: torch.dtype, *, trainable: bool
) -> TransformerConfig:
    layout = topology.layout
    # A hosted model sets no head count, and Megatron wants one that TP divides.
    options: dict[str, Any] = {"num_attention_heads": layout.tp, "add_bias_linear": False}
    options |= fp8_options(config, trainable=trainable)
    for layer in architecture.layers + architecture.cut_layers:
        options |= layer.config_options()
    if layout.pp > 1:
        stages = [["decoder"] * count for count in layout.chunk_layers(architecture.num_layers)]
        stages[0].insert(0, "embedding")
        stages[-1].append("loss")
        options["pipeline_model_parallel_layout"] = stages
    if config.recompute_granularity == "full":
        options |= {
            "recompute_granularity": "full",
            "recompute_method": config.recompute_method or "uniform",
            "recompute_num_layers": _recomputed_layers(config, layout.chunk_layers(architecture.num_layers)),
        }
    return TransformerConfig(
        num_layers=architecture.num_layers,
        hidden_size=architecture.hidden_size,
        normalization="RMSNorm",
        gated_linear_unit=True,
        # Despite its name, this makes an MLP use whichever activation module the backend provides.
        use_te_activation_func=True,
        hidden_dropout=0.0,
        attention_dropout=architecture.attention_dropout,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        use_cpu_initialization=True,
        perform_initialization=False,
        transformer_impl=config.transformer_impl,
        gradient_accumulation_fusion=topology.device.type == "cuda" or dtype == torch.float32,
        # Only the schedule refreshes Transformer Engine's cached weights, so a sampler would see the last step's.
        disable_parameter_transpose_cache=True,
        tensor_model_parallel_size=layout.tp,
        sequence_parallel=layout.sequence_parallel,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.etp,
        # The schedule then scales nothing, and gradients are divided once by the step's tokens.
        calculate_per_token_loss=True,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",
        batch_p2p_comm=False,
        **options,
    )


def _recomputed_layers(config: TrainConfig, chunk_layers: list[int]) -> int:
    wanted = config.recompute_num_layers or 1
    if config.recompute_method == "block":
        return wanted
    # Megatron's uniform method reads past the end of a chunk that its group size does not divide.
    return max(size for size in range(1, wanted + 1) if all(count % size == 0 for count in chunk_layers))


def _backend(transformer_impl: str) -> Any:
    provider: Any = LocalSpecProvider
    if transformer_impl == "transformer_engine":
        from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

        provider = TESpecProvider

    class Backend(provider):
        def fuse_layernorm_and_linear(self) -> bool:
            """With norms outside the linear layers, every tensor has one name whoever provides them."""
            return False

        def activation_func(self) -> Any:
            return GatedActivation

    return Backend()
