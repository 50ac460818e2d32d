"""Templates with the habits of published ones get a chat in a form that they can show."""

import pytest
from transformers import PreTrainedTokenizerBase

from router.chat.renderer import ChatRenderer
from router.chat.templates.default import default_template
from router.chat.templates.template import ChatTemplate
from router.chat.tools.registry import TOOL_FORMATS, deepseek_marker
from tests.router.test_chat_renderer import ASK, HISTORY, TOOLS, chat_request
from tests.router.test_tool_formats import each_call, template, write

CALLS = [("weather", {"city": "Köln"}), ("time", {})]
ASKED, MADE, WET, NOON = HISTORY
ARGUMENTS = "{{ f.arguments | tojson }}"
NINE = "{{ c.id if c.id | length == 9 else raise_exception('Nine characters') }}"
SHOWS_ID = ("{{ m.content or '' }}", "{{ m.tool_call_id }}{{ m.content or '' }}")
KIMI_CALL = (
    f"<|tool_call_begin|>{{{{ c.id }}}}<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|>"
)
KIMI = f"<|tool_calls_section_begin|>{each_call(KIMI_CALL)}<|tool_calls_section_end|>"
MISTRAL_OBJECT = f'{{"name": "{{{{ f.name }}}}", "arguments": {ARGUMENTS}, "id": "{NINE}"}}'
MISTRAL = f"[TOOL_CALLS][{each_call(MISTRAL_OBJECT, ', ')}]"
MISTRAL_V11 = each_call(f"[TOOL_CALLS]{{{{ f.name }}}}[CALL_ID]{NINE}[ARGS]{ARGUMENTS}")
MISTRAL_V13 = each_call(f"[TOOL_CALLS]{{{{ f.name }}}}[ARGS]{ARGUMENTS}")
GEMMA = each_call(
    "<|tool_call>call:{{ f.name }}{{ '{' }}{% for k, v in f.arguments.items() %}{{ k }}:{{ v }}"
    "{% endfor %}}<tool_call|>"
)
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"


def render(source, messages=HISTORY, parsers=(None, None), **fields):
    chat_template = ChatTemplate(PreTrainedTokenizerBase(chat_template=source), None)
    request = chat_request(messages=messages, **fields)
    return ChatRenderer(chat_template, *parsers).render(request.prompt)[:2]


@pytest.mark.parametrize(
    ("name", "named", "calls", "ids"),
    [
        ("kimi_k2", None, KIMI, ["functions.weather:0", "functions.time:1", "functions.weather:2"]),
        ("mistral", None, MISTRAL, ["call00000", "call00001", "call00002"]),
        ("mistral_v11", "mistral", MISTRAL_V11, ["call00000", "call00001", "call00002"]),
        ("mistral_v13", None, MISTRAL_V13, ["call00000", "call00001", "call00002"]),
    ],
)
def test_calls_get_the_models_own_ids_and_results_the_calls_order(name, named, calls, ids):
    messages = [ASKED, MADE, NOON, WET, MADE, {"role": "tool", "content": "dry"}]
    text, expected = render(
        template(calls).replace(*SHOWS_ID), messages, (named, None), tools=TOOLS
    )
    assert expected.tool_use.format is TOOL_FORMATS[name]
    assert f"[assistant]{write(name, *CALLS)}[tool]{ids[0]}wet[tool]{ids[1]}noon" in text
    assert text.endswith(f"[tool]{ids[2]}dry[assistant]")


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("lfm2", "List of tools: [{{ tools | tojson }}]" + PLAIN),
        ("granite", "{{ tools | tojson }}Write <|tool_call|>.<|end_of_role|>" + PLAIN),
        ("phi4_mini_json", "{{ messages[0].tools }}<|/tool|>" + PLAIN),
    ],
)
def test_a_template_that_lists_tools_but_writes_no_calls_gets_them_as_content(name, source):
    text, _ = render(source, tools=TOOLS)
    assert text.endswith(f"[user]Hi[assistant]{write(name, *CALLS)}[tool]wet[tool]noon")
    assert text.count('"required": ["city"]') == 1
    assert "function_name" not in text


def test_mistrals_roles_alternate_around_calls_and_keep_the_system_message():
    source = (
        "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
        "{{ raise_exception('No') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
        "{% for m in messages if m.role != 'system' or messages[-1].role == 'user' %}"
        f"[{{{{ m.role }}}}]{{{{ m.content }}}}{MISTRAL_V13}{{% endfor %}}"
    )
    system, remark = {"role": "system", "content": "Be"}, {"role": "assistant", "content": "So"}
    text, _ = render(source, [system, ASKED, remark, MADE, WET, NOON, *HISTORY])
    made = f"{write('mistral_v13', *CALLS)}[tool]wet[tool]noon"
    assert text == f"[user]Hi[assistant]So{made}[assistant]OK.[user]Be\n\nHi[assistant]{made}"


