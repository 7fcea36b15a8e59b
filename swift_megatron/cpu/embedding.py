"""An embedding whose gradient keeps its precision on a CPU."""

import torch
from torch import Tensor


def embedding_summed_in_fp32(ids: Tensor, table: Tensor) -> Tensor:
    """torch would sum in half precision, and round most of a frequent token's gradient away."""
    distinct, places = ids.unique(return_inverse=True)
    return torch.embedding(torch.embedding(table, distinct, sparse=True).float(), places).to(table.dtype)
