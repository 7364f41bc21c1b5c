"""Rollout servers for tests: our own, and a stand-in with the disk routes of vLLM or SGLang.

The stand-in really loads the folders that it is given. Its log-probs are transformers', so they check the exported
weights against another implementation.
"""

import json
import threading

import httpx2
import torch

import nextstate
from nextstate.inference.opening import open_generator
from nextstate.inference.world_model import PromptedModel
from nextstate.model.completion import Request
from nextstate.model.sampler import sampler_for
from nextstate.serving.app import create_app, server_for
from nextstate.serving.episodes import EpisodeOptions, Episodes
from nextstate.serving.listener import Limits, listen, url_of
from nextstate.simulator.simulator import Simulator
from tests import tiny
from tests.chat_server import ChatServer, Raw
from tests.serving.servers import until

_ONE_AT_A_TIME = threading.Lock()  # transformers patches its classes while it loads


class OwnServer:
    """What `nextstate serve --rollouts` runs, on a thread."""

    def __init__(self, folder, port=0):
        self.generator = open_generator(folder, live=True)
        episodes = Episodes(Simulator(PromptedModel(self.generator)), EpisodeOptions(), Limits())
        self._server, listener = (
            server_for(create_app(episodes, self.generator, rollouts=True)),
            listen("127.0.0.1", port),
        )
        self.url, self.port = url_of(listener), listener.getsockname()[1]
        self.http = httpx2.Client(base_url=self.url, timeout=120)
        self._thread = threading.Thread(target=self._server.run, args=([listener],))
        self._thread.start()
        until(lambda: self._server.started)

    def checksums(self):
        return self.http.post("/weight_checker", json={"action": "checksum"}).json()["checksums"]

    def stop(self):
        self._server.should_exit = True
        self._thread.join()
        self.generator.close()
        self.http.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


class RolloutServer(ChatServer):
    def __init__(self, kind, folder, deaf=False, refuses=lambda prompt: False):
        """A `deaf` one says that it has loaded new weights, and has not."""
        super().__init__(None)
        self.loads, self.prompts, self._deaf, self._refuses = [], [], deaf, refuses
        self._routes = {
            "vllm": {
                "/v1/completions": self._completions,
                "/collective_rpc": self._rpc,
                "/reset_prefix_cache": lambda _: self._load(self._pending),
            },
            "sglang": {
                "/generate": self._generate,
                "/update_weights_from_disk": lambda request: self._load(request["model_path"]),
            },
        }[kind]
        self._use(folder)

    def route(self, path, request):
        with _ONE_AT_A_TIME, torch.no_grad():
            return self._routes[path](request) if path in self._routes else Raw(404)

    def _use(self, folder):
        self._model, self._oracle = nextstate.load_model(folder, "cpu"), tiny.load_oracle(folder)

    def _rpc(self, request):
        """New weights count only once the cache is reset, as old prefixes would outlive them."""
        assert request["method"] == "reload_weights"
        self._pending = request["kwargs"]["weights_path"]
        return Raw(200, '{"results": [null]}')

    def _load(self, folder):
        self.loads.append(folder)
        if not self._deaf:
            self._use(folder)
        return Raw(200, "")

    def _sample(self, prompt, limit, seed, sampling, scale):
        assert (sampling["top_k"], sampling["repetition_penalty"]) == (-1, 1)
        self.prompts.append(prompt)
        request = Request(prompt, limit, sampling["temperature"], sampling["top_p"], seed)
        (completion,) = sampler_for(self._model, sampling["stop_token_ids"]).generate([request])
        tokens = completion.tokens
        logits = self._oracle(torch.tensor([prompt + tokens]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        logprobs = (logits / scale).log_softmax(-1)[range(len(tokens)), tokens].tolist()
        return tokens, logprobs, "stop" if tokens[-1] in sampling["stop_token_ids"] else "length"

    def _completions(self, request):
        if self._refuses(request["prompt"]):
            return Raw(400, '{"error": {"message": "maximum context length"}}')
        tokens, logprobs, ending = self._sample(request["prompt"], request["max_tokens"], request["seed"], request, 1)
        choice = {
            "finish_reason": ending,
            "token_ids": tokens if request.get("return_token_ids") else None,
            "logprobs": None if request.get("logprobs") is None else {"token_logprobs": logprobs},
        }
        return Raw(200, json.dumps({"choices": [choice]}))

    def _generate(self, request):
        if self._refuses(request["input_ids"]):
            return Raw(200, '{"meta_info": {"finish_reason": {"type": "abort"}}}')
        sampling = request["sampling_params"]
        tokens, logprobs, ending = self._sample(
            request["input_ids"],
            sampling["max_new_tokens"],
            sampling["sampling_seed"],
            sampling,
            sampling["temperature"],
        )
        meta = {"finish_reason": {"type": ending}}
        if request.get("return_logprob"):
            meta["output_token_logprobs"] = [[*pair, None] for pair in zip(logprobs, tokens, strict=True)]
        return Raw(200, json.dumps({"meta_info": meta}))
