"""An all-reduce that adds the ranks' terms in the ranks' order, for `batch_invariant`.

NCCL and gloo begin each piece of a message at another rank. A token's sum then depends on where in
the step the token lies, and on how long the step is.
"""

import torch
from torch import Tensor

from engine.models.interface import Collectives

# The sum of two terms is the same in either order, so two ranks keep the library's all-reduce.
_MOST_UNORDERED_RANKS = 2


def needs_ordered_sum(ranks: int) -> bool:
    return ranks > _MOST_UNORDERED_RANKS


def all_reduce_in_order(group: Collectives, tensor: Tensor) -> None:
    """Each rank sums one piece in float32, and sends it to all. A ring sends as many bytes."""
    flat, ranks = tensor.view(-1), group.size
    sizes = [(len(flat) + rank) // ranks for rank in range(ranks)]
    own_sizes = [sizes[group.rank]] * ranks
    terms = flat.new_empty(ranks, sizes[group.rank])
    group.all_to_all(terms.view(-1), flat, own_sizes, sizes)
    total = terms[0].to(torch.float32, copy=True)
    for term in terms[1:]:
        total += term
    terms[:] = total
    group.all_to_all(flat, terms.view(-1), sizes, own_sizes)
