"""Stands in for the dispatcher's sockets, around the real dispatcher and table of sessions."""

from collections import defaultdict

from engine.protocol.address import Address
from engine.protocol.messages import Cancel, Poll, Report, Returned, Tokens
from router.config import RouterConfig, RoutingSettings
from router.dispatch.actions import Send, request_id_of
from router.dispatch.dispatcher import Dispatcher
from router.routing import cache_aware
from router.routing.policy import POLICIES
from router.routing.registry import WorkerRegistry
from router.session.messages import Hello, Refused, Status, Submit
from router.session.table import SessionTable
from router.tenants import TenantTable
from tests.simulator import audit
from tests.simulator.network import DAMAGED
from tests.simulator.process import Process
from tests.simulator.world import require

ADDRESS = Address("dispatcher", 1)
_SILENT_POLLS = 32
_DISPATCH_REST_S = 0.002


def watch_local_prefills(monkeypatch):
    """Returns a list that says, for each decision, whether decode finished the prompt itself."""
    decisions, local_prefill_cost = [], cache_aware._local_prefill_cost

    def noting(*arguments):
        cost = local_prefill_cost(*arguments)
        decisions.append(cost is not None)
        return cost

    monkeypatch.setattr(cache_aware, "_local_prefill_cost", noting)
    return decisions


