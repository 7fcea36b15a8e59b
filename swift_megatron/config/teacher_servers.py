"""The value of `--teacher_model_server`: one URL, or a JSON list of URLs with the tags of their rows."""

from collections import Counter
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from swift_megatron.errors import ConfigError

_FORMS = """Give http://HOST:PORT, or a list such as '[{"url": "http://HOST:PORT", "tags": ["math"]}, ...]'."""


class TeacherServer(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    url: str
    tags: tuple[str, ...] = ()


def parse_teacher_servers(text: str) -> list[TeacherServer]:
    text = text.strip()
    try:
        is_json = text.startswith(("[", "{"))
        servers = TypeAdapter(list[TeacherServer]).validate_json(text) if is_json else [TeacherServer(url=text)]
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"[{part!r}]" for part in first["loc"])
        raise ConfigError(f"--teacher_model_server{where} is not valid: {first['msg']}. {_FORMS}") from None
    if not servers:
        raise ConfigError(f"--teacher_model_server lists no server. {_FORMS}")
    for server in servers:
        if not is_server_address(server.url):
            raise ConfigError(f"--teacher_model_server has {server.url!r}, which is not a server's address. {_FORMS}")
        if len(servers) > 1 and not server.tags:
            raise ConfigError(f"--teacher_model_server gives {server.url} no tags, so it would teach no row. {_FORMS}")
    for tag, count in Counter(tag for server in servers for tag in set(server.tags)).items():
        if count > 1:
            raise ConfigError(
                f"--teacher_model_server gives the tag {tag!r} to {count} servers. A row has one teacher."
            )
    return servers


def is_server_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
