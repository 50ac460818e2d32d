"""The dialect of /v1/responses, and its reply, which is built by the same steps as its stream."""

import sys
import time
from typing import Any, Literal

import msgspec

from router.api.dialect import Dialect, ReplyEncoder
from router.api.openai.chat import new_call_id
from router.api.openai.errors import Error, error_body
from router.api.openai.responses_body import (
    REFUSED_IN_RESPONSES,
    FunctionChoice,
    FunctionTool,
    ReasoningOptions,
    ResponsesBody,
    TextOptions,
)
from router.chat.parts import Arguments, CallEnd, CallStart, Content, Part, Reasoning
from router.client_json import Json, held_bytes
from router.errors import ApiError
from router.frontend.generation import Generation
from router.frontend.output_processor import FinishReason, OutputDelta

Status = Literal["in_progress", "completed", "incomplete", "failed"]
# Each type of item has a prefix for its id, and a stem for the names of its text's events.
_ITEMS = {
    "message": ("msg", "output_text"),
    "reasoning": ("rs", "reasoning_text"),
    "function_call": ("fc", "function_call_arguments"),
}


class Response(msgspec.Struct, kw_only=True):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    completed_at: int | None = None
    model: str
    status: Status = "in_progress"
    output: list[Json] = []
    error: Json | None = None
    incomplete_details: Json | None = None
    usage: Json | None = None
    # The remaining fields repeat the request.
    instructions: str | None
    max_output_tokens: int | None
    temperature: float
    top_p: float
    tools: tuple[FunctionTool, ...]
    tool_choice: str | FunctionChoice
    parallel_tool_calls: bool
    text: TextOptions
    reasoning: ReasoningOptions | None
    metadata: dict[str, str]
    store: bool = False
    previous_response_id: None = None
    truncation: Literal["disabled"] = "disabled"


class ResponsesEncoder(ReplyEncoder):
    def __init__(self, body: ResponsesBody, generation: Generation) -> None:
        self._generation = generation
        self._item: Json | None = None  # This output item is open, and `_texts` has its text.
        self._texts: list[str] = []
        self._finish: FinishReason | None = None
        self._events: list[bytes] = []
        self._sequence = 0
        params = generation.prepared.records[0].params
        self._response = Response(
            id=f"resp_{generation.request_id}",
            created_at=int(time.time()),
            model=generation.prepared.model,
            temperature=params.temperature,
            top_p=params.top_p,
            instructions=body.instructions,
            max_output_tokens=body.max_output_tokens,
            tools=body.tools,
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            text=body.text,
            reasoning=body.reasoning,
            metadata=body.metadata,
        )
        self.held_bytes = held_bytes(self._response)

    def add(self, delta: OutputDelta) -> int:
        self.stream_delta(delta)
        return sys.getsizeof(delta.text)

    def whole(self) -> list[bytes]:
        self.stream_end(None)
        return [msgspec.json.encode(self._response)]

    def stream_start(self) -> bytes:
        self._emit("response.created", response=self._response)
        self._emit("response.in_progress", response=self._response)
        return self._drain()

    def stream_delta(self, delta: OutputDelta) -> list[bytes]:
        self._finish = delta.finish_reason
        for part in delta.as_parts():
            self._take(part)
        return [events] if (events := self._drain()) else []

    def stream_end(self, error: ApiError | None) -> bytes:
        response, usage = self._response, self._generation.usage
        if not (error or self._item or response.output):
            self._open("message")  # Even an empty answer has a message.
        is_whole = not error and self._finish != "length"
        self._close("completed" if is_whole and not self._is_in_call() else "incomplete")
        response.usage = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        if error:
            details = _error_body(error).error
            code = "server_error" if error.status >= 500 else "invalid_prompt"
            response.status, response.error = "failed", {"code": code, "message": details.message}
            # OpenAI's client raises only if the event has an `error` field.
            self._emit("error", **response.error, param=details.param, error=details)
        elif is_whole:
            response.status, response.completed_at = "completed", int(time.time())
        else:
            response.status = "incomplete"
            response.incomplete_details = {"reason": "max_output_tokens"}
        self._emit(f"response.{response.status}", response=response)
        return self._drain()

    def _is_in_call(self) -> bool:
        return self._item is not None and self._item["type"] == "function_call"

    def _take(self, part: Part) -> None:
        match part:
            case Content(text) | Reasoning(text) if text:
                kind = "message" if isinstance(part, Content) else "reasoning"
                if not self._item or self._item["type"] != kind:
                    self._open(kind)
                self._add(text)
            case CallStart(name):
                self._open("function_call", call_id=new_call_id(), name=name, arguments="")
            case Arguments(text):
                self._add(text)
            case CallEnd():
                self._close("completed")

    def _open(self, kind: str, **fields: Any) -> None:
        self._close("incomplete" if self._is_in_call() else "completed")
        index = len(self._response.output)
        if kind == "message":
            fields |= {"content": [], "role": "assistant"}
        elif kind == "reasoning":
            fields |= {"content": [], "summary": []}
        name = f"{_ITEMS[kind][0]}_{self._generation.request_id}{index:04x}"
        self._item = item = {"id": name, "type": kind, "status": "in_progress", **fields}
        self._emit("response.output_item.added", output_index=index, item=item)
        if kind != "function_call":
            self._emit("response.content_part.added", **self._place(item), part=_part(kind, ""))

    def _add(self, text: str) -> None:
        assert self._item is not None
        self._texts.append(text)
        self._emit_text(self._item, "delta", delta=text)

    def _close(self, status: Status) -> None:
        if not (item := self._item):
            return
        text = "".join(self._texts)
        if item["type"] == "function_call":
            item["arguments"] = text
            self._emit_text(item, "done", name=item["name"], arguments=text)
        else:
            item["content"] = [part := _part(item["type"], text)]
            self._emit_text(item, "done", text=text)
            self._emit("response.content_part.done", **self._place(item), part=part)
        item["status"] = status
        self._emit("response.output_item.done", output_index=len(self._response.output), item=item)
        self._response.output.append(item)
        self._item, self._texts = None, []

    def _place(self, item: Json) -> Json:
        place = {"item_id": item["id"], "output_index": len(self._response.output)}
        return place if item["type"] == "function_call" else place | {"content_index": 0}

    def _emit_text(self, item: Json, stage: str, **fields: Any) -> None:
        fields |= {"logprobs": []} if item["type"] == "message" else {}
        self._emit(f"response.{_ITEMS[item['type']][1]}.{stage}", **self._place(item), **fields)

    def _emit(self, kind: str, **fields: Any) -> None:
        if self._generation.request.stream:
            data = msgspec.json.encode({"type": kind, "sequence_number": self._sequence, **fields})
            self._events.append(b"event: %s\ndata: %s\n\n" % (kind.encode(), data))
            self._sequence += 1

    def _drain(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def _part(kind: str, text: str) -> Json:
    part = {"type": _ITEMS[kind][1], "text": text}
    return part | {"annotations": [], "logprobs": []} if kind == "message" else part


def _error_body(error: ApiError) -> Error:
    return error_body(error.renamed({"messages": "input", "max_tokens": "max_output_tokens"}))


RESPONSES = Dialect(
    body_type=ResponsesBody,
    refused=REFUSED_IN_RESPONSES,
    to_request=ResponsesBody.to_request,
    encoder=ResponsesEncoder,
    error_body=_error_body,
    operation_id="respond",
    summary="Answer, and store nothing.",
    reply_type=Response,
    example={"input": "Hi", "max_output_tokens": 16},
)
