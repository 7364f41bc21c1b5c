"""One list of turns, written as each tool would log it."""

import json


def call_of(action):
    return {"name": "lookup", "arguments": {"key": action}}


def _rounds(turns):
    """One call, then two in parallel, and so on. Ids start again in each round, as they do in real logs."""
    position = 0
    while position < len(turns):
        width = 2 if position % 3 == 1 else 1
        yield [(f"call_{index}", *turn) for index, turn in enumerate(turns[position : position + width])]
        position += width


def openai_call(id, action):
    return {"id": id, "type": "function", "function": {"name": "lookup", "arguments": json.dumps({"key": action})}}


def openai(turns):
    messages = [{"role": "system", "content": "Be useful."}, {"role": "user", "content": "the goal"}]
    for calls in _rounds(turns):
        tool_calls = [openai_call(id, action) for id, action, _ in calls]
        messages.append({"role": "assistant", "content": "my reasoning", "tool_calls": tool_calls})
        messages += [{"role": "tool", "tool_call_id": id, "content": seen} for id, _, seen in reversed(calls)]
    return [{"messages": messages}]


def legacy(turns):
    messages = [{"role": "user", "content": "the goal"}]
    for calls in _rounds(turns):
        messages += [{"role": "assistant", "function_call": openai_call(i, a)["function"]} for i, a, _ in calls]
        messages += [{"role": "function", "name": "lookup", "content": seen} for _, _, seen in calls]
    return [{"messages": messages}]


def responses(turns):
    items = [{"role": "user", "content": [{"type": "input_text", "text": "the goal"}]}]
    for calls in _rounds(turns):
        items.append({"type": "reasoning", "summary": ["my reasoning"]})
        items += [{"type": "function_call", "call_id": i, **openai_call(i, a)["function"]} for i, a, _ in calls]
        items += [{"type": "function_call_output", "call_id": id, "output": seen} for id, _, seen in calls]
    return [{"input": items}]


def _anthropic_messages(turns):
    yield {"role": "user", "content": "the goal"}
    for number, calls in enumerate(_rounds(turns)):
        uses = [{"type": "tool_use", "id": f"{i}.{number}", "name": "lookup", "input": {"key": a}} for i, a, _ in calls]
        yield {"role": "assistant", "content": [{"type": "thinking", "thinking": "my reasoning"}, *uses]}
        results = [
            {"type": "tool_result", "tool_use_id": f"{id}.{number}", "content": [{"type": "text", "text": seen}]}
            for id, _, seen in reversed(calls)
        ]
        yield {"role": "user", "content": results}


def anthropic(turns):
    return [{"messages": list(_anthropic_messages(turns))}]


def claude_code(turns):
    entries = [
        {"type": message["role"], "sessionId": "s", "uuid": f"u{number}", "message": message}
        for number, message in enumerate(_anthropic_messages(turns))
    ]
    return [{"type": "summary", "summary": "my reasoning"}, *entries]


def sharegpt(turns):
    messages = [{"from": "human", "value": "the goal"}]
    for action, seen in turns:
        messages.append({"from": "function_call", "value": json.dumps(call_of(action))})
        messages.append({"from": "observation", "value": seen})
    return [{"conversations": messages}]


def tagged(turns):
    messages = [{"role": "user", "content": "the goal"}]
    for calls in _rounds(turns):
        text = "\n".join(f"<tool_call>\n{json.dumps(call_of(action))}\n</tool_call>" for _, action, _ in calls)
        messages.append({"role": "assistant", "content": f"<think>my reasoning</think>\n{text}"})
        text = "\n".join(f"<tool_response>\n{seen}\n</tool_response>" for _, _, seen in calls)
        messages.append({"role": "user", "content": text})
    return [{"messages": messages}]


