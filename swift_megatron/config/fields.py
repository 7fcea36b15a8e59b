"""How a flag is declared: its default, its help text and the tasks that it applies to."""

from collections.abc import Callable
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, ClassVar, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field
from pydantic.fields import FieldInfo

from swift_megatron.config.tasks import ALL_TASKS, GENERATING

# The flags declared before this one, already validated.
Earlier = dict[str, Any]


class FlagGroup(BaseModel):
    """One section of `--help`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
    title: ClassVar[str]


@dataclass(frozen=True)
class Declaration:
    """What a flag declares besides its type.

    Attributes:
        rule: Describes a default that follows from other flags.
        generation_only: Those of `tasks` that read it only under `--predict_with_generate`.
    """

    tasks: tuple[str, ...]
    rule: str | None = None
    generation_only: tuple[str, ...] = ()


def flag(default: Any, help: str, *, tasks: tuple[str, ...] = ALL_TASKS, **limits: Any) -> Any:
    info = Field(default, description=help, **limits)
    info.metadata.append(Declaration(tasks))
    return info


def derived(
    default: Callable[[Earlier], Any], rule: str, help: str, *, tasks: tuple[str, ...] = ALL_TASKS, **limits: Any
) -> Any:
    """A flag whose default follows from flags declared before it. Giving it None leaves it unset."""
    info = Field(default_factory=default, description=help, **limits)
    info.metadata.append(Declaration(tasks, rule))
    return info


def also_in_generation(info: Any) -> Any:
    """A flag of online tasks, which the others take when they evaluate by generation."""
    declared = declaration(info)
    others = tuple(task for task in GENERATING if task not in declared.tasks)
    info.metadata[info.metadata.index(declared)] = Declaration(GENERATING, declared.rule, others)
    return info


def container_of(annotation: Any) -> Any:
    """Such as `list` for `list`, `list[str]` and `list[str] | None`."""
    if get_origin(annotation) in (Union, UnionType):
        annotation = next(option for option in get_args(annotation) if option is not NoneType)
    return get_origin(annotation) or annotation


def declaration(info: FieldInfo) -> Declaration:
    return next(item for item in info.metadata if isinstance(item, Declaration))
