"""Additions to a template's Jinja source. Training renders with them and the checkpoint saves them."""

import json
from collections.abc import Iterable

from swift_megatron.data.formats.tools import HOW_TO_CALL

_CALLS = r"""
    {%- elif turn.tool_calls %}
        {%- set as_text.content = turn.content or '' %}
        {%- for call in turn.tool_calls %}
            {%- set function = call.function or call %}
            {%- set arguments = function.arguments if function.arguments is string else function.arguments | tojson %}
            {%- set as_text.content = as_text.content ~ ('\n' if as_text.content else '') ~ '<tool_call>\n{"name": '
                ~ function.name | tojson ~ ', "arguments": ' ~ arguments ~ '}\n</tool_call>' %}
        {%- endfor %}
        {%- set keys = turn.items() | rejectattr('0', 'equalto', 'tool_calls') | list %}
        {%- set as_text.turns = as_text.turns + [dict(keys, content=as_text.content)] %}"""
_REPLIES = r"""
    {%- elif turn.role == 'tool' %}
        {%- set joins = not loop.first and loop.previtem.role == 'tool' %}
        {%- set reply = turn.content if turn.content is string else turn.content | tojson %}
        {%- set content = (as_text.turns[-1].content ~ '\n' if joins else '')
            ~ '<tool_response>\n' ~ reply ~ '\n</tool_response>' %}
        {%- set earlier = as_text.turns[:-1] if joins else as_text.turns %}
        {%- set as_text.turns = earlier + [{'role': 'user', 'content': content}] %}"""
_TURNS = r"""
{%- for turn in messages %}
    {%- if turn.role == 'user' %}
        {%- set as_text.turns = as_text.turns + [turn] %}BRANCHES
    {%- else %}
        {%- set as_text.turns = as_text.turns + [turn] %}
    {%- endif %}
{%- endfor %}
{%- set messages = as_text.turns %}"""
_LIST = r"""
{%- if tools %}
    {%- set listing = 'Available tools:\n<tools>\n' ~ tools | map('tojson') | join('\n') ~ '\n</tools>' ~ ADVICE %}
    {%- if messages[0].role == 'system' %}
        {%- set messages = [dict(messages[0], content=messages[0].content ~ '\n\n' ~ listing)] + messages[1:] %}
    {%- else %}
        {%- set messages = OPENING %}
    {%- endif %}
    {%- set tools = none %}
{%- endif %}"""
_IN_SYSTEM_TURN = "[{'role': 'system', 'content': listing}] + messages"
_IN_FIRST_TURN = r"[dict(messages[0], content=listing ~ '\n\n' ~ messages[0].content)] + messages[1:]"
_PARTS = """{#- The template below takes each turn's content as a list of parts. #}
{%- set as_parts = namespace(turns=[]) %}
{%- for turn in messages %}
    {%- set content = [{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content %}
    {%- set as_parts.turns = as_parts.turns + [dict(turn, content=content)] %}
{%- endfor %}
{%- set messages = as_parts.turns %}
"""


def with_string_content(source: str) -> str:
    """For a template that was written for images too, and shows no content that is a plain string."""
    return _PARTS + source


def with_tools_as_text(source: str, *, listing: bool, calls: bool, replies: bool, system: bool) -> str:
    """Before the template runs, write the named parts of tool use into ordinary turns, as `tools_as_text` does."""
    prelude = "{#- Writes as text the parts of tool use that the template below does not show. #}"
    if calls or replies:
        prelude += "\n{%- set as_text = namespace(turns=[], content='') %}"
        prelude += _TURNS.replace("BRANCHES", _CALLS * calls + _REPLIES * replies)
    if listing:
        opening, advice = _IN_SYSTEM_TURN if system else _IN_FIRST_TURN, f"\n{HOW_TO_CALL}" * calls
        prelude += _LIST.replace("OPENING", opening).replace("ADVICE", _literal(advice))
    return f"{prelude}\n{source}"


def with_response_prefix(source: str, prefix: str, openings: Iterable[str]) -> str:
    """End the generation prompt in `prefix`, in place of whichever of the template's own openings it ends in."""
    # Jinja drops one newline at the end of a template, and `+` keeps the white space before a tag.
    source = source.removesuffix("\n")
    replaced = sorted(filter(None, set(openings)), key=lambda opening: (-len(opening), opening))
    if not replaced:
        return f"{source}{{%+ if add_generation_prompt %}}{{{{ {_literal(prefix)} }}}}{{% endif %}}"
    branches = "".join(
        f"{{%- elif chat.endswith({_literal(opening)}) %}}{{{{ chat[:-{len(opening)}] ~ {_literal(prefix)} }}}}\n"
        for opening in replaced
    )
    return (
        f"{{% set chat %}}\n{source}{{%+ endset %}}\n{{%- if not add_generation_prompt %}}{{{{ chat }}}}\n"
        f"{branches}{{%- else %}}{{{{ chat ~ {_literal(prefix)} }}}}{{% endif %}}"
    )


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