def chatml(turns):
    return [
        {"text": "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in tagged(turns)[0]["messages"])}
    ]


def mini_swe_agent(turns):
    messages = [{"role": "user", "content": "the goal"}]
    for action, seen in turns:
        messages.append({"role": "assistant", "content": f"my reasoning\n```mswea_bash_command\n{action}\n```"})
        messages.append({"role": "user", "content": f"<returncode>0</returncode>\n<output>\n{seen}</output>"})
    return [{"messages": messages}]


def atif(turns):
    steps = [{"source": "user", "message": "the goal"}]
    for calls in _rounds(turns):
        tool_calls = [{"tool_call_id": i, "function_name": "lookup", "arguments": {"key": a}} for i, a, _ in calls]
        results = [{"source_call_id": id, "content": seen} for id, _, seen in reversed(calls)]
        steps.append(
            {
                "source": "agent",
                "message": "my reasoning",
                "tool_calls": tool_calls,
                "observation": {"results": results},
            }
        )
    return [{"schema_version": "ATIF-v1.6", "session_id": "s", "agent": {"name": "a"}, "steps": steps}]


def swe_agent(turns):
    history = [{"role": "user", "content": "a demonstration", "is_demo": True}, {"role": "user", "content": "the goal"}]
    steps = [{"action": action, "observation": seen, "thought": "my reasoning"} for action, seen in turns]
    return [{"environment": "main", "trajectory": steps, "history": history}]


def openhands(turns):
    events = [{"id": 0, "source": "user", "action": "message", "args": {"content": "the goal"}}]
    for calls in _rounds(turns):
        caused = [(len(events) + index, action, seen) for index, (_, action, seen) in enumerate(calls)]
        events += [{"id": i, "action": "run", "args": {"command": a, "thought": "my reasoning"}} for i, a, _ in caused]
        for cause, _, seen in reversed(caused):
            events.append({"id": len(events), "cause": cause, "observation": "run", "content": seen, "extras": {}})
    return events


def adp(turns):
    items = [{"class_": "text_observation", "content": "the goal", "source": "user"}]
    for action, seen in turns:
        arguments = {"key": json.dumps(action)}
        items.append({"class_": "api_action", "function": "lookup", "kwargs": arguments, "description": "my reasoning"})
        items.append({"class_": "text_observation", "content": seen, "source": "user"})
    return [{"id": "1", "content": items}]


def otlp_span(number, attributes, trace="t"):
    pairs = [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]
    return {"traceId": trace, "spanId": f"{trace}{number}", "startTimeUnixNano": str(8 + number), "attributes": pairs}


def tool_attributes(action, seen):
    return {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "lookup",
        "gen_ai.tool.call.arguments": json.dumps({"key": action}),
        "gen_ai.tool.call.result": seen,
    }


def otlp(turns):
    """A collector's file: one batch a line, in no order."""
    spans = [otlp_span(number, tool_attributes(*turn)) for number, turn in enumerate(turns)]
    return [{"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]} for span in reversed(spans)]


def tempo(turns):
    """Only model calls were traced, each with the history so far."""
    messages, spans = [{"role": "user", "parts": [{"type": "text", "content": "the goal"}]}], []
    for calls in _rounds(turns):
        parts = [{"type": "tool_call", "id": id, **call_of(action)} for id, action, _ in calls]
        messages.append({"role": "assistant", "parts": parts})
        parts = [{"type": "tool_call_response", "id": id, "response": seen} for id, _, seen in calls]
        messages.append({"role": "tool", "parts": parts})
        spans.append(otlp_span(len(spans), {"gen_ai.input.messages": json.dumps(messages)}))
    return [{"batches": [{"instrumentationLibrarySpans": [{"spans": spans}]}]}]


def jaeger(turns):
    spans = []
    for number, turn in enumerate(turns):
        tags = [{"key": key, "type": "string", "value": value} for key, value in tool_attributes(*turn).items()]
        spans.append({"traceID": "t", "spanID": str(number), "startTime": number, "tags": tags})
    return [{"data": [{"traceID": "t", "spans": spans}]}]


def agentworldbench(turns):
    prompts = [f"### Turn {n}\n**Action:**\n```json\n{action}\n```" for n, (action, _) in enumerate(turns, 1)]
    replies = [f"**Environment Observation:**\n{seen}" for _, seen in turns]
    row = {"task": "x/mcp", "id": 7, "system_str": "Simulate."}
    return [{**row, "prompt": prompts[:n], "response": replies[:n], "turn_idx": n} for n in (1, len(turns), 2)]


def table(turns):
    return [{"episode": "e", "task": "the goal", "action": action, "observation": seen} for action, seen in turns]


def droidbot(turns):
    screens = ["home", *(seen for _, seen in turns)]
    states = [{"state_str": f"s{n}", "views": [{"parent": -1, "text": text}]} for n, text in enumerate(screens)]
    events = [
        {"tag": f"{n:03}", "start_state": f"s{n}", "stop_state": f"s{n + 1}", "event": {"event_type": "key", "name": a}}
        for n, (a, _) in enumerate(turns)
    ]
    return states + events


def asciinema(turns):
    lines = [{"version": 3, "term": {"cols": 80, "rows": 24}}, [0.1, "o", "$ "]]
    for action, seen in turns:
        lines += [[1.0, "i", f"{action}\r"], [0.1, "o", f"\r\n{seen}\r\n$ "]]
    return lines


def _unique(turns):
    """The same rounds, for formats whose ids never repeat."""
    for number, calls in enumerate(_rounds(turns)):
        yield [(f"{id}.{number}", action, seen) for id, action, seen in calls]


def _two_sided(turns, opening, asks, answers):
    messages = [opening]
    for calls in _unique(turns):
        messages += [asks([(id, {"key": a}) for id, a, _ in calls]), *answers([(i, s) for i, _, s in calls[::-1]])]
    return messages


def gemini(turns):
    def asks(calls):
        parts = [{"functionCall": {"id": id, "name": "lookup", "args": args}} for id, args in calls]
        return {"role": "model", "parts": [{"text": "my reasoning", "thought": True}, *parts]}

    def answers(results):
        parts = [{"functionResponse": {"id": id, "name": "lookup", "response": {"output": s}}} for id, s in results]
        return [{"role": "user", "parts": parts}]

    return [{"contents": _two_sided(turns, {"role": "user", "parts": [{"text": "the goal"}]}, asks, answers)}]


def bedrock(turns):
    def asks(calls):
        parts = [{"toolUse": {"toolUseId": id, "name": "lookup", "input": args}} for id, args in calls]
        return {"role": "assistant", "content": parts}

    def answers(results):
        parts = [{"toolResult": {"toolUseId": id, "content": [{"text": seen}]}} for id, seen in results]
        return [{"role": "user", "content": parts}]

    return [{"messages": _two_sided(turns, {"role": "user", "content": [{"text": "the goal"}]}, asks, answers)}]


def _langchain_messages(turns):
    def asks(calls):
        return {"type": "ai", "content": "", "tool_calls": [{"name": "lookup", "args": a, "id": i} for i, a in calls]}

    def answers(results):
        return [{"type": "tool", "content": seen, "tool_call_id": id} for id, seen in results]

    return _two_sided(turns, {"type": "human", "content": "the goal"}, asks, answers)


def langchain(turns):
    return [{"type": message["type"], "data": message} for message in _langchain_messages(turns)]


def pydantic_ai(turns):
    def asks(calls):
        parts = [{"part_kind": "tool-call", "tool_name": "lookup", "args": a, "tool_call_id": i} for i, a in calls]
        return {"kind": "response", "parts": [{"part_kind": "thinking", "content": "my reasoning"}, *parts]}

    def answers(results):
        parts = [{"part_kind": "tool-return", "content": seen, "tool_call_id": id} for id, seen in results]
        return [{"kind": "request", "parts": parts}]

    parts = [
        {"part_kind": "system-prompt", "content": "Be useful."},
        {"part_kind": "user-prompt", "content": "the goal"},
    ]
    return _two_sided(turns, {"kind": "request", "parts": parts}, asks, answers)


def vercel(turns):
    def asks(calls):
        parts = [{"type": "tool-call", "toolCallId": id, "toolName": "lookup", "input": args} for id, args in calls]
        return {"role": "assistant", "content": [{"type": "reasoning", "text": "my reasoning"}, *parts]}

    def answers(results):
        parts = [{"type": "tool-result", "toolCallId": i, "output": {"type": "text", "value": s}} for i, s in results]
        return [{"role": "tool", "content": parts}]

    return _two_sided(turns, {"role": "user", "content": "the goal"}, asks, answers)


def vercel_ui(turns):
    parts = [
        {"type": "tool-lookup", "toolCallId": f"c{n}", "state": "output-available", "input": {"key": a}, "output": seen}
        for n, (a, seen) in enumerate(turns)
    ]
    opening = {"role": "user", "parts": [{"type": "text", "text": "the goal"}]}
    return [opening, {"role": "assistant", "parts": [{"type": "step-start"}, *parts]}]


def vercel_steps(turns):
    steps = []
    for calls in _unique(turns):
        parts = [{"type": "tool-call", "toolCallId": i, "toolName": "lookup", "input": {"key": a}} for i, a, _ in calls]
        parts += [{"type": "tool-result", "toolCallId": id, "output": seen} for id, _, seen in calls]
        steps.append({"content": parts, "finishReason": "tool-calls"})
    return [{"steps": steps}]


def codex(turns):
    items = [
        {"type": "message", "role": "user", "content": "<environment_context>"},
        {"role": "user", "content": "the goal"},
    ]
    for calls in _unique(turns):
        items += [{"type": "function_call", "call_id": i, **openai_call(i, a)["function"]} for i, a, _ in calls]
        items += [{"type": "function_call_output", "call_id": id, "output": seen} for id, _, seen in calls[::-1]]
    opening = [
        {"type": "session_meta", "payload": {"id": "s"}},
        {"type": "event_msg", "payload": {"type": "task_started"}},
    ]
    return opening + [{"type": "response_item", "payload": item} for item in items]


def gemini_cli(turns):
    """Each message is written again when its calls have their results."""
    lines = [{"sessionId": "s", "projectHash": "p"}, {"id": "u", "type": "user", "content": [{"text": "the goal"}]}]
    for number, calls in enumerate(_unique(turns)):
        asked = [{"id": id, "name": "lookup", "args": {"key": action}} for id, action, _ in calls]
        results = [[{"functionResponse": {"id": id, "response": {"output": seen}}}] for id, _, seen in calls]
        done = [call | {"result": result} for call, result in zip(asked, results, strict=True)]
        lines += [{"id": f"m{number}", "type": "gemini", "toolCalls": listed} for listed in (asked, done)]
        lines.append({"$set": {"lastUpdated": "now"}})
    return lines


def inspect(turns):
    """Compaction has left only the last round in `messages`."""
    rounds = list(_unique(turns))
    events = [
        {"event": "tool", "id": id, "function": "lookup", "arguments": {"key": a}, "result": f"attachment://{id}"}
        for calls in rounds
        for id, a, _ in calls
    ]
    asked = [{"id": id, "function": "lookup", "arguments": {"key": action}} for id, action, _ in rounds[-1]]
    messages = [{"role": "assistant", "content": "my reasoning", "tool_calls": asked}]
    messages += [{"role": "tool", "tool_call_id": id, "function": "lookup", "content": s} for id, _, s in rounds[-1]]
    sample = {"id": 1, "epoch": 1, "input": "the goal", "target": "", "messages": messages, "events": events}
    sample["attachments"] = {id: seen for calls in rounds for id, _, seen in calls}
    return [{"version": 2, "eval": {"task": "t", "model": "m"}, "samples": [sample]}]


def openinference(turns):
    """The last call is only in its tool's span."""
    attributes, spans = (
        {"llm.input_messages.0.message.role": "user", "llm.input_messages.0.message.content": "the goal"},
        [],
    )
    for number, (action, seen) in enumerate(turns):
        spans.append(otlp_span(len(spans), attributes))
        output = json.dumps({"type": "tool", "data": {"content": seen, "type": "tool", "tool_call_id": f"c{number}"}})
        tool = {"tool.name": "lookup", "input.value": repr({"key": action}), "output.value": output}
        spans.append(otlp_span(len(spans), tool))
        asked, answered = (f"llm.input_messages.{2 * number + offset}.message" for offset in (1, 2))
        attributes = attributes | {
            f"{asked}.role": "assistant",
            f"{asked}.tool_calls.0.tool_call.id": f"c{number}",
            f"{asked}.tool_calls.0.tool_call.function.name": "lookup",
            f"{asked}.tool_calls.0.tool_call.function.arguments": json.dumps({"key": action}),
            f"{answered}.role": "tool",
            f"{answered}.tool_call_id": f"c{number}",
            f"{answered}.content": seen,
        }
    return spans


def _time(number):
    return f"2026-01-01T00:00:{number:02}Z"


def langsmith(turns):
    runs = [{"id": "r", "trace_id": "r", "run_type": "chain", "start_time": _time(0), "inputs": {"input": "the goal"}}]
    for number, (action, seen) in enumerate(turns, 1):
        run = {"id": f"r{number}", "trace_id": "r", "parent_run_id": "r"}
        inputs = {"input": repr({"key": action})}
        runs.append(run | {"run_type": "tool", "name": "lookup", "start_time": _time(number), "inputs": inputs})
        runs.append(run | {"operation": "patch", "outputs": {"output": seen}})
    return runs


def langfuse(turns):
    """The tools were not traced, and the trace's output has the last turn."""
    messages = _langchain_messages(turns)
    model = {"id": "o", "traceId": "t", "type": "GENERATION", "startTime": _time(1), "input": json.dumps(messages[:3])}
    trace = {"id": "t", "projectId": "p", "timestamp": _time(0), "input": None}
    return [{"trace": trace | {"output": json.dumps(json.dumps({"messages": messages}))}, "observations": [model]}]


def openai_traces(turns):
    spans = [
        {"object": "trace.span", "id": f"s{n}", "trace_id": "t", "started_at": _time(n + 1)}
        | {"span_data": {"type": "function", "name": "lookup", "input": json.dumps({"key": action}), "output": seen}}
        for n, (action, seen) in enumerate(turns)
    ]
    return [{"object": "trace", "id": "t"}, *reversed(spans)]


def toolbench(turns):
    return [{"answer_generation": {"query": "the goal", "train_messages": [legacy(turns)[0]["messages"]]}}]


def toolbench_tree(turns):
    node = None
    for action, seen in reversed(turns):
        given = {"node_type": "Action Input", "description": json.dumps({"key": action}), "observation": seen}
        node = {
            "node_type": "Action",
            "description": "lookup",
            "children": [given | {"children": [node] if node else []}],
        }
    return [{"tree": {"tree": {"children": [node]}}, "answer_generation": {"query": "the goal"}}]


def toolllama(turns):
    messages = [{"from": "user", "value": "the goal"}]
    for action, seen in turns:
        text = f"\nThought: my reasoning\nAction: lookup\nAction Input: {json.dumps({'key': action})}"
        messages += [{"from": "assistant", "value": text}, {"from": "function", "value": seen}]
    return [{"conversations": messages}]


def intercode(turns):
    steps = [{"action": action, "observation": seen} for action, seen in turns]
    return [{"0": {"environment": "ic_bash", "query": "the goal", "trajectory": steps}}]


def native(turns):
    return [{"version": 1, "id": "a", "domain": "d", "turns": [{"action": a, "observation": o} for a, o in turns]}]


WRITERS = {
    openai: "openai-chat",
    legacy: "openai-chat",
    responses: "openai-chat",
    anthropic: "anthropic",
    claude_code: "claude-code",
    sharegpt: "sharegpt",
    tagged: "tagged-tool-calls",
    chatml: "tagged-tool-calls",
    mini_swe_agent: "mini-swe-agent",
    atif: "atif",
    swe_agent: "swe-agent",
    openhands: "openhands",
    adp: "adp",
    otlp: "otel",
    tempo: "otel",
    jaeger: "otel",
    agentworldbench: "agentworldbench",
    table: "table",
    droidbot: "droidbot",
    asciinema: "asciinema",
    gemini: "gemini",
    bedrock: "anthropic",
    langchain: "langchain",
    pydantic_ai: "pydantic-ai",
    vercel: "vercel-ai",
    vercel_ui: "vercel-ai",
    vercel_steps: "vercel-ai",
    codex: "codex",
    gemini_cli: "gemini-cli",
    inspect: "inspect",
    openinference: "otel",
    langsmith: "langsmith",
    langfuse: "langfuse",
    openai_traces: "openai-traces",
    toolbench: "toolbench",
    toolbench_tree: "toolbench",
    toolllama: "toolbench",
    intercode: "intercode",
    native: "trajectory",
}


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def pairs(trajectory):
    return [(turn.action, turn.observation) for turn in trajectory.turns]
