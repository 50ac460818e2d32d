"""The chat template that is used if the cluster file names none."""

import string

from router.chat.tools.registry import DSML, HARMONY_FORMAT, TOOL_FORMATS, deepseek_marker

# DeepSeek-V3.2 has a Python script in place of a template, and we run no code from a checkpoint.
# This writes the turns, calls and results as that script does, but explains the tools in our words.
_DEEPSEEK_V32 = r"""
{%- set reasons = thinking is true or enable_thinking is true %}
{%- set chat = namespace(last_user=-1) %}
{%- for m in messages if m.role != 'system' %}
    {%- if m.role == 'user' %}{% set chat.last_user = loop.index0 %}{% endif %}
{%- endfor %}
{{- '$BOS' }}
{#- Any later system message is not shown, so the router gives it the user's role. #}
{{- messages[0].content if messages[0].role == 'system' else '' }}
{%- if tools %}
    {{- '\n\n## Tools\n\nTools can help you to answer. To call one or more, put a block of this' }}
    {{- ' form into your reply:\n<${DSML}function_calls>\n<${DSML}invoke name="TOOL">\n' }}
    {{- '<${DSML}parameter name="KEY" string="true|false">VALUE</${DSML}parameter>\n...\n' }}
    {{- '</${DSML}invoke>\n...\n</${DSML}function_calls>\n\n' }}
    {{- 'A string has string="true", and is written as it is, with no quotes and no escapes.' }}
    {{- ' Any other value has string="false", and is written as JSON.\n\n' }}
    {{- 'The results come back in <function_results>. If thinking is on, think about them' }}
    {{- ' between <think> and </think> before you go on.\n\n' }}
    {{- 'These are the tools, each with the JSON schema of its parameters:\n<functions>\n' }}
    {%- for tool in tools %}{{ tool.function | tojson + '\n' }}{% endfor %}
    {{- '</functions>\n' }}
{%- endif %}
{%- for m in messages if m.role != 'system' %}
    {%- set thinks = reasons and loop.index0 >= chat.last_user %}
    {%- set answer = '<think>' if thinks else '</think>' %}
    {%- set is_answered = add_generation_prompt or not loop.last %}
    {%- if m.role == 'user' %}
        {{- '$USER' + m.content + ('$ASSISTANT' + answer if is_answered else '') }}
    {%- elif m.role == 'tool' %}
        {%- if loop.first or loop.previtem.role != 'tool' %}
            {{- '\n\n<function_results>' }}
        {%- endif %}
        {{- '\n<result>' + m.content + '</result>' }}
        {%- if loop.last or loop.nextitem.role != 'tool' %}
            {{- '\n</function_results>' + ('\n\n' + answer if is_answered else '') }}
        {%- endif %}
    {%- else %}
        {%- if loop.first or loop.previtem.role == 'assistant' %}
            {{- '$ASSISTANT' + answer }}
        {%- endif %}
        {{- ((m.reasoning_content or '') + '</think>' if thinks else '') + m.content }}
        {%- for call in m.tool_calls %}
            {{- '\n\n<${DSML}function_calls>' if loop.first else '' }}
            {{- '\n<${DSML}invoke name="' + call.function.name + '">\n' }}
            {%- for key, value in call.function.arguments.items() %}
                {{- '' if loop.first else '\n' }}
                {{- '<${DSML}parameter name="' + key + '" string="' }}
                {{- 'true">' + value if value is string else 'false">' + value | tojson }}
                {{- '</${DSML}parameter>' }}
            {%- endfor %}
            {{- '\n</${DSML}invoke>' + ('\n</${DSML}function_calls>' if loop.last else '') }}
        {%- endfor %}
        {{- '$EOS' }}
        {%- if loop.last and add_generation_prompt %}{{ '$ASSISTANT' + answer }}{% endif %}
    {%- endif %}
{%- else %}
    {%- if add_generation_prompt %}
        {{- '$ASSISTANT' + ('<think>' if reasons else '</think>') }}
    {%- endif %}
{%- endfor %}
"""


def default_template(
    published: str | dict[str, str] | None, has_dsml_token: bool
) -> str | dict[str, str] | None:
    """Of the models that are served, only DeepSeek-V3.2 has that token and no template."""
    if not published:
        return _deepseek_v32() if has_dsml_token else None
    if isinstance(published, str) and TOOL_FORMATS[HARMONY_FORMAT].is_in_source(published):
        # gpt-oss's template quotes a tool's result, so that a file's every line break is escaped.
        # OpenAI's own renderer, which vLLM uses, shows the result as it is.
        return published.replace("message.content|tojson", "message.content")
    return published


def _deepseek_v32() -> str:
    return string.Template(_DEEPSEEK_V32).substitute(
        DSML=DSML,
        BOS=deepseek_marker("begin of sentence"),
        EOS=deepseek_marker("end of sentence"),
        USER=deepseek_marker("User"),
        ASSISTANT=deepseek_marker("Assistant"),
    )
