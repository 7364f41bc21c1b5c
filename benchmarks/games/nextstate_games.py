"""TextWorld (Côté et al., 2018) and ScienceWorld (Wang et al., 2022) as plug-in environments.

Each few seeds share one game. The explorer follows the game's own solution, skips some steps, and takes detours.
"""

from abc import abstractmethod
from random import Random
from typing import Any

from nextstate.envs.environment import Opening
from nextstate.envs.policy import Move, Moves
from nextstate.envs.real import RealEnvironment
from nextstate.machine import cache_folder

WON = "You have completed the task."
"""Ends the observation of the turn that wins a game."""
EPISODES_EACH = 5
_SKIP, _DETOUR = 0.08, 0.35


class Game(RealEnvironment):
    @abstractmethod
    def begin(self, number: int) -> tuple[str, list[str], list[str]]:
        """Start a game. Returns its opening text, its solution, and other commands to try."""

    @abstractmethod
    def act(self, command: str) -> tuple[str, bool, bool]:
        """The observation, whether the command failed, and whether the game is won."""

    def reset(self, seed: int = 0) -> Opening:
        text, solution, others = self.begin(number := seed // EPISODES_EACH)
        return Opening(text, "One command in English.", meta={"game": number, "solution": solution, "others": others})

    def step(self, action: str) -> str:
        text, self.failed, won = self.act(action)
        return f"{text}\n{WON}" if won else text

    def explore(self, opening: Opening, random: Random) -> Moves:
        solution, others = opening.meta["solution"], opening.meta["others"]
        for step in solution:
            commands = [] if random.random() < _SKIP else [step]
            while random.random() < _DETOUR:
                commands.insert(0, random.choice(random.choice([solution, others, others])))
            for command in commands:
                if (yield Move(command)).endswith(WON):
                    return f"game {opening.meta['game']}"
        yield Move(random.choice(others))
        return f"game {opening.meta['game']}"  # the task, so that a game is held out whole


class TextWorld(Game):
    """Generated houses of 5 rooms and 10 objects, with quests of up to 6 steps."""

    domain = "textworld"
    _game: Any = None

    def begin(self, number: int) -> tuple[str, list[str], list[str]]:
        import textworld

        if not (file := cache_folder() / "textworld" / f"game-{number}.z8").exists():
            options = textworld.GameOptions()
            options.seeds, options.path = number + 1, str(file)
            options.nb_rooms, options.nb_objects, options.quest_length = 5, 10, 6
            textworld.make(options)
        self.close()
        wanted = textworld.EnvInfos(admissible_commands=True, policy_commands=True, description=True, objective=True)
        self._game = textworld.start(str(file), wanted)
        state = self._game.reset()
        solution, others = list(state.policy_commands), set(state.admissible_commands)
        for command in solution[:-1]:
            others.update(self._game.step(command)[0].admissible_commands)
        self._state = self._game.reset()
        return f"{self._state.objective}\n{self._state.description.strip()}", solution, sorted(others)

    def act(self, command: str) -> tuple[str, bool, bool]:
        failed = command not in self._state.admissible_commands
        self._state, _, _ = self._game.step(command)
        # What follows is the prompt with its status line, or the closing menu.
        text = self._state.feedback.partition("\n>")[0].partition("*** The End ***")[0]
        return text.strip(), failed, bool(self._state.won)

    def close(self) -> None:
        if self._game:
            self._game.close()
            self._game = None


class ScienceWorld(Game):
    """The task types whose solutions are short, each in many variations."""

    domain = "scienceworld"
    _TASKS = (
        *("find-living-thing", "find-non-living-thing", "find-plant", "find-animal"),
        *("lifespan-longest-lived", "use-thermometer"),
    )
    _REFUSALS = ("No known action", "It's not clear", "The door is not open", "You can't", "Ambiguous request")
    _world: Any = None
    _number = -1

    def begin(self, number: int) -> tuple[str, list[str], list[str]]:
        from scienceworld import ScienceWorldEnv

        world = self._world = self._world or ScienceWorldEnv(envStepLimit=200)
        if number != self._number:
            place, kind = divmod(number, len(self._TASKS))
            task = self._TASKS[kind]
            variations = range(world.get_max_variations(task))
            variation = Random(task).sample(variations, len(variations))[place]  # so no two games are the same
            world.load(task, variation, generateGoldPath=True)
            self._number, self._solution = number, list(world.get_gold_action_sequence())
        text, _ = world.reset()
        doors = [command for command in self._solution if " door " in command or command.startswith("go to")]
        others = [
            "look around",
            "inventory",
            *doors,
            *(each.replace("open", "close", 1) for each in doors if each.startswith("open")),
        ]
        return f"{world.get_task_description()}\n{text.strip()}", self._solution, others

    def act(self, command: str) -> tuple[str, bool, bool]:
        # The wrapper's own `step` lists every valid action as well, which takes far longer than the step.
        text = self._world.server.step(command)
        return text.strip(), text.startswith(self._REFUSALS), self._world.server.getScore() >= 1

    def close(self) -> None:
        if self._world:
            self._world.close()
            self._world, self._number = None, -1
