"""`nextstate record --model` and `--world`: where simulated episodes start, and who acts in them."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import cycle
from pathlib import Path
from typing import Any

from nextstate.data.messages import Template
from nextstate.envs import jobs
from nextstate.envs.acting import DEFAULT_EPISODES, Acting
from nextstate.envs.real import allowed
from nextstate.envs.recorder import Summary
from nextstate.envs.registry import has_environment, make_outline
from nextstate.errors import UserError
from nextstate.hashing import hex_digest
from nextstate.progress import notice
from nextstate.simulator.control import Control, named_control
from nextstate.simulator.simulator import Simulator
from nextstate.synthesis import recording
from nextstate.synthesis.worlds.world import ByRule, World


@dataclass(frozen=True)
class Simulation:
    domain: str
    model: str
    model_name: str | None
    template: Template | None
    starts: Path | None
    world: Path | None
    instruction: str
    controls: list[str]
    temperature: float
    options: dict[str, Any]

    def record(self, acting: Acting, seed: int, out: Path, workers: int | None, allow_changes: bool) -> Summary:
        self._check(acting)
        world = World(self.world) if self.world else None
        controls: list[Control] = [world.web.ground] if world and self.model else []
        controls += map(named_control, self.controls)
        starts = world.starts() if world else recording.read_starts(self.starts, self.domain) if self.starts else []
        with ExitStack() as stack:
            source = ByRule(world.web) if world and not self.model else self.model
            simulator = stack.enter_context(Simulator(source, model_name=self.model_name, template=self.template))
            episode, actor = simulator.episode(self.domain), None
            if acting.actions:
                actor, policies, replayed = jobs.read_actions(episode, acting.actions)
                starts = [each.model_copy(update={"turns": [], "meta": {}}) for each in replayed]
            outline = None
            if not starts and has_environment(self.domain):
                outline = allowed(make_outline(self.domain, **self.options), allow_changes)
            elif self.options:
                raise UserError("--set concerns the real environment, which these episodes do not start from")
            if acting.agent:
                policies, settings = stack.enter_context(acting.agents(episode, [start.task for start in starts]))
                actor = hex_digest(settings, 8)
            elif starts and not acting.actions:
                policies = list(map(recording.planned, starts))
            elif outline and not acting.actions:
                policies = [recording.wary_explorer(outline)] * (acting.episodes or DEFAULT_EPISODES)
            elif not acting.actions:
                raise UserError(f"{self.domain} has no explorer, so pass --agent, --actions or --starts")
            # Ids name the settings, so that a run resumes only its own episodes. A server's address is not one.
            model = self.model_name or (str(Path(self.model).resolve()) if Path(self.model).exists() else self.model)
            content = sha256(b"".join(start.to_line() for start in starts)).hexdigest()
            steering = [self.template, self.instruction, self.controls, self.temperature, self.options]
            prefix = f"{self.domain}-simulated-{hex_digest([self.model and model, steering, actor, content], 8)}"
            if len(policies) < (acting.episodes or 0):
                notice(f"warning: there are actions for only {len(policies):,} episodes. With --agent, starts repeat")
            planned = jobs.named_jobs(prefix, policies[: acting.episodes], seed)
            planned = [replace(job, start=start) for job, start in zip(planned, cycle(starts or [None]), strict=False)]
            conditions = recording.Conditions(self.domain, outline, self.instruction, controls, self.temperature)
            return recording.record_simulated(simulator, conditions, planned, out, workers)

    def _check(self, acting: Acting) -> None:
        if sum(map(bool, [self.starts, self.world, acting.actions, acting.tasks])) > 1:
            raise UserError("--starts, --world, --actions and --tasks each say what to do, so pass one of them")
        if math.isnan(self.temperature):
            raise UserError("--temperature takes a number")
        if self.world and self.domain != "search":
            raise UserError(f"a world is searched: write `nextstate record search --world {self.world}`")
