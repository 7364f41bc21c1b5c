"""Chat logs: the code that all chat formats share, and the OpenAI, Anthropic and ShareGPT formats."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nextstate.data.importers.episode import Call, CallResult, LoggedEpisode, tool_call, tool_result, tool_schemas
from nextstate.data.importers.format import Context, LogFormat
from nextstate.data.importers.records import BadRecord, all_objects, decoded, dig, first, get, need, objects, text_of

Message = dict[str, Any]
MESSAGE_KEYS = ("messages", "conversations", "conversation", "traj", "trajectory", "history", "chat", "input")
_WRAPPERS = ("request", "body")
_TOOL_KEYS = ("tools", "functions", "available_tools")
_ROLES = {
    **dict.fromkeys(("assistant", "gpt", "model", "ai", "agent", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "function_response"), "tool"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("system", "developer", "exit"), "system"),
}
# Items of OpenAI's Responses API have a type in place of a role.
_ITEM_ROLES = {"function_call": "assistant", "reasoning": "assistant", "function_call_output": "tool"}
_CALL_BLOCKS = ("tool_use", "server_tool_use", "mcp_tool_use")


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and (
        isinstance(value.get("role"), str) or (isinstance(value.get("from"), str) and "value" in value)
    )


def find_messages(record: Any) -> list[Any] | None:
    """Find a record's list of messages, which Parquet and CSV often store as a JSON string."""
    if isinstance(record, list):
        return record if any(map(is_message, record[:2])) else None
    if isinstance(record, dict):
        if type(messages := record.get("messages")) is list and (not messages or is_message(messages[0])):
            return messages
        for key in MESSAGE_KEYS + _WRAPPERS:
            if key in record:
                record[key] = decoded(record[key])  # once, however many formats ask
                if (messages := find_messages(record[key])) is not None:
                    return messages
    return None


def need_messages(record: Any) -> list[Message]:
    if (messages := find_messages(record)) is None:
        raise BadRecord("no list of messages, each with a `role`")
    return all_objects(messages, "the messages")


def role_of(message: Message) -> str:
    name = message.get("role") or message.get("from")
    role = _ROLES.get(name.lower()) if type(name) is str else _ITEM_ROLES.get(text_of(message.get("type")))
    if role is None:
        # Skipping the message could give its result to another call.
        raise BadRecord("a message has no `role`" if name is None else f"unknown role {text_of(name)[:40]!r}")
    return role


def content_of(message: Any) -> Any:
    if type(message) is not dict:
        return None
    content = message.get("content")
    return message.get("value") if content is None else content


def walk(
    episode: LoggedEpisode, messages: list[Message], read: Callable[[Message, str], Sequence[Call | CallResult]]
) -> int:
    """Pair the calls and results that `read` finds in each message, and return how often the user spoke.

    Call ids repeat within an episode, so a result can answer only the run of assistant messages just before it.
    """
    calls: list[Call] = []
    results: list[CallResult] = []
    spoke, previous = 0, ""
    for message in messages:
        role = role_of(message)
        if role == "assistant" and previous != "assistant" and (calls or results):
            episode.add_round(calls, results)
            calls, results = [], []
        found = read(message, role)
        for item in found:
            if isinstance(item, CallResult):
                results.append(item)
            elif results:  # a server's tool answers inside the assistant's message
                episode.add_round(calls, results)
                calls, results = [item], []
            else:
                calls.append(item)
        if role == "user" and not found:
            spoke += 1
            episode.task = episode.task or text_of(content_of(message))
        previous = role
    episode.add_round(calls, results)
    return spoke


def conversation(record: Any, read: Callable[[Message, str], Sequence[Call | CallResult]]) -> LoggedEpisode:
    episode = LoggedEpisode(label=text_of(first(record, "id", "instance_id", "uuid", "task_id")))
    episode.simulated = dig(record, "simulated") is True
    spoke = walk(episode, need_messages(record), read)
    if spoke > 1 and dig(record, "task_id") is not None:
        # In a dialogue the opening line is not the goal, and trials of one task must land in one pool.
        episode.task = f"task {text_of(record['task_id'])}"
    holder = first(record, *_WRAPPERS) if dig(record, "messages") is None else None
    episode.tools = tool_schemas(first(holder, *_TOOL_KEYS) or first(record, *_TOOL_KEYS))
    return episode


