import html
import re

from swift_megatron.reporting.html.episodes import MAX_EPISODE_LENGTH, render_episode
from swift_megatron.reporting.jsonl import append_records
from tests.reporting.test_report import HOSTILE, make_run, report, section


def episode(text):
    call = {"type": "function", "function": {"name": text, "arguments": {"a": 1}}}
    messages = [
        {"role": "user", "content": text},
        {"role": "assistant", "content": "", "reasoning_content": text, "tool_calls": [call]},
        {"role": "tool", "name": text, "content": text},
        {"role": text, "content": text},
        {"role": "assistant", "content": "Done."},
    ]
    remarks = {"forks": [2], "limit": text, "parse_errors": [text], "infos": {text: text}}
    return {"step": 1, "reward": 1, "messages": messages, "prompt_length": 1, "num_turns": 2, **remarks}


def test_an_episode_is_shown_whole_and_all_of_it_stays_text(tmp_path):
    run = make_run(tmp_path / "a")
    dropped = {"step": 1, "prompt": "Asked", "reward": None, "failure": HOSTILE}
    append_records(run / "completions.jsonl", [dropped, episode(HOSTILE), dropped])
    append_records(
        run / "logging.jsonl", [{"step": 21, "num_turns": 2, "episodes/wait_time": 1, "tools/call_frequency": 1}]
    )
    page = report(tmp_path, run)
    shown = section(page, "completions")
    texts = [(kind, html.unescape(text)) for kind, text in re.findall('<pre class="(.*?)">\n(.*?)</pre>', shown, re.S)]
    kinds = ["content", "reasoning", "call", *["content"] * 5]
    assert texts == list(
        zip(kinds, [HOSTILE, HOSTILE, '{"a": 1}', HOSTILE, HOSTILE, "Done.", "Asked", "Asked"], strict=True)
    )
    assert not re.search("<script|<img|<b>bold", page)
    assert shown.index("turn 1") < shown.index("Fork:") < shown.index("assistant · turn 2")
    assert "dropped in this step: 2" in shown and f"Dropped: {html.escape(HOSTILE)}" in shown
    charts = re.findall('data-key="(.*?)"', section(page, "episodes"))
    assert charts == ["num_turns", "tools/call_frequency", "episodes/wait_time"]


def test_a_huge_episode_stays_small_and_keeps_its_ends():
    row = episode(f"start{'x' * 100_000}end")
    shown = render_episode(row | {"messages": row["messages"] * 400, "num_turns": 800})
    assert len(shown) < 3 * MAX_EPISODE_LENGTH
    assert "1,960 more messages" in shown and "turn 800" in shown and "\nDone.<" in shown and "xend<" in shown


def test_forks_are_listed_where_turns_have_no_messages_of_their_own():
    shown = render_episode(episode("text") | {"num_turns": 5, "forks": [2, 5]})
    assert "before turns [2, 5]" in shown and "· turn" not in shown


def test_rows_of_any_shape_render():
    odd = [None, 3, {"role": [], "content": [{"text": "part"}], "tool_calls": [1, {"function": "f"}, {}]}]
    assert "part" in render_episode({"messages": odd, "prompt_length": "x", "forks": 2, "parse_errors": {}})