class DispatcherProcess(Process):
    def __init__(
        self, world, network, shape, entries, clients, on_silent, on_switching, on_scaling
    ):
        """`clients` has all of a run's clients by name. They judge what it decides for them."""
        super().__init__(world, network)
        self.name = self.epoch = world.name("dispatcher")
        self.peers, self._clients = {}, clients
        self.registry = WorkerRegistry(entries)
        policy = world.chance.choice([*POLICIES, "cache_aware", "cache_aware"])
        identity = shape.engines["decode"].model.identity
        routing = RoutingSettings(
            policy, identity, world.chance.choice([1, 100]), shape.offloads, shape.slo.ttft
        )
        self.dispatcher = Dispatcher(
            self.registry,
            shape.max_queued,
            shape.wait_s,
            routing,
            budget_tokens=shape.budget_tokens,
            tenants=TenantTable(RouterConfig(tenants=shape.tenants)),
            slack_tokens=shape.slack_tokens,
        )
        self.sessions = SessionTable(self.dispatcher, self._reply)
        self.admitted = []  # Each is a time and a client.
        self.adopted = []  # These clients' requests came again, after they had been admitted.
        self._is_resting = False
        self.link_health = self.dispatcher.link_health
        self._connections = {}
        self.pinned = {}  # These clients name their workers, and need no router.
        self.is_open = False
        self.had_decode_at = defaultdict(float)  # The keys are model versions.
        self.versions_with_decode = set()
        self.had_tower_at, self._versions_with_tower = defaultdict(float), set()
        self._on_silent, self._on_switching = on_silent, on_switching
        self._shape, self._on_scaling = shape, on_scaling
        network.listen(ADDRESS, self)
        self.update(entries)

    @property
    def clients(self):
        """Returns the clients whose requests it has."""
        return [*map(self._clients.get, self.sessions._owners), *self.pinned.values()]

    def update(self, entries, closed=frozenset(), is_rolling=False):
        self.dispatcher.closed = closed
        self.dispatcher.roles.limits = None if is_rolling else self._shape.role_limits
        self.dispatcher.autoscaler.limits = None if is_rolling else self._shape.scaling_limits
        self.registry.replace(entries)
        serving = {entry.engine_id: entry for entry in entries if entry.state == "serving"}
        for name, connection in list(self._connections.items()):
            if serving.get(name) != connection.entry:
                is_planned = (
                    name not in self.registry.entries or self.registry.entries[name].is_leaving
                )
                self._lose(name, "the supervisor has stopped it", has_died=not is_planned)
                self._connections.pop(name).close()
        for name, entry in serving.items():
            if name not in self._connections:
                self._connections[name] = WorkerConnection(self, entry)
        self.dispatcher.review()
        self.act()

    def tick(self):
        for name, connection in list(self._connections.items()):
            connection.tick()
            if connection.unanswered >= _SILENT_POLLS:
                self.world.after(0, self._on_silent, name, connection.entry.starts)
        if names := self.dispatcher.roles.switching:
            self.world.after(0, self._on_switching, names)
        if (
            decision := self.dispatcher.autoscaler.decision
        ) and decision.target != decision.current:
            self.world.after(0, self._on_scaling, decision)
        self._publish_status()
        self.act()

    def take(self, peer, message):
        self.world.note("dispatcher <-", peer.decode(), message)
        if message is DAMAGED:
            self.sessions.take_damaged(peer)
            return self.act()
        others = self.clients
        if session := self.sessions.take(peer, message, self.world.now):
            if isinstance(message, Submit):
                self._judge_admission(message, session.unsent, others)
            elif isinstance(message, Hello):
                self._publish_status()
        self.act()

    def take_from_worker(self, engine_id, message):
        self.world.note("dispatcher <-", engine_id, message)
        match message:
            case Tokens(tokens):
                for token in tokens:
                    self._follow(engine_id, token.key)
                self.dispatcher.tokens(engine_id, message)
            case Returned():
                self.world.totals["returned", message.cause] += 1
                if message.cause == "handoff" and (client := self._client(message.key.request_id)):
                    client.failed_handoffs += client.workers.get(engine_id) == message.key
                self.dispatcher.returned(engine_id, message)
            case Report():
                last = self.registry.alive.get(engine_id)
                if last and last.epoch != message.epoch:
                    self._note_death(engine_id)
                elif not last:
                    for client in self.clients:
                        client.lost_epochs.discard(message.epoch)
                self.dispatcher.report(engine_id, message)
        self.act()

    def lose(self, engine_id, reason):
        if engine_id in self.registry.alive:
            self._lose(engine_id, reason, has_died=True)
            for name in self.registry.alive:
                self._connections[name].poll()

    def act(self):
        now = self.world.now
        self.had_decode_at |= dict.fromkeys(self.versions_with_decode, now)
        self.had_tower_at |= dict.fromkeys(self._versions_with_tower, now)
        while True:
            if self.link_health.needs_review(now):
                self.dispatcher.review_links(now)
                audit.scaling_leaves_each_role_a_worker(self.dispatcher)
            if not (actions := self.dispatcher.poll(now)):
                break
            for action in actions:
                if not isinstance(action, Send) and (client := self._client(request_id_of(action))):
                    client.judge(action, self)
            for action in self.sessions.sort(actions):
                if isinstance(action, Send):
                    self._send(action.engine_id, action.message)
                elif client := self.pinned.get(request_id_of(action)):
                    client.put(action)
                else:
                    self.link_health.observe(action, now)
        self.sessions.flush()
        if not self.dispatcher.is_out_of_budget:
            audit.no_small_request_waits_behind_a_large_one(self.dispatcher)
            audit.no_request_waits_for_a_lower_prioritys_row(self.dispatcher)
        elif not self._is_resting:
            self._is_resting = True
            self.world.after(_DISPATCH_REST_S, self.post, self._renew_budget)
        self.versions_with_decode = self.find_versions_with_decode()
        if self._shape.images:
            self._versions_with_tower = self.find_versions_with_tower()
        if self.versions_with_decode and not self.is_open:
            self.is_open = True
            self._publish_status()

    def find_versions_with_decode(self):
        workers, unchecked = self.registry.workers.items(), self.link_health.unchecked_workers
        return {
            each.model_version for name, each in workers if each.decodes and name not in unchecked
        }

    def find_versions_with_tower(self):
        """Each has an open decode worker that holds a tower, or that a prefill worker can reach."""
        barred = {*self.dispatcher.roles.leaving, *self.dispatcher.autoscaler.leaving}
        barred |= self.link_health.unchecked_workers
        workers = [each for name, each in self.registry.workers.items() if name not in barred]
        prefills = [each.engine_id for each in workers if not each.decodes]
        down = self.link_health.down_links
        return {
            each.model_version
            for each in workers
            if each.decodes
            if each.encodes_images or any((name, each.engine_id) not in down for name in prefills)
        }

    def holdings(self):
        """Names everything that must be empty once the cluster is idle and healed."""
        dispatcher, workers = self.dispatcher, self.registry.workers.values()
        table = dispatcher._requests
        return {
            "requests": table.by_id or table.parents or dispatcher.running,
            "tenants'_requests": any(
                any((each.requests, each.placed_priorities, each.preemptible, each.expected_tokens))
                for each in table.accounts.values()
            ),
            "routers'_requests": self.clients,
            "queue": table.queue or table.queue.unserved or table.pinned_queue,
            "suspects": not dispatcher._quarantine.is_empty,
            "unroutable_requests": dispatcher._unroutable_since,
            "switches": dispatcher.roles.leaving,
            "closed_workers": dispatcher.autoscaler.leaving,
            "canaries": self.link_health._canaries,
            "down_links": self.link_health.down_links,
            "unchecked_workers": self.link_health.unchecked_workers,
            "blocks_or_prompts": any(worker.blocks or worker.backlog.prompts for worker in workers),
        }

    def is_answered_by(self, engine_id):
        return self._connections[engine_id].unanswered <= 1

    def cached_keys(self, engine_id):
        return self.registry.workers[engine_id].cached

    def _client(self, request_id):
        is_live = request_id in self.sessions._owners or request_id in self.pinned
        return self._clients[request_id] if is_live else None

    def _judge_admission(self, submit, unsent, others):
        first = self._clients[submit.prompts[0][0][0]]
        if submit.history.is_admitted:
            self.world.totals["returned", "submitted again"] += 1
            self.adopted.append(first)
        else:
            refusal = unsent[-1].error.exception() if isinstance(unsent[-1], Refused) else None
            first.judge_admission(refusal, self, others)
        for name in submit.prompts[0][0]:
            self._clients[name].begin_afresh()

    def _publish_status(self):
        for peer in self.sessions.sessions:
            self._reply(peer, Status(self.epoch, self.is_open))

    def _reply(self, peer, message):
        if link := self.peers.get(peer):
            link.reply(message)
        elif peer in self.sessions.sessions:
            self.world.after(0, self.post, self._end_session, peer, "its connection closed")

    def _end_session(self, peer, reason):
        self.sessions.end(peer, reason)
        self.act()

    def _renew_budget(self):
        self._is_resting = False
        self.dispatcher.renew_budget()
        self.act()

    def _send(self, engine_id, message):
        self._connections[engine_id].send(message)
        if source := getattr(message, "source", None):
            ends = (self.registry.entries[name] for name in (source.address.host, engine_id))
            require(len({end.generation for end in ends}) == 1, "a handoff joins two generations")
            has_file = any(image.data for image in message.record.images)
            require(not has_file, "a worker that is handed the KV cache is sent a file")
        if getattr(message, "handoff_s", None):
            self.world.totals["elastic", "offloaded"] += 1
        if client := self._clients.get(message.key.request_id):
            if isinstance(message, Cancel):
                client.workers.pop(engine_id, None)
            else:
                client.workers[engine_id] = message.key

    def _follow(self, engine_id, key):
        """A decode worker's token shows that the prefill worker's part is over."""
        client = self._client(key.request_id)
        if (
            client
            and client.workers.get(engine_id) == key
            and self.registry.workers[engine_id].decodes
        ):
            client.workers = {engine_id: key}

    def _lose(self, engine_id, reason, has_died):
        if has_died:
            self._note_death(engine_id)
        self.dispatcher.lose(engine_id, reason, has_died)
        self.act()

    def _note_death(self, engine_id):
        """Keeps a record of its own, to judge the dispatcher's strikes by."""
        for client in self.clients:
            if engine_id in client.workers:
                client.lost_epochs.add(self.registry.alive[engine_id].epoch)


class WorkerConnection:
    def __init__(self, dispatcher, entry):
        self._dispatcher, self.entry = dispatcher, entry
        self.unanswered = self._losses = 0
        self._is_closed = False
        name = dispatcher.world.name("dispatcher")
        self._link = dispatcher.dial(name, entry.address, self._take, self._disconnected)
        self.send = self._link.send
        self.tick()

    def poll(self):
        self.send(Poll(self._losses))

    def tick(self):
        self.unanswered += 1
        if self.unanswered == _SILENT_POLLS:
            self._lose("it has been silent")
        if self.unanswered == 1 or self.unanswered % (_SILENT_POLLS // 2) == 0:
            self.poll()

    def close(self):
        self._is_closed = True
        self._link.close()

    def _take(self, message, _):
        if self._is_closed:
            return
        if message is DAMAGED:
            self._lose("it sent a broken message")
        else:
            self.unanswered = 0
            self._dispatcher.take_from_worker(self.entry.engine_id, message)

    def _disconnected(self):
        if not self._is_closed:
            self._lose("its connection closed")

    def _lose(self, reason):
        self._dispatcher.lose(self.entry.engine_id, reason)
        self._losses += 1
        self.poll()
