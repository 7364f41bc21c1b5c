"""How a recipe's stages relate to its data: steps from epochs, epochs from steps, and warnings about both."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nextstate.data.prepared import CUT_TURNS, UNFIT_TRAJECTORIES, Prepared
from nextstate.data.settings import ALL_POOLS, Pool
from nextstate.engine.settings import StageSettings
from nextstate.progress import notice
from nextstate.runs.recipe import Recipe
from nextstate.settings import StageName
from nextstate.stages.order import draw_rates

MANY_EPOCHS = 10
_SHORTEST = 64  # tokens, for an answer or for logged turns
_BUDGET_USED = 0.7  # whole logged turns seldom fill their budget
_GSPO_SHARE = 0.12  # of SFT's tokens, since sampled tokens cost far more
FEW_VALIDATION_TRAJECTORIES = 10
POOL_OF: dict[StageName, Pool] = {"cpt": "cpt", "sft": "sft", "gspo": "rl"}


@dataclass(frozen=True)
class DataSize:
    documents: float
    """In one epoch of CPT, with `data.weights` applied."""
    document_tokens: float
    pools: Mapping[Pool, Mapping[str, float]]
    """Trajectories by domain."""
    trajectory_tokens: float
    """The mean over all pools, like `turn_tokens`."""
    turn_tokens: float
    turns_kept: float
    turns_too_long: float
    observed: float = 1
    """The share of the text that is in observations."""

    @classmethod
    def of(cls, data: Prepared, scales: Mapping[str | None, float] | None = None) -> "DataSize":
        """If `data` is a sample, `scales` says how much larger each knowledge corpus is, and under None the sources."""
        manifest, account, scales = data.manifest, data.manifest.account, scales or {None: 1}
        weights = {name: manifest.settings.weights.get(name, 1) for name in (*manifest.corpora, *manifest.external)}
        documents = sum(weights[name] * account.documents[name] for name in manifest.external)
        tokens = sum(weights[name] * corpus.tokens for name, corpus in manifest.external.items())
        for name, parts in manifest.corpora.items():
            weight = weights[name] * scales.get(name, scales[None])
            documents += weight * sum(part.count for part in parts)
            tokens += weight * sum(part.tokens for part in parts)
        pools = {pool: {name: n * scales[None] for name, n in data.domains(pool).items()} for pool in ALL_POOLS}
        turns = sum(account.turns[pool] for pool in ALL_POOLS)
        sample = list(data.sample(30))
        observed = sum(len(turn.observation) for each in sample for turn in each.turns)
        asked = sum(len(each.initial_state) + sum(len(turn.action) for turn in each.turns) for each in sample)
        return cls(
            documents,
            tokens,
            pools,
            trajectory_tokens=account.tokens.total() / max(1, sum(map(data.size, ALL_POOLS))),
            turn_tokens=account.tokens.total() / max(1, turns),
            turns_kept=turns * scales[None],
            turns_too_long=(account.turns[CUT_TURNS] + account.turns[UNFIT_TRAJECTORIES]) * scales[None],
            observed=observed / max(1, observed + asked),
        )

    def steps_an_epoch(self, recipe: Recipe, name: StageName) -> float:
        """An epoch of SFT or GSPO is one pass over the pool's most heavily weighted domain. 0 if there is no data."""
        if name == "cpt":
            return self.document_tokens / self.step_tokens(recipe, name)
        pool, sft, gspo = self.pools[POOL_OF[name]], recipe.sft, recipe.gspo
        rate = draw_rates(sft.weights) if name == "sft" else draw_rates(gspo.weights, gspo.domains)
        drawn = sum(count * rate(domain) for domain, count in pool.items())
        if name == "gspo":
            return drawn * gspo.turns / gspo.prompts
        return min(drawn, (sft.teacher.model and sft.teacher.trajectories) or drawn) / sft.batch_trajectories

    def step_tokens(self, recipe: Recipe, name: StageName) -> float:
        """An estimate of the metric `tokens`. It leaves out reasoning, and GSPO's skipped groups."""
        if name == "cpt":  # a step takes whole documents, so on average it overshoots by half of one
            document = self.document_tokens / (self.documents or 1)
            return max(document, recipe.cpt.batch_tokens + document / 2)
        if name == "sft":  # with reasoning, each observation is in both the trunk and its branch
            return recipe.sft.batch_trajectories * self._tree_tokens(recipe)
        gspo = recipe.gspo
        prompt = min(self.trajectory_tokens / 2, gspo.max_prompt_tokens)
        return gspo.prompts * (prompt + gspo.group_size * min(self.turn_tokens, gspo.max_new_tokens))

    def _tree_tokens(self, recipe: Recipe) -> float:
        """One trajectory in SFT. With reasoning or logged turns, an observation is in the trunk and in a branch."""
        grounding = recipe.grounding
        shown = (1 - grounding.left_out) * bool(grounding.enabled and grounding.log_tokens)
        logged = shown * _BUDGET_USED * (grounding.log_tokens or 0) / max(1, self.turn_tokens)
        return self.trajectory_tokens * (1 + max(recipe.sft.reasoning, shown) + logged)

    def sized(self, recipe: Recipe) -> Recipe:
        """Fill in what the recipe leaves to the data: `grounding.log_tokens`, and all that `sizing` decides."""

        def turns(count: float, most: int) -> int:
            return max(_SHORTEST, min(most, 16 * math.ceil(count * self.turn_tokens / 16)))

        if recipe.grounding.enabled and recipe.grounding.log_tokens is None:
            recipe = _with(recipe, grounding={"log_tokens": turns(2, recipe.data.max_tokens // 8)})
        if not (recipe.sizing.tokens and self.trajectory_tokens):
            return recipe
        batch = max(1, round(recipe.parallel.micro_batch_tokens / self._tree_tokens(recipe)))
        steps = math.ceil(recipe.sizing.tokens / (batch * self._tree_tokens(recipe))) if recipe.sft.steps else 0
        # An answer may take a quarter of the context, or up to three quarters if the usual observation needs that.
        context = recipe.data.max_tokens
        answer = {"max_new_tokens": max(turns(4, context // 4), turns(1.5 * self.observed, 3 * context // 4))}
        recipe = _with(
            recipe, sft={"batch_trajectories": batch, "steps": steps, "epochs": None}, gspo=answer, eval=answer
        )
        if not recipe.gspo.epochs:
            return recipe
        most = max(1, int(_GSPO_SHARE * recipe.sizing.tokens / self.step_tokens(recipe, "gspo")))
        return _with(recipe, gspo={"max_steps": min(most, recipe.gspo.max_steps or most)})

    def steps(self, recipe: Recipe, name: StageName) -> int:
        settings = recipe.stage(name)
        if not (settings.steps and settings.epochs):
            return settings.steps
        steps = max(1, math.ceil(round(settings.epochs * self.steps_an_epoch(recipe, name), 6)))
        return min(steps, settings.max_steps or steps)

    def epochs(self, recipe: Recipe, name: StageName) -> float | None:
        """None if the stage has no data."""
        length = self.steps_an_epoch(recipe, name)
        return self.steps(recipe, name) / length if length else None

    def show(self, recipe: Recipe, stages: Sequence[StageName]) -> None:
        """Print what the data decided, each stage's length, and the warnings."""
        given, recipe = recipe.flat(), self.sized(recipe)
        if chosen := [f"{key}={value}" for key, value in recipe.flat().items() if value not in (given[key], None)]:
            notice(f"Chosen for turns of {self.turn_tokens:,.0f} tokens on average: {', '.join(chosen)}")
        for name in stages:
            steps, epochs = self.steps(recipe, name), describe_epochs(self.epochs(recipe, name))
            notice(
                f"{name}: {steps:,} steps, {epochs} epochs, about {steps * self.step_tokens(recipe, name):,.0f} tokens"
            )
        for warning in self.warnings(recipe, stages):
            notice(f"warning: {warning}")

    def warnings(self, recipe: Recipe, stages: Sequence[StageName]) -> list[str]:
        found = []
        if self.turns_too_long > self.turns_kept:
            total = self.turns_kept + self.turns_too_long
            found.append(
                f"data.max_tokens={recipe.data.max_tokens} keeps only {self.turns_kept:,.0f} of {total:,.0f} turns. "
                "Raise it, or set data.template=compact if the system prompt takes most of it"
            )
        for name in stages:
            settings, epochs = recipe.stage(name), self.epochs(recipe, name)
            renamed = name == "sft" and recipe.grounding.enabled and recipe.grounding.renamed
            if epochs and epochs > MANY_EPOCHS and not ((settings.epochs or renamed) and settings.selects):
                found.append(
                    f"{name} makes {describe_epochs(epochs)} passes over its data, so it will probably memorise it. "
                    f"Add data, or set {name}.epochs to a few"
                )
            if (settings.keep_best or settings.patience) and not settings.validate_every:
                found.append(f"{name}.validate_every is 0, so {name} neither keeps its best model nor stops early")
            if name != "cpt":
                named = (recipe.sft if name == "sft" else recipe.gspo).weights.keys() - self.pools[POOL_OF[name]].keys()
                found += [f"{name}.weights names {each}, which its pool does not have" for each in sorted(named)]
        held_out = sum(self.pools["validation"].values())
        if (
            recipe.data.validation
            and held_out < FEW_VALIDATION_TRAJECTORIES
            and any(recipe.stage(name).validate_every for name in stages)
        ):
            effect = "its figures will be noisy" if held_out else "no stage validates, keeps its best or stops early"
            found.append(
                f"the validation pool's size is {held_out:,.0f}, so {effect}. "
                "Add data with more tasks, or raise data.pools.test, which it is part of"
            )
        return found


def _with(recipe: Recipe, **sections: Mapping[str, object]) -> Recipe:
    return recipe.model_copy(
        update={name: getattr(recipe, name).model_copy(update=keys) for name, keys in sections.items()}
    )


def describe_epochs(epochs: float | None) -> str:
    return "?" if epochs is None else f"{epochs:,.0f}" if epochs >= 100 else f"{epochs:.3g}"


def fit_to_data(recipe: Recipe, data: Prepared) -> Recipe:
    """The recipe as it is trained: with steps in place of epochs, and without validation if that has no data."""
    if not data.size("validation"):
        recipe = recipe.without_validation()
    if recipe.grounding.enabled or recipe.sizing.tokens:
        recipe = DataSize.of(data).sized(recipe)
    if not (by_epochs := [name for name in recipe.stages if recipe.stage(name).epochs]):
        return recipe
    size = DataSize.of(data)
    stages: dict[str, StageSettings] = {
        name: recipe.stage(name).model_copy(update={"steps": size.steps(recipe, name)}) for name in by_epochs
    }
    return recipe.model_copy(update=stages)
