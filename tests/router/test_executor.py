import asyncio
import threading

import pytest

from router.chat.templates.template import ChatTemplate
from router.errors import ApiError
from router.executor import SizeClass, SizedExecutor
from tests.support.models import byte_tokenizer

CLASSES = (SizeClass(10, 0.01), SizeClass(float("inf"), 60))


def endless(started, ended):
    def job(checkpoint):
        started.set()
        try:
            while True:
                checkpoint()
        finally:
            ended.set()

    return job


@pytest.mark.parametrize("size_bytes", [1, 100], ids=["slow though small", "large"])
def test_a_small_job_passes_an_endless_one_which_a_hang_up_ends(size_bytes):
    async def run():
        executor, started, ended = SizedExecutor(CLASSES), threading.Event(), threading.Event()
        slow = asyncio.create_task(executor.run(size_bytes, endless(started, ended)))
        await asyncio.to_thread(started.wait)
        assert await executor.run(1, lambda checkpoint: "small") == "small"
        assert not slow.done()
        slow.cancel()
        assert await executor.run(100, lambda checkpoint: "next") == "next"
        assert ended.is_set()

    asyncio.run(run())


def test_a_template_that_takes_quadratic_time_is_refused_at_the_last_limit():
    source = "{% for a in messages %}{% for b in messages %}{{ b.role }}{% endfor %}{% endfor %}"
    template = ChatTemplate(byte_tokenizer(), source)
    messages = [{"role": "user", "content": ""}] * 10_000
    executor = SizedExecutor((SizeClass(10, 0.01), SizeClass(float("inf"), 0.2)))
    with pytest.raises(ApiError, match=r"more than 0\.2 s of CPU time") as raised:
        asyncio.run(executor.run(1, lambda check: template.render(messages, {}, checkpoint=check)))
    assert raised.value.code == "cpu_time_limit"
