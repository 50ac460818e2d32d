"""`mcp` tools, between the official OpenAI client and a real MCP server."""

import json

import openai
import pytest

from tests.support.replies import stream_response


@pytest.fixture
def calls(cluster):
    cluster.mcp_calls.clear()
    return cluster.mcp_calls


def options(cluster, name="sky", **fields):
    tool = {"type": "mcp", "server_label": "w", "server_url": cluster.mcp_url} | fields
    choice = {"type": "mcp", "server_label": "w", "name": name}
    return {
        "input": "Hello",
        "tools": [tool],
        "tool_choice": choice,
        "temperature": 0,
        "max_output_tokens": 90,
    }


def test_a_tool_is_listed_and_called_and_the_model_sees_its_result(cluster, calls):
    given = options(cluster, require_approval="never", authorization="a-secret")
    kinds, final = stream_response(cluster, **given)
    assert [kind for kind in dict.fromkeys(kinds) if kind.startswith("mcp")] == [
        *("mcp_list_tools.in_progress", "mcp_list_tools.completed", "mcp_call.in_progress"),
        *("mcp_call_arguments.delta", "mcp_call_arguments.done", "mcp_call.completed"),
    ]
    listed, call, *answer = final.output
    assert [tool.name for tool in listed.tools] == ["sky", "broken"]
    assert call.output == f"It rains in {json.loads(call.arguments)['city']}."
    assert set(calls) == {("sky", "Bearer a-secret")}
    assert "a-secret" not in cluster.http.get(f"/v1/responses/{final.id}").text
    assert final.usage.output_tokens <= 90

    history = [{"role": "user", "content": "Hello"}, listed, call]
    again = cluster.client.responses.create(
        model="tiny", **given | {"input": history, "tool_choice": "auto"}
    )
    assert answer and again.output_text.startswith(final.output_text.rstrip("\ufffd"))


@pytest.mark.parametrize("is_approved", [True, False])
def test_by_default_a_call_waits_for_approval(cluster, calls, is_approved):
    first = cluster.client.responses.create(model="tiny", **options(cluster))
    _, request = first.output
    assert (request.type, request.name, calls) == ("mcp_approval_request", "sky", [])
    answer = {
        "type": "mcp_approval_response",
        "approval_request_id": request.id,
        "approve": is_approved,
    }
    follow = options(cluster) | {"input": [answer], "tool_choice": "auto", "max_output_tokens": 3}
    second = cluster.client.responses.create(model="tiny", previous_response_id=first.id, **follow)
    made = [item.approval_request_id for item in second.output if item.type == "mcp_call"]
    assert made == [request.id] * is_approved
    cluster.client.responses.create(
        model="tiny", previous_response_id=second.id, **follow | {"input": "On"}
    )
    assert len(calls) == is_approved


def test_filters_choose_the_tools_and_those_that_need_no_approval(cluster):
    create, read_only = cluster.client.responses.create, {"read_only": True}
    listed, *_ = create(model="tiny", **options(cluster, allowed_tools=read_only)).output
    assert [tool.name for tool in listed.tools] == ["sky"]
    for name, kind in (("sky", "mcp_call"), ("broken", "mcp_approval_request")):
        given = options(cluster, name, require_approval={"never": read_only})
        assert create(model="tiny", **given).output[1].type == kind


def test_a_failed_call_is_reported_and_the_answer_goes_on(cluster):
    kinds, final = stream_response(cluster, **options(cluster, "broken", require_approval="never"))
    assert "mcp_call.failed" in kinds
    assert (final.output[1].error.type, final.output[2].type) == (
        "mcp_tool_execution_error",
        "message",
    )


def test_no_call_is_made_beyond_max_tool_calls(cluster, calls):
    given = options(cluster, require_approval="never")
    reply = cluster.client.responses.create(model="tiny", max_tool_calls=0, **given)
    assert (calls, [item.type for item in reply.output]) == ([], ["mcp_list_tools", "message"])


def test_a_server_that_is_down_fails_the_request_with_its_label(cluster):
    given = options(cluster, server_url=cluster.deaf_url)
    with pytest.raises(openai.APIStatusError, match="'w' did not list its tools") as failure:
        cluster.client.responses.create(model="tiny", **given)
    assert failure.value.status_code == 424
    stream = cluster.http.post("/v1/responses", json=given | {"stream": True}).text
    assert "response.mcp_list_tools.failed" in stream and "event: response.failed" in stream


def test_only_a_listed_server_is_contacted(cluster, calls):
    for fields, message in (
        ({"server_url": f"{cluster.mcp_url}/../mcp"}, "not listed in `router.mcp_servers`"),
        ({"headers": {"Host": "other"}}, "header 'Host' cannot be sent"),
        ({"headers": {"A": "b\r\nC: d"}}, "header 'A' cannot be sent"),
    ):
        with pytest.raises(openai.BadRequestError, match=message):
            cluster.client.responses.create(
                model="tiny", **options(cluster, require_approval="never", **fields)
            )
    assert calls == []
