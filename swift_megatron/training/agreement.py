"""Each rank reads its own data and takes its share of one plan, so all must have read the same."""

from swift_megatron.data.prepare import PreparedData
from swift_megatron.parallel.collectives import require_equal


def require_same_rows(data: PreparedData) -> None:
    """Collective."""
    require_equal({"training rows": data.fingerprint, "validation rows": data.val and data.val.fingerprint})