@pytest.mark.parametrize(
    ("turn_end", "shown"), [("", "HiSo<|tool_call>"), ("|", "Hi|<|tool_call>")]
)
def test_text_beside_gemmas_calls_never_comes_after_their_results(turn_end, shown):
    source = (
        "{{ tools | tojson }}{% for m in messages if m.role != 'tool' %}"
        f"{{% if m.tool_calls %}}{GEMMA}{{{{ messages[-1].content }}}}{{% endif %}}"
        f"{{{{ m.content }}}}{turn_end}{{% endfor %}}"
    )
    text, expected = render(source, [ASKED, MADE | {"content": "So"}, WET, NOON], tools=TOOLS)
    assert expected.tool_use.format is TOOL_FORMATS["gemma4"]
    assert shown in text and text.endswith(f"noon{turn_end}")


def test_a_template_that_knows_no_references_is_shown_their_targets():
    source = (
        "{% for t in tools or [] %}{{ t.function.description }}"
        "{{ t.function.parameters.properties | tojson }}{% endfor %}"
    ) + template(MISTRAL_V13, lists_tools=False)
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}
    listed = {"a": {"anyOf": [{"const": 1}, {"type": "null"}], "default": None}}
    schema = {"properties": listed | {"b": {"$ref": "#/$defs/node"}}, "$defs": {"node": node}}
    text, _ = render(source, ASK, tools=[{"function": {"name": "f", "parameters": schema}}])
    assert text.startswith(
        '{"a": {"default": "null", "type": "number", "nullable": true, "enum": [1]}, "b": {"type":'
        ' "object", "properties": {"next": {"type": "object", "properties": {"next": {"$ref":'
    )


BLOCKS = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "[THINK]{{ m.content[0].thinking }}[/THINK]{{ m.content[1].text }}{% endif %}{% endfor %}"
)
TWO_EFFORTS = (
    "{{ raise_exception('No') if reasoning_effort | default('none') not in ('none', 'high') }}"
    "{{ reasoning_effort }} "
)
CHANNEL = PLAIN + "{# <channel|> #}"
THOUGHT = [*ASK, {"role": "assistant", "content": "So", "reasoning": "Hm"}, *ASK]


@pytest.mark.parametrize(
    ("source", "fields", "ending", "is_open"),
    [
        (BLOCKS, {"messages": THOUGHT}, "Hi[THINK]Hm[/THINK]SoHi", False),
        (BLOCKS, {"enable_thinking": False}, "Hi[THINK][/THINK]", None),
        (TWO_EFFORTS + BLOCKS, {"reasoning_effort": "low"}, "high Hi", False),
        (TWO_EFFORTS + BLOCKS, {"reasoning_effort": "none"}, "none Hi", False),
        (CHANNEL, {"enable_thinking": False}, "Hi", False),
        (PLAIN + "<|channel>thought\n<channel|>", {}, "<channel|>", None),
        (CHANNEL + "<|channel>thought\n", {}, "<|channel>thought", True),
    ],
)
def test_reasoning_is_shown_and_switched_as_the_template_needs(source, fields, ending, is_open):
    text, expected = render(source, **{"messages": ASK} | fields)
    assert text.endswith(ending)
    assert (expected.thinking and expected.thinking.is_open) == is_open


def test_deepseek_v32_gets_a_template_in_place_of_its_script():
    source = default_template(None, has_dsml_token=True)
    start, user, assistant, end = map(
        deepseek_marker, ["begin of sentence", "User", "Assistant", "end of sentence"]
    )
    assert render(source, ASK)[0] == f"{start}{user}Hi{assistant}</think>"
    made = MADE | {"tool_calls": MADE["tool_calls"][:1], "reasoning": "Hm"}
    text, expected = render(source, [ASKED, made, WET], tools=TOOLS, enable_thinking=True)
    assert text.endswith(
        f"</functions>\n{user}Hi{assistant}<think>Hm</think>\n\n{write('deepseek_v32', CALLS[0])}"
        f"{end}\n\n<function_results>\n<result>wet</result>\n</function_results>\n\n<think>"
    )
    assert expected.thinking.is_open and expected.tool_use.format is TOOL_FORMATS["deepseek_v32"]
    assert "Hm" not in render(source, [ASKED, made, WET, ASKED], enable_thinking=True)[0]
    assert default_template(None, has_dsml_token=False) is None
