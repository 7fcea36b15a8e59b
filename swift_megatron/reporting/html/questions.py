"""What each kind of run is meant to improve, which decides how its page opens."""

from dataclasses import dataclass

from swift_megatron.reporting.html.runs import Run


@dataclass(frozen=True)
class Question:
    """Keys have no `eval_`.

    Attributes:
        title: Of the opening section.
        keys: A run is of this kind if it logs one of them. The first that it logs is its measure of success.
        charts: Patterns for the keys of the opening section, in order.
        evaluated: The keys that the table of evaluations has beside those of generation.
    """

    title: str
    keys: tuple[str, ...]
    charts: tuple[str, ...]
    evaluated: tuple[str, ...] = ()


_PAIRS = ("rewards/accuracies", "rewards/margins")
_GENERATION = ("reward", "rewards/.*/mean", "completions/mean_length")
_REWARD = Question("Reward", ("reward",), _GENERATION)
_LOSS = Question("Loss", ("loss",), ("loss", "loss_.*", "grad_norm", "learning_rate"), ("loss",))
# The first that fits counts. A plugin's trainer is thus placed by what it logs.
_QUESTIONS = (
    _REWARD,
    Question("Preferences", _PAIRS, (*_PAIRS, "loss", "rewards/chosen", "rewards/rejected"), (*_PAIRS, "loss")),
    Question("Distance from the teacher", ("jsd_loss", "teacher_kl"), ("jsd_loss", "teacher_kl"), ("jsd_loss",)),
    Question("Predictions", ("acc", "mae"), ("acc", "mae", "loss"), ("acc", "mae", "loss")),
    _LOSS,
)


def question_of(run: Run) -> Question:
    """By the training keys, since any run's evaluation may have a reward."""
    prefix = "" if run.has_trained else "eval_"
    return next((each for each in _QUESTIONS if any(prefix + key in run.curves for key in each.keys)), _LOSS)


def measures_of(run: Run) -> list[str]:
    """The logged keys that say whether the run succeeded, the most telling first."""
    own = [key for key in question_of(run).keys if key in run.curves or f"eval_{key}" in run.curves]
    keys = ["eval_reward", *pass_keys(run), *(f"eval_{key}" for key in own[:1]), *own[:1]]
    return [key for key in dict.fromkeys(keys) if key in run.curves]


def pass_keys(run: Run) -> list[str]:
    """By ascending k."""
    return sorted((key for key in run.curves if key.startswith("eval_pass@")), key=lambda key: (len(key), key))
