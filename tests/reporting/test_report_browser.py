"""What Chromium makes of a report, at desktop and phone width, in light and in dark."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from swift_megatron.reporting.jsonl import append_records
from tests.reporting.test_report import HOSTILE, KEYS, make_run, report

pytestmark = pytest.mark.skipif(shutil.which("chromium") is None, reason="chromium is not on PATH")

LONG = "unbroken" * 40
VIEWS = [(width, scheme) for width in (1200, 360) for scheme in ("light", "dark")]
# Opens the report in a frame for each view, unfolds it, and writes what it finds into its own body.
PROBE = """<!doctype html><meta charset="utf-8"><body>FRAMES<script>
const look = (frame) => {
  const page = frame.contentDocument, all = (selector, root = page) => [...root.querySelectorAll(selector)];
  all("details").forEach((each) => { each.open = true; });
  const line = (element) => {
    const box = element.getBoundingClientRect(), chart = element.ownerSVGElement.getBoundingClientRect();
    const inside = box.left >= chart.left && box.right <= chart.right
      && box.top >= chart.top && box.bottom <= chart.bottom;
    return {width: box.width, height: box.height, inside, colour: getComputedStyle(element).stroke};
  };
  const ground = (element) => {
    const own = getComputedStyle(element).backgroundColor;
    return own.startsWith("rgba") ? ground(element.parentElement) : own;
  };
  const written = all("body *:not(svg *)").filter((each) => [...each.childNodes].some((node) => node.nodeType == 3));
  return {
    charts: Object.fromEntries(all("figure").map((figure) => [figure.dataset.key, all("polyline", figure).map(line)])),
    texts: all("pre").map((element) => element.textContent),
    findings: all(".finding > b").map((element) => element.textContent),
    injected: all("script, img, pre *").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    background: ground(page.body),
    colours: written.map((each) => [getComputedStyle(each).color, ground(each)]),
  };
};
onload = () => { document.body.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(look)); };
</script>"""


def in_chromium(folder):
    frame = '<iframe src="report.html" width="{}" height="900" style="color-scheme: {}"></iframe>'
    (folder / "probe.html").write_text(PROBE.replace("FRAMES", "".join(frame.format(*view) for view in VIEWS)))
    flags = ["--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={folder / 'profile'}"]
    flags += ["--disable-quic", "--disable-background-networking", "--disable-sync", "--disable-component-update"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", "--allow-file-access-from-files", "--dump-dom"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = ["chromium", *flags, (folder / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))


def luminance(colour):
    """WCAG's."""
    channels = [int(part) / 255 for part in re.findall(r"\d+", colour)]
    red, green, blue = (each / 12.92 if each <= 0.04045 else ((each + 0.055) / 1.055) ** 2.4 for each in channels)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def contrast(pair):
    darker, lighter = sorted(map(luminance, pair))
    return (lighter + 0.05) / (darker + 0.05)


def test_a_report_fits_and_reads_in_every_view_and_html_in_a_run_stays_text(tmp_path):
    first = make_run(tmp_path / "<img>", system=HOSTILE, val_dataset=[HOSTILE + LONG], metric_for_best_model=HOSTILE)
    second = make_run(tmp_path / LONG[:200], model=HOSTILE + LONG)
    row = dict.fromkeys(["prompt", "completion", "gold", "row", "finish_reason"], HOSTILE)
    row |= {"step": 1, "dataset": HOSTILE + LONG, "reward": 1, "rewards": {HOSTILE + LONG: None}}
    append_records(first / "completions.jsonl", [row])
    append_records(first / "eval_completions.jsonl", [row, row | {"step": 21, "finish_reason": "length"}])
    line = {HOSTILE: 1.0, f"eval_{HOSTILE}": 1.0, f"eval_pass@{HOSTILE}": 1.0, f"zero {HOSTILE}{LONG}": 0.0}
    line |= {"step": 21, "iteration": HOSTILE, "eval_reward": 1.0, "completions/clipped_ratio": 1.0}
    append_records(first / "logging.jsonl", [line])
    report(tmp_path, first, second)

    for (_, scheme), seen in zip(VIEWS, in_chromium(tmp_path), strict=True):
        # The prompt, the gold answer and two evaluations; then the same three of training.
        assert seen["texts"] == [HOSTILE] * 7
        assert seen["injected"] == 0 and seen["overflow"] == 0
        assert seen["findings"] == ["Many answers are cut off"]
        assert (luminance(seen["background"]) < 0.5) == (scheme == "dark")
        assert min(map(contrast, seen["colours"])) >= 4.5
        assert set(seen["charts"]) == {*KEYS, HOSTILE, f"pass@{HOSTILE}", "completions/clipped_ratio"}
        for key in KEYS:
            lines = [line for line in seen["charts"][key] if line["width"]]
            assert len({line["colour"] for line in lines} - {"none"}) == 2
            assert all(line["inside"] and line["width"] > 200 and line["height"] > 100 for line in lines)
