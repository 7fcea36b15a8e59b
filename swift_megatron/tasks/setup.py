"""What a run needs before it starts: found, read and checked without process groups or weights."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from swift_megatron.config import TrainConfig
from swift_megatron.data.cache.store import SampleSet
from swift_megatron.data.images.processor import attach_image_processor
from swift_megatron.data.prepare import PreparedData, prepare_data
from swift_megatron.data.tokenize.tokenizer import load_tokenizer, use_chat_template
from swift_megatron.data.tokenize.tokens import text_vocab_size
from swift_megatron.data.val_prompts import read_val_prompts
from swift_megatron.errors import ConfigError, ModelError
from swift_megatron.models.files.locate import find_adapter, find_model
from swift_megatron.models.files.rope_scaling import RopeScaling
from swift_megatron.models.freezing import Freezing
from swift_megatron.models.hosted.spec import HostedSpec
from swift_megatron.models.labels import choose_labels
from swift_megatron.models.lora.adapter import Adapter
from swift_megatron.models.source import ModelSource
from swift_megatron.models.vision.spec import frozen_parts
from swift_megatron.models.weights.mapping import tensor_shapes
from swift_megatron.parallel.layout import EVEN_STAGES, Layout
from swift_megatron.tasks.registry import find_task
from swift_megatron.tasks.towers import beside_policy, idle_flags, with_tower
from swift_megatron.types import Sample

if TYPE_CHECKING:
    import torch

# The flags that undo any layout.
ONE_RANK = {
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    **EVEN_STAGES,
    "context_parallel_size": 1,
    "expert_model_parallel_size": 1,
    "expert_tensor_parallel_size": 1,
}


@dataclass(frozen=True)
class Setup:
    config: TrainConfig
    layout: Layout
    source: ModelSource
    tokenizer: Any
    data: PreparedData
    # Under `--predict_with_generate`, where the task's own rows are not prompts.
    val_prompts: Sequence[Sample] = ()

    @classmethod
    def prepare(
        cls,
        config: TrainConfig,
        world: int,
        *,
        tree_budget: int | None = None,
        gate_up_apart: bool = False,
        reads_images: bool = True,
        trains: bool = True,
    ) -> "Setup":
        """A resumed run gives the first three keywords, as its `SavedRun` has them."""
        find_task(config.task)
        task = config.task_spec
        layout = Layout.of(config, world)
        _check_extras(config)
        config, source, adapter = cls.find_policy(config, layout)
        tokenizer = load_tokenizer(config, source.tokenizer_folder(adapter))
        processor = attach_image_processor(config, tokenizer, source.folder) if reads_images else None
        use_chat_template(config, tokenizer, lambda name: find_model(name, "--chat_template", weights=False))
        source = source.with_room_for(text_vocab_size(tokenizer))
        if source.cannot_see:
            # What another model trains depends on whether its rows have images.
            source = as_trained(source, config, adapter, gate_up_apart=gate_up_apart)
        max_length = source.architecture.max_length(
            config.max_length, sampled_tokens(config), shared=config.share_prompts
        )
        data = prepare_data(
            config,
            tokenizer,
            task.sample_kind,
            max_length,
            tree_budget=tree_budget,
            labels=source.labels,
            trains=trains,
        )
        reads_prompts = config.evaluates_by_generation and not config.task_spec.online and data.val is not None
        val_prompts = read_val_prompts(config, tokenizer, data) if reads_prompts else ()
        data.trained.keep_in(tokenizer)
        flag = _policy_flag(config)
        # A chat has no rows to tell by.
        may_get_images = config.plays_episodes or (not trains and data.val is None)
        source = with_tower(source, flag, processor, has_images=data.has_images, may_get_images=may_get_images)
        if not source.cannot_see:
            source = as_trained(source, config, adapter, gate_up_apart=gate_up_apart)
        data.report.warnings += idle_flags(source, config)
        return cls(config, layout, source, tokenizer, data, val_prompts)

    @classmethod
    def find_policy(cls, config: TrainConfig, layout: Layout) -> tuple[TrainConfig, ModelSource, Adapter | None]:
        """What needs no tokenizer: the flags as this model allows them, the model, and the adapter to start from."""
        flag = _policy_flag(config)
        source = cls.find_source(config, config.mcore_model or config.model, flag)
        start = config.adapters[0] if config.adapters else config.mcore_adapter
        adapter = read_adapter(start, "--adapters") if start else None
        if config.task_spec.scalar_head:
            classifies = config.task_type == "seq_cls"
            source = source.with_scalar_head(choose_labels(config, source, adapter) if classifies else None)
        elif source.architecture.head == "scalar":
            raise ModelError(
                f"{flag} {source.name} is a reward model or a classifier. Give a language model, --rlhf_type rm or "
                "--task_type seq_cls."
            )
        layout.check_policy_depth(source.architecture.num_layers)
        if config.mtp_num_layers:
            source = source.with_mtp(config.mtp_num_layers, shared=config.mtp_shared_weights)
        source.architecture.check_layout(layout)
        _check_router_replay(source, config)
        if isinstance(source.architecture, HostedSpec) and source.architecture.hosting.mode != "shared":
            # The model reads each prompt again, so the planner must count it again.
            config = config.model_copy(update={"share_prompts": False})
        return config, source, adapter

    @property
    def stored_prompts(self) -> list[SampleSet | Sequence[Sample]]:
        """The sets of rows that the policy may sample from, less the streamed ones. Validation comes last."""
        sets = (self.data.train, self.data.val) if self.config.task_spec.online else (self.val_prompts,)
        return [rows for rows in sets if rows]

    @property
    def longest_stored_prompt(self) -> int:
        if not self.config.task_spec.online:
            return max((len(each.prompt) for each in self.val_prompts), default=0)
        return max((int(rows.lengths.max()) for rows in (self.data.train, self.data.val) if rows), default=0)

    @property
    def dtype_name(self) -> str:
        return self.config.torch_dtype or self.source.architecture.dtype

    @property
    def dtype(self) -> "torch.dtype":
        import torch

        return getattr(torch, self.dtype_name)

    @staticmethod
    def find_source(config: TrainConfig, name: str, flag: str, revision: str | None = None) -> ModelSource:
        scaling = RopeScaling.of(config, flag)
        return ModelSource.find(
            name, flag, trust_remote_code=config.trust_remote_code, scaling=scaling, revision=revision
        )

    def companion(
        self, name: str, flag: str, *, reads_policy_tokens: bool = True, teaches: bool = False
    ) -> ModelSource:
        """Another model that runs in this layout: a reference, a critic, a teacher or a reward model."""
        source = self.find_source(self.config, name, flag, self.config.teacher_model_revision if teaches else None)
        try:
            source.architecture.check_layout(
                teacher_layout(source, self.source, self.layout) if teaches else self.layout
            )
        except ConfigError as error:
            raise ConfigError(f"{flag} {name} runs in the policy's layout, where {error}") from None
        if not reads_policy_tokens:
            return _check_hosted(source, self.config)
        sampled, cause = sampled_tokens(self.config), f"--max_length gives {flag} {name}"
        source.architecture.check_length(
            self.data.max_length + sampled, cause, sampled=bool(sampled), shared=self.config.share_prompts
        )
        tokenizer = load_tokenizer(self.config, source.folder)
        source = beside_policy(source, flag, tokenizer, self.source, self.config, has_images=self.data.has_images)
        self._check_tokenizer(tokenizer, f"{flag} {name}", may_add_tokens=teaches)
        # It reads any id that the policy can sample.
        source = source.with_room_for(min(self.source.architecture.vocab_size, len(self.tokenizer)))
        return _check_hosted(source, self.config)

    def _check_tokenizer(self, tokenizer: Any, named: str, *, may_add_tokens: bool) -> None:
        own, vocab = self.tokenizer.get_vocab(), tokenizer.get_vocab()
        # The policy's adapter may have added tokens to those of its base.
        if vocab == own or vocab == load_tokenizer(self.config, self.source.folder).get_vocab():
            return
        changed = [token for token in own if vocab.get(token) != own[token]]
        added = sorted(vocab.keys() - own.keys(), key=vocab.__getitem__)
        if changed or not may_add_tokens:
            token = min(changed, key=own.__getitem__) if changed else added[0]
            raise ModelError(
                f"{named} has another tokenizer than --model {self.config.model}, but must read the same token ids: "
                f"its id for {token!r} is {vocab.get(token, 'missing')}, and the policy's is "
                f"{own.get(token, 'missing')}. Give a model with the same tokenizer."
            )
        warning = (
            f"{named} has {len(added)} token(s) that the student's tokenizer lacks: {', '.join(map(repr, added[:8]))}. "
            "No answer will hold one. If the teacher would write them, give the student the teacher's tokenizer files."
        )
        if warning not in self.data.report.warnings:
            self.data.report.warnings.append(warning)

    def reference(self) -> ModelSource:
        config = self.config
        name = config.ref_model or config.mcore_ref_model
        source = self.companion(name, "--ref_model") if name else self.source
        if source.architecture.head == "scalar":
            raise ModelError(f"--ref_model {name} is a reward model. Give a language model.")
        if adapter := config.ref_adapters[0] if config.ref_adapters else config.mcore_ref_adapter:
            source = source.with_adapter(read_adapter(adapter, "--ref_adapters"))
        if config.sync_ref_model:
            return _able_to_follow(source, self.source)
        # A new adapter changes nothing yet, so the model without it is the same and cheaper.
        return source if source.adapter and source.adapter.folder else source.with_adapter(None)

    def teacher(self) -> ModelSource | None:
        """None without a `--teacher_model`. Under LoRA, the student's own name gives its base weights."""
        name = self.config.teacher_model
        if name is None:
            return None
        source = self.companion(name, "--teacher_model", teaches=True)
        if source.architecture.head == "scalar":
            raise ModelError(f"--teacher_model {name} is a reward model. Give a language model.")
        return source

    def critic(self) -> ModelSource:
        """In full training all of its text model is trained, and its tower follows the policy's flags."""
        config, source = self.config, self.source
        if config.critic_model:
            adapter = Adapter.from_flags(config) if config.tuner_type == "lora" else None
            source = self.companion(config.critic_model, "--critic_model").with_adapter(adapter)
        parts = tuple(part for part in frozen_parts(config) if part != "llm")
        return _check_hosted(source.with_freezing(Freezing(parts=parts)).with_scalar_head(), config)


