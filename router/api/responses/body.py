"""The body of /v1/responses, and its conversion to the internal request."""

from types import MappingProxyType
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from router.api.openai.fields import (
    REFUSED,
    Count,
    JsonSchema,
    ResponseFormat,
    SamplingFields,
    StructuredOutputs,
    TopLogprobs,
)
from router.api.parsing import Refused
from router.api.responses.items import InputItem, to_messages
from router.api.responses.tools import NamedTool, Toolbox, ToolDefinition
from router.chat.conversation import Conversation, ConversationMessage, ToolMode
from router.chat.tools.base import MAX_TOOLS
from router.client_json import Json
from router.errors import ApiError
from router.frontend.request import GenerateRequest

REFUSED_IN_RESPONSES: Refused = MappingProxyType(
    {
        **REFUSED,
        "conversation": (),
        "background": (False,),
        "prompt": (),
        "context_management": ([],),
        "image": (),
        "previous_input_messages": ([],),
    }
)


class TextFormat(msgspec.Struct, frozen=True, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class TextOptions(msgspec.Struct, frozen=True):
    format: TextFormat | None = TextFormat("text")


class ReasoningOptions(msgspec.Struct, frozen=True):
    effort: str | None = None


class ResponsesBody(SamplingFields, frozen=True, kw_only=True):
    input: str | list[InputItem] = msgspec.field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    max_output_tokens: Count | None = None
    tools: Annotated[tuple[ToolDefinition, ...], Meta(max_length=MAX_TOOLS)] = ()
    tool_choice: ToolMode | NamedTool = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: Annotated[int, Meta(ge=0)] | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions | None = None
    enable_thinking: bool | None = None
    include_reasoning: bool = True
    include: tuple[str, ...] = ()
    top_logprobs: TopLogprobs = 0
    metadata: dict[str, str] = msgspec.field(default_factory=dict)
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)

    @property
    def own_items(self) -> list[InputItem]:
        if isinstance(self.input, str):
            return [InputItem(role="user", content=self.input)]
        return self.input

    def to_request(self, items: list[InputItem], toolbox: Toolbox) -> GenerateRequest:
        """`items` is the whole conversation, with what earlier responses have stored."""
        if not (messages := to_messages(items)):
            raise ApiError(400, "`input` has no message.", "input")
        if self.instructions:
            messages.insert(0, ConversationMessage("system", self.instructions))
        chat = Conversation(
            messages=messages,
            tools=tuple(toolbox.tools),
            tool_choice=toolbox.choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=(self.reasoning.effort or "") if self.reasoning else "",
            may_think=self.enable_thinking,
            may_drop_turns=self.truncation == "auto",
            template_kwargs=self.chat_template_kwargs,
        )
        # Every other value of `include` is about items that we never write.
        has_logprobs = "message.output_text.logprobs" in self.include
        return msgspec.structs.replace(
            self.base_request(chat),
            max_tokens=self.max_output_tokens,
            logprobs=self.top_logprobs if has_logprobs else None,
            include_reasoning=self.include_reasoning,
        )

    def format_fields(self) -> dict[str, StructuredOutputs | None]:
        fields = super().format_fields()
        if given := self.text.format:
            wanted = ResponseFormat(given.type, JsonSchema(given.schema))
            fields["text"] = wanted.as_structured("text")
        return fields
