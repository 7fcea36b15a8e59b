"""Saves a tokenizer as its source's files plus what training changed.

`save_pretrained` alone writes the dialect of the installed transformers, which older ones and other programs refuse
or read as another tokenizer.
"""

import json
from pathlib import Path
from typing import Any

from swift_megatron.models.files.description import TOKENIZER_TEMPLATE, VOCABULARY_FILES, Description, write_json

_CONFIG, _SPECIAL, _ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TRAITS = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")


def save_tokenizer(tokenizer: Any, source: Description, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    source.copy_to(folder, *VOCABULARY_FILES)
    saved, config = json.loads((folder / _CONFIG).read_bytes()), source.json(_CONFIG)
    decoder = tokenizer.added_tokens_decoder
    added = {index: {trait: getattr(decoder[index], trait) for trait in _TRAITS} for index in sorted(decoder)}
    # A source that lists them in tokenizer.json alone stays that way.
    if "added_tokens_decoder" in config or "tokenizer.json" not in source.files:
        config["added_tokens_decoder"] = added
    if "chat_template" in config:
        template = tokenizer.chat_template
        named = isinstance(template, dict)
        config["chat_template"] = [{"name": k, "template": v} for k, v in template.items()] if named else template
    special = source.json(_SPECIAL)
    listed = "extra_special_tokens" if isinstance(config.get("extra_special_tokens"), list) else None
    _update_special_tokens(config, saved, listed or "additional_special_tokens")
    _update_special_tokens(special, saved, "additional_special_tokens")
    write_json(folder / _CONFIG, config)
    if _SPECIAL in source.files:
        write_json(folder / _SPECIAL, special)
    if _ADDED in source.files:
        write_json(folder / _ADDED, source.json(_ADDED) | {token["content"]: index for index, token in added.items()})
    if "tokenizer.json" in source.files:
        _write_pipeline(source, added, folder / "tokenizer.json")


def keeps_template(tokenizer: Any, source: Description) -> bool:
    """Whether the tokenizer's chat template is still the one in the source's files."""
    if TOKENIZER_TEMPLATE in source.files:
        return tokenizer.chat_template == source.files[TOKENIZER_TEMPLATE].decode(errors="replace")
    return tokenizer.chat_template == source.json(_CONFIG).get("chat_template")


def _update_special_tokens(stored: dict[str, Any], saved: dict[str, Any], list_key: str) -> None:
    for role in _ROLES:
        if _content(saved.get(role)) != _content(stored.get(role)):
            stored[role] = _content(saved.get(role))
    known = stored.get(list_key) or []
    extra = saved.get("extra_special_tokens")
    contents = set(map(_content, known))
    if isinstance(extra, list) and (new := [token for token in map(_content, extra) if token not in contents]):
        stored[list_key] = [*known, *new]


def _write_pipeline(source: Description, added: dict[int, dict[str, Any]], path: Path) -> None:
    """A tokenizer class may rebuild the normalizer and the like as it loads; the file keeps the source's."""
    pipeline = source.json(path.name)
    known = {token["id"]: token for token in pipeline.get("added_tokens", [])}
    if all(index in known and known[index]["special"] == token["special"] for index, token in added.items()):
        path.write_bytes(source.files[path.name])
        return
    known |= {index: {"id": index, **token} for index, token in added.items()}
    pipeline["added_tokens"] = [known[index] for index in sorted(known)]
    path.write_bytes(json.dumps(pipeline, ensure_ascii=False).encode())


def _content(token: Any) -> str | None:
    return token["content"] if isinstance(token, dict) else token