def _policy_flag(config: TrainConfig) -> str:
    return "--mcore_model" if config.mcore_model else "--model"


def as_trained(source: ModelSource, config: TrainConfig, start: Adapter | None, *, gate_up_apart: bool) -> ModelSource:
    if config.freeze_llm and not (source.architecture.vision or start):
        cause = source.cannot_see or "no row has an image"
        raise ConfigError(f"--freeze_llm true leaves only a vision tower to train, but {cause}. Remove it.")
    if config.tuner_type == "lora":
        source = source.with_adapter(start or Adapter.from_flags(config), gate_up_apart=gate_up_apart)
    else:
        source = source.with_freezing(Freezing.from_flags(config))
    _check_hosted(source, config).check_flags(config)
    return source


def teacher_layout(teacher: ModelSource, student: ModelSource, layout: Layout) -> Layout:
    """The student's ranks, without what fits only the student's shape: its stage sizes, and a split of its experts."""
    if teacher.architecture.num_layers != student.architecture.num_layers:
        layout = replace(layout, first_stage_layers=None, last_stage_layers=None)
    return layout if teacher.architecture.experts else replace(layout, ep=1, etp=1)


def _able_to_follow(reference: ModelSource, policy: ModelSource) -> ModelSource:
    """`--sync_ref_model` mixes tensor by tensor, so the policy must have each of the reference's."""
    if policy.adapter:
        if _folders(reference) == _folders(policy):
            return policy
        raise ConfigError(
            "With LoRA, --sync_ref_model mixes the policy's adapter into a copy of the one that it started from, so "
            "the reference must be the starting policy. Remove --ref_model and --ref_adapters."
        )
    theirs = tensor_shapes(policy.architecture)
    differing = [name for name, shape in tensor_shapes(reference.architecture).items() if theirs.get(name) != shape]
    shapes = [
        (each.hf_config.model_type, each.num_layers, each.tied)
        for each in (reference.architecture, policy.architecture)
    ]
    if differing or shapes[0] != shapes[1]:
        raise ModelError(
            f"--sync_ref_model mixes the policy's weights into the reference's, but {reference.name} differs from it "
            f"in {differing[0] if differing else 'type, depth or tied embeddings'}. Give a --ref_model of the "
            "policy's architecture, or none."
        )
    return reference


