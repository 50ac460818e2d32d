import asyncio
import threading

import zmq
import zmq.asyncio

from engine.protocol import wire
from engine.protocol.address import Address
from engine.protocol.messages import Poll, Tokens
from router.session.listener import Listener
from router.session.messages import Withdraw
from router.sockets import LARGE_BYTES, Connection
from router.workers.connection import WorkerConnection

MESSAGES = 200


async def burst_then_close():
    """What a connection passes on, and a "turn" whenever the event loop has run after a message."""
    seen, lost, loop = [], asyncio.Event(), asyncio.get_running_loop()

    def take(message):
        seen.append("message")
        loop.call_soon(seen.append, "turn")

    def lose(reason):
        seen.append("loss")
        lost.set()

    with zmq.Context() as context, zmq.asyncio.Context() as workers_context:
        worker = workers_context.socket(zmq.ROUTER)
        address = Address("127.0.0.1", worker.bind_to_random_port("tcp://127.0.0.1"))
        running = asyncio.create_task(WorkerConnection(context, address, take, lose, 8.0).run())
        router, _ = await worker.recv_multipart()
        for _ in range(MESSAGES):
            await worker.send_multipart([router, wire.encode(Tokens([]))])
        while len(seen) < 10:
            await asyncio.sleep(0)
        worker.close(linger=10_000)
        await lost.wait()
        running.cancel()
        await asyncio.wait([running])
    return seen


def test_streams_run_between_messages_and_a_loss_comes_after_the_last():
    seen = asyncio.run(burst_then_close())
    assert seen[:10] == ["message", "turn"] * 5
    assert [item for item in seen if item != "turn"] == ["message"] * MESSAGES + ["loss"]


async def first_loss(silence_timeout_s):
    """The reason that a connection gives for losing a worker that never answers."""
    reasons = asyncio.Queue()
    with zmq.Context() as context, context.socket(zmq.ROUTER) as worker:
        address = Address("127.0.0.1", worker.bind_to_random_port("tcp://127.0.0.1"))
        connection = WorkerConnection(context, address, None, reasons.put_nowait, silence_timeout_s)
        running = asyncio.create_task(connection.run())
        reason = await reasons.get()
        assert connection.is_silent
        running.cancel()
        await asyncio.wait([running])
    return reason


def test_a_worker_is_lost_after_the_silence_timeout():
    assert asyncio.run(first_loss(0.75)) == "it has been silent for 0.75 s"


def test_an_ended_connection_keeps_no_pointer_to_its_freed_monitor(monkeypatch):
    """Collecting such an object closed a later connection's monitor, which froze the router."""
    monitors, make = [], zmq.Socket.get_monitor_socket
    monkeypatch.setattr(
        zmq.Socket,
        "get_monitor_socket",
        lambda *given: monitors.append(make(*given)) or monitors[0],
    )
    asyncio.run(burst_then_close())
    assert [monitor.underlying for monitor in monitors] == [0]


def test_a_large_message_is_encoded_beside_the_loop_and_keeps_its_place(monkeypatch):
    encode, loop_has_run = wire.encode, threading.Event()

    def slow_encode(message, secret):
        assert message != Poll(1) or loop_has_run.wait(30)
        return encode(message, secret)

    async def received():
        with (
            zmq.Context() as context,
            zmq.asyncio.Context() as theirs,
            theirs.socket(zmq.ROUTER) as peer,
        ):
            address = Address("127.0.0.1", peer.bind_to_random_port("tcp://127.0.0.1"))
            connection, seen = Connection(context, address, "a", Tokens, "", None, None), []

            async def work():
                for number in range(5):
                    connection.send(Poll(number), number % 2 * 2 * LARGE_BYTES)
                for _ in range(5):
                    seen.append(wire.Decoder(Poll).decode((await peer.recv_multipart())[1]))
                    loop_has_run.set()

            await connection.run(work())
            return seen

    monkeypatch.setattr(wire, "encode", slow_encode)
    assert asyncio.run(received()) == [*map(Poll, range(5))]


def test_a_large_message_is_checked_beside_the_dispatchers_loop_and_keeps_its_place(monkeypatch):
    decode, loop_has_run = wire.Decoder.decode, threading.Event()
    large, small = Withdraw(["x" * LARGE_BYTES]), Withdraw(["y"])

    async def received():
        loop, seen = asyncio.get_running_loop(), asyncio.Queue()

        def slow_decode(decoder, data):
            if len(data) > LARGE_BYTES:
                loop.call_soon_threadsafe(loop.call_later, 0.02, loop_has_run.set)
                assert loop_has_run.wait(30)
            return decode(decoder, data)

        monkeypatch.setattr(wire.Decoder, "decode", slow_decode)
        listener = Listener(Address("127.0.0.1", 0), "", lambda _, m: seen.put_nowait(m), None)
        with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
            peer.connect(f"tcp://{listener.address}")
            for data in (wire.encode(large), wire.encode(large, "other"), wire.encode(small)):
                peer.send(data)
            async with asyncio.TaskGroup() as tasks:
                reading = tasks.create_task(listener.run())
                messages = [await seen.get() for _ in range(3)]
                reading.cancel()
        listener.close()
        return messages

    assert asyncio.run(received()) == [large, None, small]
