import pytest

from llmft import metrics
from tests.data.support import assistant


def calls(*pairs):
    return [assistant("", tool_calls=[{"function": {"name": name, "arguments": given}} for name, given in pairs])]


def judged(function, completion, response):
    extras = {}
    (value,) = function(completions=[completion], response=[response], log_extra=extras.__setitem__)
    return value, {name.partition("/")[2]: own for name, (own,) in extras.items()}


@pytest.mark.parametrize(
    ("found", "wanted", "expected"),
    [
        (calls(("f", {"a": 1.0, "b": [2]})), calls(("f", '{"b": [2], "a": 1}')), (1, 1, 1)),
        (calls(("g", {}), ("f", {})), calls(("f", {}), ("g", {})), (1, 1, 1)),
        (calls(("f", {"a": True})), calls(("f", {"a": 1})), (1, 1, 0)),
        (calls(("f", {"a": "1"})), calls(("f", {"a": 1})), (1, 1, 0)),
        (calls(("f", {}), ("f", {})), calls(("f", {})), (1, 0, 0)),
        ([assistant("No.")], calls(("f", {})), (0, 0, 0)),
        (calls(("f", {})), [assistant("No.")], (0, None, None)),
        ([assistant("Sorry.")], "No.", (1, None, None)),
    ],
)
def test_tool_calls(found, wanted, expected):
    functions = (metrics.tool_decision, metrics.tool_name, metrics.tool_arguments)
    assert tuple(judged(function, found, wanted)[0] for function in functions) == expected


def test_json_by_field():
    wanted = '{"total": 3, "shop": {"name": "A", "vat id": null}, "items": [{"n": 1}, {"n": 2}]}'
    found = '<think>{}</think>{"items": [{"n": 1.0}, {"n": 5}], "total": 3, "shop": {"name": "A"}, "extra": 1}'
    by_field = {"total": 1, "shop.name": 1, "shop.vat_id": 0, "items.n": 0.5}
    assert judged(metrics.json_fields, found, wanted) == (3 / 6, by_field)
    assert judged(metrics.json_fields, "Sure!", {"total": 3}) == (0, {"total": 0})
    assert judged(metrics.json_fields, "[1, 3]", "[1, 2]") == (0.5, {})
    assert judged(metrics.json_fields, "{}", "No JSON.") == (None, {})
