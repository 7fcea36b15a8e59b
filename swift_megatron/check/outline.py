"""The models that a run would load, known from their configs alone."""

from dataclasses import dataclass
from pathlib import Path

from swift_megatron.config import TrainConfig
from swift_megatron.data.prepare import PreparedData
from swift_megatron.data.report import DataReport
from swift_megatron.data.tokenize.trained_format import TrainedFormat
from swift_megatron.errors import ConfigError
from swift_megatron.models.files.locate import holds_weights, refuse_hub_model_without_weights
from swift_megatron.models.files.rope_scaling import RopeScaling
from swift_megatron.models.files.tensor_files import UnreadFiles
from swift_megatron.models.source import ModelSource
from swift_megatron.parallel.layout import Layout
from swift_megatron.tasks.registry import find_task
from swift_megatron.tasks.reward_model_files import find_reward_model, find_reward_source
from swift_megatron.tasks.setup import ONE_RANK, Setup, as_trained, sampled_tokens, teacher_layout

_WITHOUT_GPU = {"transformer_impl": "local", "fp8_format": None}


class Outline(Setup):
    """A run's own checks and data, with models whose weights need not be there. Of those that are, it reads headers."""

    @classmethod
    def of(cls, config: TrainConfig) -> Setup:
        """On one rank, so that a layout that cannot work leaves the rest to be seen."""
        config = config.replace(**ONE_RANK, **_WITHOUT_GPU, micro_batch_size=1)
        return cls.prepare(config, world=1) if config.dataset else OutlineWithoutData.from_configs(config)

    @staticmethod
    def find_source(config: TrainConfig, name: str, flag: str, revision: str | None = None) -> ModelSource:
        scaling = RopeScaling.of(config, flag)
        source = ModelSource.outline(
            name, flag, trust_remote_code=config.trust_remote_code, scaling=scaling, revision=revision
        )
        if not Path(name).expanduser().is_dir():
            refuse_hub_model_without_weights(name, flag, source.folder)
        elif holds_weights(source.folder):
            source = source.with_files(source.folder)
        return source


class OutlineWithoutData(Outline):
    """It has no rows, and reads no tokenizer."""

    @classmethod
    def from_configs(cls, config: TrainConfig) -> Setup:
        if not config.max_length:
            raise ConfigError(
                "--dataset is missing. Give a data file, a folder or a hub id, or give --max_length to plan for rows "
                "of that length."
            )
        find_task(config.task)
        config, source, adapter = cls.find_policy(config, Layout())
        trains_tower = config.freeze_llm or not (config.freeze_vit and config.freeze_aligner)
        if not source.cannot_see and (trains_tower or config.max_pixels):
            source = source.with_vision(None)
        source = as_trained(source, config, adapter, gate_up_apart=False)
        limit = source.architecture.max_length(config.max_length, sampled_tokens(config), shared=config.share_prompts)
        data = PreparedData(None, None, DataReport(), "", limit, TrainedFormat(None), live=())
        return cls(config, Layout(), source, None, data)

    def companion(
        self, name: str, flag: str, *, reads_policy_tokens: bool = True, teaches: bool = False
    ) -> ModelSource:
        return super().companion(name, flag, reads_policy_tokens=False, teaches=teaches)


@dataclass(frozen=True)
class Models:
    policy: ModelSource
    reference: ModelSource | None
    critic: ModelSource | None
    rewards: tuple[ModelSource, ...]
    teacher: ModelSource | None = None

    @classmethod
    def of(cls, setup: Setup) -> "Models":
        config = setup.config
        return cls(
            policy=setup.source,
            reference=setup.reference() if "reference" in config.roles else None,
            critic=setup.critic() if "critic" in config.roles else None,
            rewards=tuple(
                find_reward_model(name, setup)[0] if config.dataset else find_reward_source(name, setup)
                for name in config.reward_model
            ),
            teacher=setup.teacher(),
        )

    def without_weights(self) -> list[str]:
        """The local folders that can be planned for, but not trained from."""
        sources = filter(None, (self.policy, self.reference, self.critic, self.teacher, *self.rewards))
        local = [source for source in sources if Path(source.name).expanduser().is_dir()]
        return list(dict.fromkeys(source.name for source in local if isinstance(source.files, UnreadFiles)))

    def check_layout(self, layout: Layout) -> None:
        layout.check_policy_depth(self.policy.architecture.num_layers)
        self.policy.architecture.check_layout(layout)
        for other in filter(None, (self.reference, self.critic, self.teacher, *self.rewards)):
            try:
                other.architecture.check_layout(
                    teacher_layout(other, self.policy, layout) if other is self.teacher else layout
                )
            except ConfigError as error:
                raise ConfigError(f"{other.name} runs in the policy's layout, where {error}") from None
