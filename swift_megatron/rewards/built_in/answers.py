"""Finds the answer in a completion or a solution, and compares answers that are words."""

import re

_THINKING_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "<seed:thinking>": "</seed:thinking>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|content_thinking|>": "<|content_text|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
_OPENS_THINKING = re.compile("|".join(map(re.escape, _THINKING_TAGS)))
_CLOSES_THINKING = re.compile("|".join(map(re.escape, _THINKING_TAGS.values())))
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_TEXT_IN_MATH = re.compile(r"\$(\\text[^$]*)\$")
_NAME_AND_NUMBER = re.compile(r"[^\W\d_]{3,} \d+")
_DATE = re.compile(r"(?<!\d)(?:\d{4}-\d\d-\d\d|\d\d?/\d\d?/\d{4})(?!\d)")
_WRAPPER = re.compile(r"\\(?:boxed|fbox|text(?:bf|it|rm|tt)?|math(?:rm|bf|it)|mbox)\s*\{([^{}]*)\}")
_LEAD_IN = re.compile(r"\bis\b|[:：]", re.IGNORECASE)
# Letters with nothing mathematical among them. Two letters, such as xy, are a product.
_WORDS = re.compile(r"no|(?=.*(?:[^\W\d_]{3}|[^\x00-\u03ff]))(?:[^\W\d_]|[ ,.'’-])+")
_NESTED_WRAPPERS = 4


def final_answer(text: str) -> str:
    """After any thinking: the inside of the last `<answer>` tags, else a last line's `#### 72`, else all of it."""
    text = _CLOSES_THINKING.split(text)[-1]
    if _OPENS_THINKING.search(text):
        return ""
    before, closed, _ = text.rpartition("</answer>")
    if closed and "<answer>" in before:
        return before.rpartition("<answer>")[2].strip()
    # Only on the last line: elsewhere, #### starts a Markdown heading.
    _, marked, result = text.strip().rpartition("\n")[2].rpartition("####")
    return (result if marked else text).strip()


def is_words(solution: str) -> bool:
    """As a formula, a word is a product of letters and equals each of its anagrams."""
    is_formula = "$" in solution and "\\text" not in solution
    return not is_formula and _WORDS.fullmatch(_plain(_last_box(solution) or solution)) is not None


def is_blank(solution: str) -> bool:
    return not _plain(solution)


def same_label(solution: str, answer: str) -> bool | None:
    """Compares dates, and names such as "Apollo 11", which a formula would reduce to a number. None for the rest."""
    wanted, given = (_plain(_last_box(text) or text) for text in (solution, answer))
    if _DATE.fullmatch(wanted) and (dates := _DATE.findall(given)):
        found, expected = (list(map(int, re.split("[-/]", date))) for date in (dates[-1], wanted))
        return found == expected
    return wanted == given if _NAME_AND_NUMBER.fullmatch(wanted) and _NAME_AND_NUMBER.fullmatch(given) else None


def same_text(solution: str, answer: str) -> bool:
    """Whether the answer's last box, or else its whole text or its last line's conclusion, spells the solution."""
    wanted = _plain(_last_box(solution) or solution)
    last_line = answer.rpartition("\n")[2]
    unboxed = [answer, last_line, _LEAD_IN.split(last_line)[-1], *_TEXT_IN_MATH.findall(last_line)[-1:]]
    candidates = [box] if (box := _last_box(answer)) else unboxed
    return bool(wanted) and wanted in map(_plain, candidates)


def _last_box(text: str) -> str | None:
    *found, rest = _BOX.split(text)
    depth = 1
    for brace in re.finditer("[{}]", rest if found else ""):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return rest[: brace.start()]
    return None


def _plain(text: str) -> str:
    """Without markup, case and the closing full stop."""
    for _ in range(_NESTED_WRAPPERS):
        text = _WRAPPER.sub(r"\1", text)
    text = " ".join(re.sub(r"\\[ ()\[\]]", " ", text).split()).lstrip(' $*`"“').rstrip(' $*`"”.。')
    text = re.sub(r"^['‘](.*)['’]$", r"\1", text)
    # An exclamation mark after a number or a variable is a factorial.
    text = re.sub(r"(?<=[^\W\d]{2})!$|^\((\w)\)$", r"\1", text)
    return text if "\\" in text else text.casefold()
