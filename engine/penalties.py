"""The repetition, frequency and presence penalties, on any backend's logits.

They are a function of a row's token ids alone, so they survive a handoff and a resume.
"""

import torch
from torch import Tensor

from engine.backends.streams import Streams
from engine.plan import Row


def penalise(logits: Tensor, row: Row, last_token: Tensor, streams: Streams) -> None:
    """Changes one row's logits in place, without waiting for the device.

    `last_token` is the row's last input, which the host may not know yet.
    """
    params, known = row.params, torch.tensor(row.history, dtype=torch.int32)
    staged = streams.host_tensor((len(known),), torch.int32).copy_(known)
    seen = torch.empty(len(known) + 1, dtype=torch.int32, device=logits.device)
    streams.copy(seen[:-1], staged)
    seen[-1:] = last_token
    if params.repetition_penalty != 1:
        scores, factor = logits[seen], params.repetition_penalty
        logits[seen] = torch.where(scores > 0, scores / factor, scores * factor)
    if row.samples and (params.frequency_penalty or params.presence_penalty):
        output = seen[-row.samples :]
        counts = torch.zeros_like(logits).index_add_(0, output, logits.new_ones(len(output)))
        logits -= params.frequency_penalty * counts + params.presence_penalty * counts.clamp(max=1)
