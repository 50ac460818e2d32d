"""The reply of /v1/responses, which is built by the same steps as its stream."""

import secrets
import sys
import time
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from router.api.dialect import ReplyEncoder, named_event
from router.api.openai.chat import new_call_id, token_logprob
from router.api.openai.custom_tools import custom_input
from router.api.openai.errors import Error, error_body
from router.api.responses.body import ReasoningOptions, TextOptions
from router.api.responses.tools import NamedTool, ToolDefinition, ToolOrigin
from router.api.responses.turn import Turn
from router.chat.parts import Arguments, CallEnd, CallStart, Content, Part, Reasoning
from router.client_json import Json, held_bytes
from router.errors import ApiError
from router.frontend.event_reader import Usage
from router.frontend.generation import Generation
from router.frontend.output_processor import FinishReason, OutputDelta

Status = Literal["in_progress", "completed", "incomplete", "failed"]
# Each type of item has a prefix for its id, and a stem for the names of its text's events.
_ITEMS = {
    "message": ("msg", "output_text"),
    "reasoning": ("rs", "reasoning_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
    "mcp_list_tools": ("mcpl", ""),
    "mcp_call": ("mcp", "mcp_call_arguments"),
    "mcp_approval_request": ("mcpr", ""),
}
_TEXT_ITEMS = ("message", "reasoning")
_LOGPROB_BYTES = 400


class Response(msgspec.Struct, kw_only=True):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    completed_at: int | None = None
    model: str = ""
    status: Status = "in_progress"
    output: list[Json] = []
    error: Json | None = None
    incomplete_details: Json | None = None
    usage: Json | None = None
    # The remaining fields repeat the request.
    instructions: str | None
    max_output_tokens: int | None
    temperature: float = 1
    top_p: float = 1
    tools: tuple[ToolDefinition, ...]
    tool_choice: str | NamedTool
    parallel_tool_calls: bool
    text: TextOptions
    reasoning: ReasoningOptions | None
    metadata: dict[str, str]
    store: bool
    previous_response_id: str | None
    truncation: Literal["auto", "disabled"]


class ResponsesEncoder(ReplyEncoder):
    """With MCP tools, it writes several generations, and the items that come between them."""

    keeps_streamed_reply = True  # The last event repeats all of it.

    def __init__(self, turn: Turn, request_id: str) -> None:
        body, self._is_stream = turn.body, turn.body.stream
        # The request's id is in the logs, so it must not be enough to open a stored response.
        self._id = request_id + secrets.token_hex(10)
        self._store, self._origins = turn.store, turn.toolbox.origins
        self._earlier_keys, self._earlier_bytes = turn.earlier_keys, turn.earlier_bytes
        self._own_input = turn.own_input
        self._usages: list[Usage] = []
        self._item: Json | None = None  # This output item is open, and `_texts` has its text.
        self._texts: list[str] = []
        self._logprobs: list[Any] = []  # These belong to the open message.
        self._sent_logprobs = self._sequence = 0
        self._events: list[bytes] = []
        self._indices: dict[str, int] = {}  # Each item's id leads to its place in the output.
        self.finish_reason: FinishReason | None = None
        self.mcp_calls: list[Json] = []  # These items have their arguments, and wait for a result.
        self.response = Response(
            id=f"resp_{self._id}",
            created_at=int(time.time()),
            instructions=body.instructions,
            max_output_tokens=body.max_output_tokens,
            tools=tuple(replace(tool, authorization=None, headers=None) for tool in body.tools),
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            text=body.text,
            reasoning=body.reasoning,
            metadata=body.metadata,
            store=turn.own_input is not None,
            previous_response_id=body.previous_response_id,
            truncation=body.truncation,
        )
        self.held_bytes = held_bytes(self.response) + len(self._own_input or b"")

    @property
    def output_tokens(self) -> int:
        return sum(usage.completion_tokens for usage in self._usages)

    def follow(self, generation: Generation) -> None:
        """The deltas now come from this generation."""
        self._usages.append(generation.usage)
        self._vocabulary, response = generation.prepared.vocabulary, self.response
        params = generation.prepared.records[0].params
        response.temperature, response.top_p = params.temperature, params.top_p
        response.model = generation.prepared.model
        if params.logprobs is not None:
            self.token_bytes = _LOGPROB_BYTES * (1 + params.logprobs)

    def add(self, delta: OutputDelta) -> int:
        self.stream_delta(delta)
        return sys.getsizeof(delta.text) + self.token_bytes

    def whole(self) -> list[bytes]:
        self.stream_end(None)
        return [msgspec.json.encode(self.response)]

    def stream_start(self) -> bytes:
        self._emit("response.created", response=self.response)
        self._emit("response.in_progress", response=self.response)
        return self.drain()

    def stream_delta(self, delta: OutputDelta) -> list[bytes]:
        self.finish_reason, parts = delta.finish_reason, delta.as_parts()
        texts = [part.text for part in parts if isinstance(part, Content)]
        if delta.token.logprob and len(texts) == len(parts):
            if any(texts):
                self._continue("message")
            if not self._item or self._item["type"] == "message":
                self._logprobs.append(token_logprob(delta.token, self._vocabulary))
        for part in parts:
            self._take(part)
        if delta.finish_reason:
            self._close("completed" if delta.finish_reason != "length" else "incomplete", False)
        return [events] if (events := self.drain()) else []

    def stream_end(self, error: ApiError | None) -> bytes:
        response, is_whole = self.response, not error and self.finish_reason != "length"
        if not (error or self._item or response.output):
            self._open("message")  # Even an empty answer has a message.
        self._close("completed" if is_whole else "incomplete", False)
        while self.mcp_calls:
            self.end_item(self.mcp_calls.pop(0), "incomplete")
        response.usage = _usage(self._usages)
        if error:
            details = responses_error(error).error
            code = "server_error" if error.status >= 500 else "invalid_prompt"
            response.status, response.error = "failed", {"code": code, "message": details.message}
            # OpenAI's client raises only if the event has an `error` field.
            self._emit("error", **response.error, param=details.param, error=details)
        elif is_whole:
            response.status, response.completed_at = "completed", int(time.time())
        else:
            response.status = "incomplete"
            response.incomplete_details = {"reason": "max_output_tokens"}
        response.store = not error and self._save()
        self._emit(f"response.{response.status}", response=response)
        return self.drain()

    def add_item(self, kind: str, **fields: Any) -> Json:
        index = len(self.response.output)
        name = f"{_ITEMS[kind][0]}_{self._id}{index:04x}"
        item = {"id": name, "type": kind, "status": "in_progress", **fields}
        self.response.output.append(item)
        self._indices[name] = index
        self._emit("response.output_item.added", output_index=index, item=item)
        if kind in ("mcp_list_tools", "mcp_call"):
            self._emit(f"response.{kind}.in_progress", **self._place(item))
        return item

    def end_item(self, item: Json, status: Status) -> None:
        item["status"] = status
        if item["type"] in ("mcp_list_tools", "mcp_call") and status != "incomplete":
            self._emit(f"response.{item['type']}.{status}", **self._place(item))
        self._emit("response.output_item.done", output_index=self._indices[item["id"]], item=item)

    def drain(self) -> bytes:
        """Returns the events that have not been sent."""
        events, self._events = self._events, []
        return b"".join(events)

    def _continue(self, kind: str) -> None:
        if not self._item or self._item["type"] != kind:
            self._open(kind)

    def _take(self, part: Part) -> None:
        match part:
            case Content(text) | Reasoning(text) if text:
                self._continue("message" if isinstance(part, Content) else "reasoning")
                self._add(text)
            case CallStart(name):
                origin = self._origins.get(name) or ToolOrigin("function_call", name)
                self._open(origin.item_type, **_call_fields(origin))
            case Arguments(text):
                self._add(text)
            case CallEnd():
                self._close("completed", True)

    def _open(self, kind: str, **fields: Any) -> None:
        self._close("completed", False)
        if kind == "message":
            fields |= {"content": [], "role": "assistant"}
        elif kind == "reasoning":
            fields |= {"content": [], "summary": []}
        self._item = item = self.add_item(kind, **fields)
        if kind in _TEXT_ITEMS:
            self._emit("response.content_part.added", **self._place(item), part=_part(kind, "", []))

    def _add(self, text: str) -> None:
        item = self._item
        assert item is not None
        self._texts.append(text)
        if item["type"] == "message":
            new, self._sent_logprobs = self._logprobs[self._sent_logprobs :], len(self._logprobs)
            self._emit_text(item, "delta", delta=text, logprobs=new)
        elif item["type"] != "custom_tool_call":  # Its input is known only from whole arguments.
            self._emit_text(item, "delta", delta=text)

    def _close(self, status: Status, is_call_whole: bool) -> None:
        if not (item := self._item):
            return
        kind, text, logprobs = item["type"], "".join(self._texts), self._logprobs
        self._item, self._texts, self._logprobs, self._sent_logprobs = None, [], [], 0
        if kind in _TEXT_ITEMS:
            item["content"] = [part := _part(kind, text, logprobs)]
            scores = {"logprobs": logprobs} if kind == "message" else {}
            self._emit_text(item, "done", text=text, **scores)
            self._emit("response.content_part.done", **self._place(item), part=part)
            return self.end_item(item, status)
        if kind == "custom_tool_call":
            item["input"] = text = custom_input(text)
            self._emit_text(item, "delta", delta=text)
            self._emit_text(item, "done", input=text)
        else:
            item["arguments"] = text
            self._emit_text(item, "done", name=item["name"], arguments=text)
        if kind == "mcp_call" and is_call_whole:
            self.mcp_calls.append(item)
        else:
            self.end_item(item, status if is_call_whole else "incomplete")

    def _save(self) -> bool:
        if self._own_input is None:
            return False
        response, encode = self.response, msgspec.json.encode
        own = {f"{response.id} input": self._own_input}
        own |= {item["id"]: encode([item]) for item in response.output}
        data = encode(response)
        if self._earlier_bytes + len(data) + sum(map(len, own.values())) > self._store.most_bytes:
            return False
        self._store.save(response.id, data, self._earlier_keys, own)
        return True

    def _place(self, item: Json) -> Json:
        place = {"item_id": item["id"], "output_index": self._indices[item["id"]]}
        return place | {"content_index": 0} if item["type"] in _TEXT_ITEMS else place

    def _emit_text(self, item: Json, stage: str, **fields: Any) -> None:
        if stem := _ITEMS[item["type"]][1]:
            self._emit(f"response.{stem}.{stage}", **self._place(item), **fields)

    def _emit(self, kind: str, **fields: Any) -> None:
        if self._is_stream:
            self._events.append(named_event(kind, {"sequence_number": self._sequence, **fields}))
            self._sequence += 1


def responses_error(error: ApiError) -> Error:
    return error_body(error.renamed({"messages": "input", "max_tokens": "max_output_tokens"}))


def _part(kind: str, text: str, logprobs: list[Any]) -> Json:
    part = {"type": _ITEMS[kind][1], "text": text}
    return part | {"annotations": [], "logprobs": logprobs} if kind == "message" else part


def _call_fields(origin: ToolOrigin) -> Json:
    if origin.item_type.startswith("mcp"):
        return {"server_label": origin.group, "name": origin.name, "arguments": ""}
    text_field = "input" if origin.item_type == "custom_tool_call" else "arguments"
    namespace = {"namespace": origin.group} if origin.group else {}
    return {"call_id": new_call_id(), "name": origin.name, text_field: "", **namespace}


def _usage(usages: list[Usage]) -> Json:
    prompt, cached, output, reasoning = (
        sum(getattr(usage, f"{name}_tokens") for usage in usages)
        for name in ("prompt", "cached", "completion", "reasoning")
    )
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": prompt + output,
    }
