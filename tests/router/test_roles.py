import pytest

from router.chat.templates.roles import TemplateRoles
from router.chat.templates.template import ChatTemplate
from tests.support.models import byte_tokenizer

FAIL, LATER_SYSTEM = "{{ raise_exception('No') }}", "m.role == 'system' and not loop.first"
RULES = {
    "any order": ("false", ""),
    "system first": (LATER_SYSTEM, FAIL),
    "later systems dropped": (LATER_SYSTEM, "{% continue %}"),
    "alternating": ("m.role != ['user', 'assistant'][loop.index0 % 2]", FAIL),
    "a user": ("'user' not in messages | map(attribute='role')", FAIL),
}
ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}


@pytest.mark.parametrize(
    ("rule", "roles", "prompt"),
    [
        ("any order", "sduasu", "s0 s1 u2 a3 s4 u5"),
        ("system first", "sduasu", "s0+1 u2 a3 u4 u5"),
        ("later systems dropped", "sduasu", "s0+1 u2 a3 u4 u5"),
        ("alternating", "sduasu", "u0+1+2 a3 u4+5"),
        ("alternating", "aau", "u a0+1 u2"),
        ("a user", "s", "s0 u"),
    ],
)
def test_every_message_is_shown_where_it_stands(rule, roles, prompt):
    condition, action = RULES[rule]
    check = f"{{% if {condition} %}}{action}{{% endif %}}"
    source = "{% for m in messages %}" + check + "{{ m.role[0] + m.content }} {% endfor %}"
    template = ChatTemplate(byte_tokenizer(), source)
    chat = [{"role": ROLES[role], "content": str(at)} for at, role in enumerate(roles)]
    text = template.render(TemplateRoles(template).fit(chat), {})
    assert text.replace("\n\n", "+").strip() == prompt
