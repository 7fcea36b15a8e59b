"""What the parts of a plan's display share."""

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from swift_megatron.check.plan import Plan
from swift_megatron.reporting.terminal import literal


class Printer:
    def __init__(self, plan: Plan, console: Console) -> None:
        self.plan, self.config, self.console = plan, plan.config, console

    def _section(self, title: str, *lines: str) -> None:
        self.console.print(literal(f"\n{title}", "bold"), soft_wrap=True)
        self._lines(*lines)

    def _lines(self, *lines: str) -> None:
        for line in lines:
            self.console.print(literal(f"  {line}"), soft_wrap=True)

    def _indented(self, content: Table | Text) -> None:
        self.console.print(Padding(content, (0, 0, 0, 2), expand=False))
