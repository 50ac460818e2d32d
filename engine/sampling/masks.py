"""Makes one step's grammar masks, and limits how long the step's other rows wait for them.

A mask can be slow without warning, and llguidance cannot be interrupted. So the masks are made on a
thread that the step may leave behind. A row that gets no mask in time is preempted, and the mask
that it lacks is made beside the steps when it resumes.
"""

import threading
import time
from collections.abc import Sequence

from engine.protocol.messages import Returned
from engine.sampling.grammar import GrammarError
from engine.scheduling.output import GrammarMatcher, Row

_MAX_WAIT_S = 0.15

# It has a mask for each of a row's samples, and says whether the grammar is complete there.
RowMasks = list[tuple[bytes, bool]]


class MaskJob:
    """One row's masks. `previous_id` is the token before the row's first sample."""

    def __init__(self, row: Row, matcher: GrammarMatcher, previous_id: int) -> None:
        self.row, self.matcher, self._previous_id = row, matcher, previous_id
        self.result: RowMasks | Returned | None = None

    def run(self) -> None:
        row, matcher = self.row, self.matcher
        try:
            mask = matcher.mask(row.samples or 0, self._previous_id)
        except GrammarError as error:
            self.result = Returned(row.key, "grammar", str(error))
            return
        masks = [(mask, matcher.is_complete), *matcher.look_ahead(row.draft)]
        # Nothing may follow a draft token that the grammar refuses: such a sample is -1.
        self.result = masks + [(bytes(len(mask)), False)] * (row.sample_count - len(masks))


def make_masks(jobs: Sequence[MaskJob]) -> list[RowMasks | Returned]:
    """Returns each row's masks, or the reason why it leaves this worker."""
    for job in jobs:
        if job.row.is_prefill:  # A matcher comes with its first mask.
            job.run()
    # The rows that were quickest in their last step go first.
    left = [job for job in jobs if not (job.result or job.matcher.is_abandoned)]
    if left:
        _run_in_time(sorted(left, key=lambda job: job.matcher.mask_s))
    results: list[RowMasks | Returned] = []
    for job in jobs:
        if (result := job.result) is None:
            job.matcher.is_abandoned, result = True, Returned(job.row.key, "preempted")
        results.append(result)
    return results


def _run_in_time(jobs: list[MaskJob]) -> None:
    is_late, errors = False, list[BaseException]()

    def run_all() -> None:
        try:
            for job in jobs:
                if not is_late:
                    job.run()
        except BaseException as error:
            errors.append(error)

    started_cpu_s = time.process_time()
    thread = threading.Thread(target=run_all, name="masks", daemon=True)
    thread.start()
    thread.join(_MAX_WAIT_S)
    # Time that went to other processes is no fault of the masks.
    while thread.is_alive() and (left_s := started_cpu_s + _MAX_WAIT_S - time.process_time()) > 0:
        thread.join(left_s)
    is_late = True
    if errors:
        raise errors[0]
