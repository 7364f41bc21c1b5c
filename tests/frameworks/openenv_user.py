"""What a test runs in OpenEnv's own environment, which has none of nextstate's dependencies installed."""

import socket
import sys
import threading
from contextlib import contextmanager

import httpx
import uvicorn
from openenv import GenericEnvClient
from openenv.core import MCPToolClient

from nextstate.frameworks.openenv import openenv_app


@contextmanager
def served(app):
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def call(name, **arguments):
    return {"type": "call_tool", "tool_name": name, "arguments": arguments}


def main(manual_app, manual_client, text_url):
    read, names = call("get_reservation_details", reservation_id="M20IZO"), {}
    exec(manual_app, names)
    with served(names["app"]) as url:
        exec(manual_client.replace("http://localhost:8001", url), names)
        assert (names["result"].done, names["result"].reward) == (True, 1)
        assert httpx.post(f"{url}/nextstate/num_tasks", json={"split": "test"}).json()["num_tasks"] == 1

        with GenericEnvClient(base_url=url).sync() as one, GenericEnvClient(base_url=url).sync() as other:
            assert one.reset(seed=1).observation["text"] == other.reset(index=0).observation["text"] != ""
            one.step(call("cancel_reservation", reservation_id="M20IZO"))
            changed, unchanged = one.step(read).observation, other.step(read).observation
            assert ("cancelled" in changed["result"], "cancelled" in unchanged["result"]) == (True, False)
            assert (changed["metadata"]["source"], unchanged["metadata"]["source"]) == ("derived", "recorded")
            last = [other.step(read) for _ in range(3)]
            assert [(each.done, each.reward) for each in last] == [(False, None), (False, None), (True, 0)]
            unsure = one.step(call("search_direct_flight", origin="SEA", destination="MIA", date="2031-01-01"))
            assert (unsure.done, unsure.reward) == (True, None) and "unsure" in unsure.observation["error"]["message"]

        with MCPToolClient(base_url=url).sync() as client:
            assert {"cancel_reservation", "done"} <= {tool.name for tool in client.list_tools()}
            client.reset(split="test")
            assert "M20IZO" in str(client.call_tool("get_reservation_details", reservation_id="M20IZO"))

    with served(openenv_app(text_url)) as url, GenericEnvClient(base_url=url).sync() as client:
        client.reset()
        assert [client.step({"text": text}).observation["text"] for text in "ab"] == ["a", "a|b"]
        assert (client.state()["step_count"], client.step({"text": "done"}).done) == (2, True)
    assert "torch" not in sys.modules


if __name__ == "__main__":
    main(*sys.argv[1:])