def _folders(source: ModelSource) -> list[Path]:
    return [folder.resolve() for folder in (source.folder, source.adapter and source.adapter.folder) if folder]


def _check_hosted(source: ModelSource, config: TrainConfig) -> ModelSource:
    if isinstance(source.architecture, HostedSpec):
        source.architecture.check_flags(config)
        source.architecture.check_trained(source.lora_targets.trained)
    return source


def _check_router_replay(source: ModelSource, config: TrainConfig) -> None:
    if config.router_replay_mode == "disabled" or source.architecture.experts:
        return
    hosted = isinstance(source.architecture, HostedSpec)
    cause = "runs on transformers' layers, whose routing is not replayed" if hosted else "has none"
    raise ConfigError(
        f"--router_replay_mode needs a --model with experts on Megatron's MoE layer, and {source.name} {cause}. "
        "Remove it. --rollout_importance_sampling_mode corrects for a sampler that differs."
    )


def read_adapter(name: str, flag: str) -> Adapter:
    return Adapter.read(find_adapter(name, flag), flag)


def sampled_tokens(config: TrainConfig) -> int:
    return config.max_completion_length if config.student_samples or config.seq_kd else 0


def _check_extras(config: TrainConfig) -> None:
    if config.transformer_impl != "transformer_engine":
        return
    if importlib.util.find_spec("transformer_engine") is None:
        raise ConfigError(
            "--transformer_impl transformer_engine needs Transformer Engine. Install it with `pip install "
            '--no-build-isolation "transformer-engine[pytorch]>=2.9"`, or use --transformer_impl local.'
        )
    import torch

    if not torch.cuda.is_available():
        raise ConfigError("--transformer_impl transformer_engine needs a GPU. Use --transformer_impl local.")
