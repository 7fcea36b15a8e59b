"""Finds the answer in a completion or a solution, and compares answers that are words."""

import re

_OPENS_THINKING = re.compile(r"<(?:seed:)?think(?:ing)?>|\[THINK\]|◁think▷|<\|START_THINKING\|>")
_CLOSES_THINKING = re.compile(r"</(?:seed:)?think(?:ing)?>|\[/THINK\]|◁/think▷|<\|END_THINKING\|>")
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


def same_text(solution: str, answer: str) -> bool:
    """Whether the answer's last box, or else its whole text or its last line's conclusion, spells the solution."""
    wanted = _plain(_last_box(solution) or solution)
    last_line = answer.rpartition("\n")[2]
    candidates = [box] if (box := _last_box(answer)) else [answer, last_line, _LEAD_IN.split(last_line)[-1]]
    return bool(wanted) and wanted in map(_plain, candidates)


def _last_box(text: str) -> str | None:
    _, found, rest = text.rpartition("\\boxed{")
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
    # An exclamation mark after a number or a variable is a factorial.
    text = re.sub(r"(?<=[^\W\d]{2})!$|^\((\w)\)$", r"\1", text)
    return text if "\\" in text else text.casefold()
