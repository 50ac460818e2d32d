"""An event loop whose clock jumps to the next timer, so that a test never really waits."""

import asyncio
import selectors


class _Selector(selectors.DefaultSelector):
    now_s = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer is set"
        self.now_s += timeout
        assert self.now_s < 5000, "the scenario does not end"
        return super().select(0)


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.clock = _Selector()
        super().__init__(self.clock)

    def time(self):
        return self.clock.now_s

    def run_in_executor(self, executor, function, *arguments):
        """The clock would jump ahead of a thread, so the call is made at once."""
        done = self.create_future()
        try:
            done.set_result(function(*arguments))
        except Exception as error:
            done.set_exception(error)
        return done


def run(coroutine):
    with asyncio.Runner(loop_factory=_Loop) as runner:
        return runner.run(coroutine)


def now():
    return asyncio.get_running_loop().time()
