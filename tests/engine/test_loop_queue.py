import select

from engine.worker.loop_queue import LoopQueue


def test_each_pass_does_one_deferred_call_and_all_that_were_posted():
    queue, passes = LoopQueue(), []
    for number in range(3):
        queue.defer(lambda number=number: number)
    for word in ("posted", "too"):
        queue.post(lambda word=word: word)
    while select.select([queue], [], [], 0)[0]:
        passes.append([call() for call in queue.take()])
    queue.close()
    assert passes == [[0, "posted", "too"], [1], [2]]
