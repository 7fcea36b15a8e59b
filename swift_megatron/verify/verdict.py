"""The outcome of a verification, and its table."""

from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Column, Table

from swift_megatron.reporting.terminal import literal
from swift_megatron.verify.differences import Difference

SAMPLER = "the sampler"
# Within a step, each of these follows from the ones before it.
_CAUSE_FIRST = ("values", "log-probs", "loss", "gradients", "grad_norm", "update")


@dataclass(frozen=True)
class Verdict:
    """Attributes:
    learned: Whether any step had a finite gradient other than zero. Without one, agreement shows little.
    """

    layout: str
    dtype: str
    differences: list[Difference]
    learned: bool
    notes: list[str]

    @property
    def passed(self) -> bool:
        return self.learned and not any(difference.failures for difference in self.differences)

    def conclusion(self) -> list[str]:
        failed = [difference for difference in self._in_order() if difference.failures]
        if not failed and not self.learned:
            return ["INCONCLUSIVE: no step had a finite gradient other than zero. Try more --verify_steps."]
        if not failed:
            return [f"PASSED: {self.layout} agrees with {' and with '.join(self._runs())}."]
        lines = [f"FAILED: the first disagreement is in {_place(failed[0])}."]
        if named := next((difference for difference in failed if "" not in difference.errors), None):
            name, error = next(iter(named.failures.items()))
            kind = "turn" if named.against == SAMPLER else "tensor"
            lines.append(
                f"The first {kind} that disagrees is {name}, by {error:.1e}, in {_place(named)} "
                f"({len(named.failures)} of {len(named.errors)} {kind}s disagree there)."
            )
        if self.dtype != "float32":
            lines.append(f"To tell a fault from the rounding of {self.dtype}, verify with --torch_dtype float32.")
        return lines

    def show(self, console: Console) -> None:
        runs = self._runs()
        figures = [Column(name, justify="right", no_wrap=True) for name in (*(f"vs {run}" for run in runs), "Limit")]
        table = Table("Step", Column("Quantity", no_wrap=True), *figures, box=box.SIMPLE_HEAD, pad_edge=False)
        table.add_column("Worst tensor or turn" if SAMPLER in runs else "Worst tensor", overflow="fold")
        rows: dict[tuple[int, str, float], dict[str, Difference]] = {}
        for each in self._in_order():
            rows.setdefault((each.step, each.quantity, each.limit), {})[each.against] = each
        for (step, quantity, _), row in rows.items():
            cells = {
                run: literal(f"{each.worst[1]:.1e}", "bold red" if each.failures else "") for run, each in row.items()
            }
            worst = max(row.values(), key=lambda each: each.worst[1])
            name = worst.worst[0].removeprefix("base_model.model.").removeprefix("model.") if worst.worst[1] else ""
            table.add_row(str(step), quantity, *(cells.get(run) for run in runs), f"{worst.limit:.1e}", literal(name))
        console.print(literal(f"Relative differences of {self.layout} in {self.dtype}", "bold"))
        console.print(table)
        for note in self.notes:
            console.print(literal(f"Note: {note}", "dim"), soft_wrap=True)
        for line in self.conclusion():
            console.print(literal(line, "green" if self.passed else "red"), soft_wrap=True)

    def _runs(self) -> list[str]:
        return list(dict.fromkeys(difference.against for difference in self.differences))

    def _in_order(self) -> list[Difference]:
        def place(difference: Difference) -> tuple[int, int]:
            return difference.step, next(at for at, end in enumerate(_CAUSE_FIRST) if difference.quantity.endswith(end))

        return sorted(self.differences, key=place)


def _place(difference: Difference) -> str:
    return f"the {difference.quantity} of step {difference.step}, against {difference.against}"
