"""A chat template's renderer, with the tokens that mark the parts and the end of its answers."""

from router.chat.renderer import ChatRenderer
from router.chat.templates.template import ChatTemplate
from router.config import ServedModel
from router.frontend.tokenizer import Tokenizer


class ChatFormat:
    def __init__(self, template: ChatTemplate, served: ServedModel, tokenizer: Tokenizer) -> None:
        self.renderer = ChatRenderer(
            template,
            served.tool_call_parser,
            served.reasoning_parser,
            served.default_chat_template_kwargs,
        )
        format, ids_of = self.renderer.tool_format, tokenizer.added_ids
        self.marker_ids = ids_of(self.renderer.markers)
        # Some checkpoints do not list the token with which the model waits for a tool's result.
        ends = (*served.defaults.eos_token_ids, *ids_of(format.stop_markers).values())
        inner = ids_of(format.inner_markers).values()
        self.eos_token_ids = tuple(each for each in dict.fromkeys(ends) if each not in inner)
