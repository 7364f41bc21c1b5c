"""The MODEL that a user names, opened for serving."""

from typing import NamedTuple

from nextstate.data.messages import Template
from nextstate.errors import UserError
from nextstate.serving.completion import Completer
from nextstate.serving.limits import Limits
from nextstate.simulator.loading import check_source, is_url
from nextstate.simulator.simulator import Simulator


class Backend(NamedTuple):
    """One model for episodes and for chat. Closing the simulator frees it."""

    simulator: Simulator
    completer: Completer
    template: Template


def open_backend(
    model: str,
    limits: Limits,
    *,
    model_name: str | None = None,
    template: Template | None = None,
    max_new_tokens: int | None = None,
    context: int | None = None,
) -> Backend:
    check_source(model, model_name, template)
    if is_url(model):
        from nextstate.serving.upstream import Upstream
        from nextstate.simulator.remote_predictor import RemotePredictor

        if context:
            raise UserError("a server sets its own context, so leave --context out")
        upstream = Upstream(model, str(model_name), concurrency=limits.episodes)
        template = template or "full"
        return Backend(Simulator(RemotePredictor(upstream, template, max_new_tokens)), upstream, template)
    from nextstate.serving.local_completer import LocalCompleter
    from nextstate.simulator.local_predictor import LocalPredictor

    predictor = LocalPredictor(model, max_new_tokens, context)
    completer = LocalCompleter(predictor, limits.cache_bytes)
    return Backend(Simulator(predictor), completer, predictor.renderer.messages.template)