def chat_format(
    name: str, convert: Callable[[Any, Context], list[LoggedEpisode]], is_marked: Callable[[Any], bool]
) -> LogFormat:
    """Define a chat format. A chat without calls fits every such format, so `--format` may name any of them."""

    def is_whole(record: Any, context: Context) -> bool:
        return is_marked(record) or (context.options.format == name and find_messages(record) is not None)

    return LogFormat(name, convert, is_whole, is_piece=lambda record, context: is_message(record))


def _function(call: dict[str, Any], id: Any = None) -> Call:
    function = get(call, "function", dict) or get(call, "custom", dict) or call
    arguments = function.get("arguments")
    return tool_call(function.get("name"), arguments or first(function, "args", "parameters", "input"), id)


def read_blocks(content: Any) -> Iterator[Call | CallResult]:
    """The calls and results among Anthropic content blocks. Text and thinking are the agent's own."""
    for block in content if isinstance(content, list) else []:
        kind = dig(block, "type")
        if kind in _CALL_BLOCKS:
            yield tool_call(block.get("name"), block.get("input"), block.get("id"))
        elif isinstance(kind, str) and kind.endswith("tool_result"):
            yield tool_result(block.get("content"), id=need(block, "tool_use_id", str))


def read_message(message: Message, role: str) -> Sequence[Call | CallResult]:
    content = content_of(message)
    if role == "tool":
        id = message.get("tool_call_id") or message.get("call_id") or dig(message, "tool_call_ids", 0)
        return [tool_result(message.get("output") if content is None else content, message.get("name"), id)]
    if role == "assistant":
        if message.get("tool_calls"):
            return [_function(call, call.get("id")) for call in objects(message, "tool_calls")]
        if message.get("function_call"):
            return [_function(get(message, "function_call", dict))]
        if message.get("type") == "function_call":
            return [_function(message, message.get("call_id"))]
        if first(message, "role", "from") in ("function_call", "tool_call"):
            calls = decoded(content)
            calls = calls if isinstance(calls, list) else [calls]
            return [_function(call) if isinstance(call, dict) else Call(text_of(call)) for call in calls]
    return list(read_blocks(content)) if type(content) is list else []


def call_style(messages: list[Any]) -> str:
    """How the first structured call is written: `openai`, `anthropic`, or nothing if there is none."""
    for message in messages:
        if type(message) is dict:
            if message.get("tool_calls") or message.get("function_call"):
                return "openai"
            content = message.get("content")
            if type(content) is list and any(dig(block, "type") in _CALL_BLOCKS for block in content):
                return "anthropic"
    return ""


def _convert(record: Any, context: Context) -> list[LoggedEpisode]:
    return [conversation(record, read_message)]


def _convert_sharegpt(record: Any, context: Context) -> list[LoggedEpisode]:
    parallel = 0

    def read(message: Message, role: str) -> list[Call | CallResult]:
        """LLaMA-Factory answers a list of parallel calls with one message that holds a list of results."""
        nonlocal parallel
        found = list(read_message(message, role))
        if role == "tool" and parallel > 1:
            results = decoded(content_of(message))
            if isinstance(results, list) and len(results) == parallel:
                found = [tool_result(result) for result in results]
        parallel = len(found) if role == "assistant" else 0
        return found

    return [conversation(record, read)]


def _is_sharegpt(record: Any) -> bool:
    return dig(find_messages(record), 0, "from") is not None


def _is_anthropic(record: Any) -> bool:
    return call_style(find_messages(record) or []) == "anthropic"


SHAREGPT = chat_format("sharegpt", _convert_sharegpt, _is_sharegpt)
ANTHROPIC = chat_format("anthropic", _convert, _is_anthropic)
OPENAI = chat_format("openai-chat", _convert, lambda record: find_messages(record) is not None)
