"""Bugs that servers like this one have shipped. Each function plants one with a monkeypatch."""

from cluster.supervisor.rollout.machine import Rollout
from engine.protocol.messages import Cancel
from engine.scheduling.adapter_slots import AdapterSlots
from engine.scheduling.core import EngineCore
from engine.scheduling.kv.block_pool import root_hash
from engine.scheduling.kv.state_checkpoints import StateCheckpoints
from engine.scheduling.kv.window_blocks import WindowBlocks
from engine.scheduling.prompt_images import PromptImages
from engine.scheduling.scheduler import Scheduler
from router.dispatch.fair_queue import FairQueue
from router.routing.autoscaler import Autoscaler
from router.routing.candidates import Routes
from router.routing.registry import WorkerRegistry


def copies_do_not_hold_blocks(monkeypatch):
    """A cancelled request's late frame lands in blocks that another request has by then."""
    monkeypatch.setattr(Scheduler, "pin", lambda self, key: self.running[key])
    monkeypatch.setattr(Scheduler, "unpin", lambda self, sequence: None)


def a_cancel_waits_for_the_handoff(monkeypatch):
    """Decode leaves the release to the transfer's end, which a cancelled transfer never reports."""
    take = EngineCore._take_message

    def take_message(self, received, now):
        message, [handoff] = received.message, self.connectors
        if isinstance(message, Cancel) and message.key in getattr(handoff, "_receiver", ()):
            handoff.on_ended(message.key)
        else:
            take(self, received, now)

    monkeypatch.setattr(EngineCore, "_take_message", take_message)


def a_rejected_draft_stays_in_the_state(monkeypatch):
    """The next row goes on from the request row's state, which has seen the rejected tokens."""
    record = StateCheckpoints.record
    monkeypatch.setattr(
        StateCheckpoints,
        "record",
        lambda self, sequence, row, _: record(self, sequence, row, False),
    )


def half_a_window_block_is_cached(monkeypatch):
    """Decode offers the block in which the handoff's window began, as if it had all of it."""
    start_at = WindowBlocks.start_at

    def start_early(self, sequence, blocks, is_remote):
        start_at(self, sequence, blocks, is_remote)
        sequence.first_own_window_block = max(blocks, sequence.first_window_block)

    monkeypatch.setattr(WindowBlocks, "start_at", start_early)


def a_suspect_is_kept_apart_by_group_alone(monkeypatch):
    """A request resumes on another group of the replica that is dying, and is blamed twice."""
    monkeypatch.setattr(WorkerRegistry, "groups_beside", lambda self, engine_id: [])


def nothing_passes_the_head_of_the_queue(monkeypatch):
    """A short prompt waits behind a long one that has no room."""
    candidates = FairQueue.candidates
    monkeypatch.setattr(FairQueue, "candidates", lambda self: candidates(self)[:1])


def whatever_fits_passes_the_head_of_the_queue(monkeypatch):
    """Short prompts keep a long one out for as long as they come."""
    monkeypatch.setattr(FairQueue, "claim_free_room", lambda self, request: True)


def no_choice_is_preempted_for_another_request(monkeypatch):
    """One request's choices keep every row until they end."""
    monkeypatch.setattr("router.dispatch.dispatcher.victims_for", lambda *_: [])


def priority_preempts_nothing(monkeypatch):
    """An urgent request is first in the queue, but waits there until a row comes free."""
    monkeypatch.setattr("router.dispatch.preemption._of_lower_priority", lambda *_: [])


def an_absent_worker_counts_as_capacity(monkeypatch):
    """The autoscaler keeps a worker that does not serve, and closes the one that does."""
    monkeypatch.setattr(Autoscaler, "_follow_absences", lambda *_: True)


def a_damaged_request_is_ignored(monkeypatch):
    """The router waits for a worker that never got the request."""
    take = EngineCore._take_message

    def take_message(self, received, now):
        if received.message is not None:
            take(self, received, now)

    monkeypatch.setattr(EngineCore, "_take_message", take_message)


def an_answer_moves_to_the_new_model(monkeypatch):
    """A resumed request takes any worker."""
    update = WorkerRegistry.update

    def update_as_first_version(self, engine_id, report):
        update(self, engine_id, report)
        self.workers[engine_id].model_version = 0

    monkeypatch.setattr(WorkerRegistry, "update", update_as_first_version)


def the_old_model_leaves_before_its_answers_end(monkeypatch):
    """A rollout takes idle workers for finished ones, although a request is paused or queued."""
    may_stop = Rollout._may_stop
    monkeypatch.setattr(
        Rollout, "_may_stop", lambda self, names, _, *rest: may_stop(self, names, None, *rest)
    )


def adapters_share_cached_blocks(monkeypatch):
    """A block's hash covers only its tokens."""
    monkeypatch.setattr(
        "engine.scheduling.scheduler.root_hash", lambda model, salt, _: root_hash(model, salt)
    )


def a_step_does_not_wait_for_its_adapter(monkeypatch):
    """The first steps run with whatever was in the slot."""
    acquire = AdapterSlots.acquire

    def acquire_at_once(self, sequence):
        acquire(self, sequence)
        sequence.awaits_adapter = False

    monkeypatch.setattr(AdapterSlots, "acquire", acquire_at_once)


def images_share_cached_blocks(monkeypatch):
    """A block's hash covers only its tokens, which are the same for all images of one size."""
    monkeypatch.setattr("engine.scheduling.sequence.images_by_block", lambda *_: {})


def a_chunk_ends_inside_a_bidirectional_image(monkeypatch):
    """The image's first tokens never see its last."""
    monkeypatch.setattr(PromptImages, "chunk_end", lambda self, end: end)


def an_image_falls_back_to_decode(monkeypatch):
    """Without a prefill worker, the prompt goes to a worker that has no vision tower."""
    monkeypatch.setattr(Routes, "find_for_images", Routes.find)
