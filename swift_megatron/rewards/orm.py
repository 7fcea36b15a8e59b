"""ms-swift's reward classes. Plugins import these names from `swift.rewards` or `swift.plugin`."""

from typing import Any


class ORM:
    """A reward that is built with the run's flags and called as `reward(completions, **columns)`.

    `completions` is a list of strings. The call returns one number, or None, for each.
    """

    def __init__(self, args: Any = None, **kwargs: Any) -> None:
        self.args = args


class AsyncORM(ORM):
    """A reward whose `__call__` is a coroutine."""
