"""A trainable model inside Megatron's DDP, with its optimizer and learning-rate schedule."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer, get_standard_config_overrides
from megatron.core.optimizer.optimizer_config import ParamKey
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.transformer.module import param_is_not_shared
from torch import Tensor

from swift_megatron.config import TrainConfig
from swift_megatron.cpu.stand_ins import cuda_tensor_methods
from swift_megatron.engine.adam import StoredAdamW
from swift_megatron.engine.muon.optimizer import Muon
from swift_megatron.engine.shares import shares_of
from swift_megatron.models.gpt import PackedGPT
from swift_megatron.models.layers.selective_recompute import recompute_selectively
from swift_megatron.models.model import ShardedModel
from swift_megatron.models.vision.spec import Part
from swift_megatron.parallel.main_grad import await_gradient

_STORAGE = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Update:
    """`grad_norm` is None when the gradient was not finite and the weights were left alone."""

    grad_norm: float | None
    learning_rate: float


def _finalize_gradients(chunks: list[Any], num_tokens: Tensor, *, pg_collection: Any, **options: Any) -> None:
    """Megatron's `finalize_model_grads`, then a division by the step's tokens that cancels the factor in `step_loss`.

    We divide here because Megatron 0.16 would read the count on the host, once for each chunk.
    """
    finalize_model_grads(chunks, None, pg_collection=pg_collection, **options)
    if tower := chunks[0].module.visual:
        tower.sum_gradients()
    # Only the last stage has counted.
    for group in (pg_collection.pp, pg_collection.dp_cp):
        if group.size() > 1:
            dist.all_reduce(num_tokens, group=group)
    for chunk in chunks:
        chunk.scale_gradients(1.0 / num_tokens.clamp(min=1))


class Learner:
    def __init__(self, model: ShardedModel, config: TrainConfig, lr: float, total_steps: int) -> None:
        self.model, self.config = model, config
        self.device = model.topology.device
        given: dict[Part, float | None] = {"llm": None, "vit": config.vit_lr, "aligner": config.aligner_lr}
        # Each part's peak. A critic's are scaled as its own is.
        self._peaks = {
            part: lr if peak is None else peak * (lr / config.lr if config.lr else 1) for part, peak in given.items()
        }
        ddp_config = DistributedDataParallelConfig(
            grad_reduce_in_fp32=config.main_grads_dtype == "fp32",
            use_distributed_optimizer=config.use_distributed_optimizer,
            overlap_grad_reduce=config.overlap_grad_reduce,
            overlap_param_gather=config.overlap_param_gather,
            average_in_collective=False,
        )
        megatron_config = model.chunks[0].config
        with cuda_tensor_methods(self.device):
            self.chunks = [
                DistributedDataParallel(megatron_config, ddp_config, chunk, disable_bucketing=index > 0)
                for index, chunk in enumerate(model.chunks)
            ]
            optimizer_config = self._optimizer_config(lr)
            self.optimizer = get_megatron_optimizer(
                optimizer_config, self.chunks, self._overrides(optimizer_config), use_gloo_process_groups=False
            )
        working = [part for part in self.parts if not part.is_stub_optimizer]
        shares = (share for part in working for share in shares_of(part))
        self.muon = Muon(model, config, shares) if config.uses_muon else None
        for part in working:
            part.optimizer = self._torch_optimizer(part.optimizer.param_groups)
        for chunk in model.chunks:
            for parameter in chunk.parameters() if config.overlap_grad_reduce else ():
                await_gradient(parameter)
            if config.recompute_granularity == "selective" and isinstance(chunk, PackedGPT):
                for layer in chunk.decoder.layers:
                    recompute_selectively(layer)
        megatron_config.finalize_model_grads_func = _finalize_gradients
        megatron_config.grad_scale_func = self.optimizer.scale_loss
        if config.overlap_grad_reduce:
            no_sync = [chunk.no_sync for chunk in self.chunks]
            megatron_config.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]
        self.lr_scheduler = self._build_lr_scheduler(lr, total_steps)
        # Until a gather is forced, any forward would start one, and a rank with nothing to sample runs none.
        self._weights_complete = not config.overlap_param_gather

    @property
    def loss_scale(self) -> Tensor:
        """The factor that the schedule puts on the loss before backward: 1 unless training in fp16."""
        return self.optimizer.get_loss_scale().reshape(())

    def zero_grad(self) -> None:
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def update(self, step: int) -> Update:
        """The optimizer step: unscale, clip and apply, at the learning rate that follows `step` finished steps."""
        self.lr_scheduler.step(increment=step - self.lr_scheduler.num_steps)
        learning_rate = self.lr_scheduler.get_lr({})
        # Megatron's own `step` looks for a non-finite gradient in fp16 only.
        overflowed = self.optimizer.prepare_grads()
        self._weights_complete = not self.config.overlap_param_gather
        if overflowed:
            self._share_lowest_scale()
            return Update(None, learning_rate)
        grad_norm = self._grad_norm()
        if not math.isfinite(grad_norm):
            return Update(None, learning_rate)
        gradients = [parameter.grad for part in self.parts for parameter in part.get_parameters()]
        if gradients and 0 < self.config.clip_grad < grad_norm + 1e-6:
            torch._foreach_mul_(gradients, self.config.clip_grad / (grad_norm + 1e-6))
        if self.muon:
            self.muon.step({part: self._muon_learning_rate(peak) for part, peak in self._peaks.items()})
        self.optimizer.step_with_ready_grads()
        return Update(grad_norm, learning_rate)

    @property
    def parts(self) -> list[Any]:
        """Megatron's optimizers: one for dense weights and one for experts."""
        return list(self.optimizer.chained_optimizers)

    def sync_params(self) -> None:
        """Complete the gather that `--overlap_param_gather` leaves to the next training forward."""
        if not self._weights_complete:
            for chunk in self.chunks:
                chunk.start_param_sync(force_sync=True)
        self._weights_complete = True

    def _muon_learning_rate(self, peak: float) -> float:
        """It follows Adam's schedule between limits of its own, which are scaled as Adam's `peak` is to `--lr`."""
        config = self.config
        if config.muon_lr is not None:
            peak = config.muon_lr * (peak / config.lr if config.lr else 1)
        lowest = config.min_lr if config.muon_min_lr is None else config.muon_min_lr
        return self.lr_scheduler.get_lr({"max_lr": peak, "min_lr": min(lowest, peak)})

    def _grad_norm(self) -> float:
        """Without Apex or Transformer Engine, Megatron's own reads each parameter's norm on the host."""
        squares = torch.zeros(len(self.parts), dtype=torch.float64, device=self.device)
        for square, part in zip(squares.split(1), self.parts, strict=True):
            if gradients := [each.grad for each in part.get_parameters() if param_is_not_shared(each)]:
                square += torch.stack(torch._foreach_norm(gradients)).double().square().sum()
            if (group := part.get_grad_stats_parallel_group()).size() > 1:
                dist.all_reduce(square, group=group)
        return math.sqrt(squares.sum())

    def _share_lowest_scale(self) -> None:
        """Dense weights and experts each lower a loss scale of their own, but the loss carries only the first."""
        scalers = [part.grad_scaler for part in self.parts]
        lowest = min((scaler.state_dict() for scaler in scalers), key=lambda state: float(state["scale"]))
        with cuda_tensor_methods(self.device):
            for scaler in scalers:
                scaler.load_state_dict(lowest | {"growth_tracker": 0})

    def _torch_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """Replaces the one that Megatron picks by what is installed, so that updates and state are alike anywhere."""
        config = self.config
        if self.muon:
            states = {master: {"momentum_buffer": momentum} for master, momentum in self.muon.momenta.items()}
            return StoredAdamW(groups, (torch.float32, torch.float32), 0, foreign=states)
        if config.optimizer == "adam":
            dtypes = torch.float32, torch.float32
            if config.use_precision_aware_optimizer:
                dtypes = _STORAGE[config.exp_avg_dtype], _STORAGE[config.exp_avg_sq_dtype]
            return StoredAdamW(groups, dtypes, config.optimizer_offload_fraction * config.optimizer_cpu_offload)
        sgd = torch.optim.SGD([{"params": []}], momentum=config.sgd_momentum)
        sgd.param_groups = [sgd.defaults | group for group in groups]
        return sgd

    def _overrides(self, optimizer_config: OptimizerConfig) -> Any:
        """Parameter groups for the tower's and the aligner's learning rates. None means Megatron's usual groups."""
        peaks = {part: peak for part, peak in self._peaks.items() if peak != optimizer_config.lr}
        if not (peaks and self.model.architecture.vision):
            return None
        overrides = get_standard_config_overrides(optimizer_config)
        for part, peak in peaks.items():
            overrides[ParamKey(attr=f"is_{part}")] = {"max_lr": peak, "min_lr": min(self.config.min_lr, peak)}
            for parameter in self.model.tower.tensors(part) if self.model.tower else ():
                vars(parameter)[f"is_{part}"] = True
        return overrides

    def _optimizer_config(self, lr: float) -> OptimizerConfig:
        config = self.config
        return OptimizerConfig(
            lr=lr,
            min_lr=min(config.min_lr, lr),
            weight_decay=config.weight_decay,
            adam_beta1=config.adam_beta1,
            adam_beta2=config.adam_beta2,
            adam_eps=config.adam_eps,
            clip_grad=config.clip_grad,
            params_dtype=self.model.dtype,
            bf16=self.model.dtype == torch.bfloat16,
            fp16=self.model.dtype == torch.float16,
            # The loss already carries a factor of the step's tokens, so Megatron's 2^32 would only skip steps.
            initial_loss_scale=2.0**4,
            min_loss_scale=2.0**-20,
            hysteresis=1,
            use_distributed_optimizer=config.use_distributed_optimizer,
            overlap_param_gather=config.overlap_param_gather,
        )

    def _build_lr_scheduler(self, lr: float, total_steps: int) -> OptimizerParamScheduler:
        config = self.config
        decay_steps = config.lr_decay_iters or total_steps
        warmup = config.lr_warmup_fraction * decay_steps if config.lr_warmup_fraction else config.lr_warmup_iters
        return OptimizerParamScheduler(
            self.optimizer,
            init_lr=0.0,
            max_lr=lr,
            min_lr=min(config.min_lr, lr),
            lr_warmup_steps=warmup,
            # A run shorter than its warm-up never decays, but Megatron insists on room for it.
            lr_decay_steps=decay_steps if warmup < decay_steps else warmup + 1,
            lr_decay_style=config.lr_decay_style,
            start_wd=config.weight_decay,
            end_wd=config.weight_decay,
            wd_incr_steps=1,
            wd_incr_style="constant",
        )
