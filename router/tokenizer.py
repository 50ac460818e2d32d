"""From text and chats to token ids."""

from typing import Any

from transformers import AutoTokenizer

from engine.errors import ConfigError
from router.detokenizer import Vocabulary
from router.errors import ApiError, too_long

# Arguments of transformers' own function. Through them a client could run its own template.
_RESERVED_KWARGS = frozenset(
    [
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversation",
        "messages",
        "return_assistant_tokens_mask",
        "tokenize",
    ]
)


class Tokenizer:
    def __init__(self, folder: str, chat_template: str | None) -> None:
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend = self._tokenizer.backend_tokenizer
        except Exception as error:  # Its loaders raise many types, bare Exception among them.
            reason = " ".join(str(error).split())[:300]
            raise ConfigError(f"tokenizer: cannot load the one in {folder}: {reason}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self._longest_token = max(map(len, self._backend.get_vocab()))
        self._vocabularies = {skip: Vocabulary(self._backend, skip) for skip in (False, True)}
        if chat_template:
            self._tokenizer.chat_template = chat_template
            self._check_template()

    def encode(self, text: str, add_special_tokens: bool, limit: int, param: str) -> list[int]:
        if len(text) > limit * self._longest_token:  # Spares us tokenizing megabytes.
            raise too_long(limit, f"your prompt has {len(text)} characters", param)
        # The batch form releases the GIL.
        encodings = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encodings[0].ids)

    def vocabulary(self, skip_special_tokens: bool) -> Vocabulary:
        return self._vocabularies[skip_special_tokens]

    def render_chat(
        self,
        messages: list[dict[str, Any]],
        add_generation_prompt: bool,
        continue_final_message: bool,
        kwargs: dict[str, Any],
    ) -> str:
        template = self._tokenizer.chat_template
        if not template:
            raise ApiError(
                400,
                "This model has no chat template. Use /v1/completions, or set `chat_template` in"
                " the cluster file.",
                "messages",
            )
        if reserved := sorted(_RESERVED_KWARGS & kwargs.keys()):
            raise ApiError(400, f"`{reserved[0]}` cannot be set here.", "chat_template_kwargs")
        if "developer" not in str(template):
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **kwargs,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ApiError(400, f"The chat template failed: {error}", "messages") from error
        return str(text)

    def _check_template(self) -> None:
        try:
            self.render_chat([{"role": "user", "content": "Hello"}], True, False, {})
        except ApiError as error:
            raise ConfigError(f"chat_template: {error.__cause__}") from error
