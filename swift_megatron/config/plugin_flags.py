"""The flags that plugins declare."""

import builtins
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from swift_megatron.config import compat
from swift_megatron.config.fields import flag
from swift_megatron.config.groups import Flags
from swift_megatron.config.tasks import ALL_TASKS
from swift_megatron.config.wording import invalid_value_message
from swift_megatron.errors import ConfigError

_CONFIG_METHODS = ("replace", "is_default", "loaded_models", "with_trl_defaults")

PLUGIN_FLAGS: dict[str, FieldInfo] = {}
# Every flag by name, be it built in or a plugin's.
FLAGS: Mapping[str, FieldInfo] = ChainMap(PLUGIN_FLAGS, Flags.model_fields)


def register_flag(
    name: str, default: Any, help: str = "", *, type: Any = None, tasks: Sequence[str] | None = None
) -> None:
    """Add `--<name>`, whose value trainers, losses and reward classes read as `config.<name>`.

    Args:
        type: An annotation, such as `int | None`, `list[str]` or `Literal["a", "b"]`. Unset, it is the default's.
        tasks: The tasks that take the flag, built in or registered; the others refuse it. Unset, all take it.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise ConfigError(f"register_flag takes a name without dashes, such as 'my_weight', but got {name!r}.")
    if _is_taken(name):
        raise ConfigError(f"--{name} is taken, here or in ms-swift. Give register_flag another name.")
    if type is None and not isinstance(default, bool | int | float | str):
        raise ConfigError(f"The default of --{name} does not show its type. Give register_flag a `type=`.")
    info = flag(None, help, tasks=(tasks,) if isinstance(tasks, str) else tuple(tasks or ALL_TASKS))
    annotation = type or builtins.type(default)
    info.annotation = annotation | None if default is None else annotation
    try:
        info.default = checked_value(name, info.annotation, default)
    except PydanticUserError:
        raise ConfigError(f"--{name} cannot be a {annotation!r}. Use a number, text, list or map.") from None
    PLUGIN_FLAGS[name] = info


def checked_value(name: str, annotation: Any, value: Any) -> Any:
    try:
        return TypeAdapter(annotation, config={"allow_inf_nan": False}).validate_python(value)
    except ValidationError as error:
        raise ConfigError(invalid_value_message(name, error)) from None


def _is_taken(name: str) -> bool:
    """ms-swift's flags count too, so that a script means the same with the plugin, and once we add them."""
    groups = (*compat.ACCEPTED, *compat.UNSUPPORTED, *compat.SKIPPABLE)
    patterns = [*Flags.model_fields, *_CONFIG_METHODS, *compat.RENAMED, *compat.SPECIAL]
    patterns += [pattern for group in groups for pattern in group.flags]
    return any(fnmatchcase(name, pattern) for pattern in patterns) or hasattr(Flags, name)
