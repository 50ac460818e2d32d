"""The embedding and the output head, divided among ranks."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from engine.config import Shard
from engine.protocol.messages import AttemptId, Capacity, SamplingParams
from engine.runner.model_runner import ModelRunner
from engine.scheduling.output import Row, SchedulerOutput
from tests.support.models import Oracle, engine_settings, write_checkpoint


@pytest.mark.parametrize("is_tied", [False, True])
def test_ranks_score_a_prompt_over_a_vocabulary_that_they_cannot_divide_evenly(tmp_path, is_tied):
    folder = write_checkpoint(tmp_path / "model", vocab_size=301, tie_word_embeddings=is_tied)
    prompt = [0, 75, 76, 151, 152, 224, 225, 227, 228, 300]  # These are at the ends of the parts.
    params = SamplingParams(1, prompt_logprobs=0)
    row = Row(AttemptId("a"), 0, prompt, [1], True, params, 0, 1, targets=prompt[1:])
    output = SchedulerOutput.of([row], 16)

    def step(rank):
        shard = Shard(rank, 4, str(tmp_path / "ranks"))
        runner = ModelRunner(engine_settings(folder, Capacity(2, 16, 4), shard=shard))
        return runner.start(SchedulerOutput((), output.model_input) if rank else output)()

    with ThreadPoolExecutor(4) as pool:
        result, *_ = pool.map(step, range(4))
    expected = Oracle(folder).logprobs(prompt)
    assert result.token_ids == [int(expected[-1].argmax())]
    scored = [each.value for each in result.prompt_logprobs[row.key]]
    assert scored == pytest.approx(expected[range(9), prompt[1:]].tolist(), abs=5e-4)
