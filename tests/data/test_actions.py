import json

import pytest

from nextstate.data.actions import canonical, command_action, kind_of, last_duration, tool_action, typed_lines
from nextstate.errors import UserError

CALL = {"name": "get_user", "arguments": {"name": "Zoé", "ids": [1, 2.5, None]}}


@pytest.mark.parametrize(
    "spelling",
    [
        CALL,
        json.dumps(CALL),
        json.dumps(CALL, separators=(",", ":")),
        f"\n{json.dumps(CALL, indent=2)}\n",
        {"arguments": CALL["arguments"], "name": "get_user"},
        {"name": "get_user", "arguments": json.dumps(CALL["arguments"])},
    ],
)
def test_every_spelling_of_a_call_has_one_canonical_form(spelling):
    expected = '{"name": "get_user", "arguments": {"name": "Zoé", "ids": [1, 2.5, null]}}'
    assert canonical(spelling) == canonical(expected) == tool_action("get_user", **CALL["arguments"]) == expected


@pytest.mark.parametrize(
    "spelling", [[{"duration": 5, "keystrokes": "echo é\n"}], '[{"keystrokes":"echo \\u00e9\\n","duration":5}]']
)
def test_every_spelling_of_keystrokes_has_one_canonical_form(spelling):
    action = canonical(spelling)
    assert action == command_action("echo é") == '[{"keystrokes": "echo é\\n", "duration": 5}]'
    assert (typed_lines(action), kind_of(action), last_duration(action)) == (["echo é"], "echo", 5)


@pytest.mark.parametrize(
    "text",
    ["ls  -l ", "[ -f a ] && echo b", '{"name":"Ada","op":"add"}', '{"name": "f", "arguments": {', "[]", "[" * 5000],
)
def test_other_text_stays_as_it_is(text):
    assert canonical(text) == text


@pytest.mark.parametrize("value", [None, 3, {"name": "f", "arguments": {"at": object()}}])
def test_a_value_that_is_no_action_is_named(value):
    with pytest.raises(UserError, match="an action"):
        canonical(value)
