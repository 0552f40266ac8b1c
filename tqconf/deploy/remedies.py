"""Find the mildest change that makes a deployment safe. A change counts only once the cases have run with it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import groupby

from reference_kernels.formats import PRESETS
from tqconf.deploy.judging import VariantResults, judge, processes_for
from tqconf.deploy.room import lacks_memory, ways_to_fit
from tqconf.recipes.deployment_inputs import DeploymentInputs
from tqconf.recipes.variants import FEATURES, Variant, applied, cache_changes, workarounds_of, worth_trying
from tqconf.recipes.which_build import has_our_plugin
from tqconf.report.model import Result, layer_of
from tqconf.servers.engines.base import Workaround
from tqconf.spec.catalog import faults

MOST_ROUNDS = 3
_NOT_FAILED = {"passed", "unsupported"}
# What a deployer would miss, by the setting that turns it down. The other settings only cost some speed.
_FEATURES = {
    "speculation": "speculation",
    "context": "the context",
    "batching": "batching",
    "prefix cache": "the prefix cache",
    "images": "images",
}


def features_lost(variant: Variant) -> set[str]:
    return {_FEATURES[workaround.setting] for workaround in variant if workaround.setting in _FEATURES}


def _mended_cases(judgement: VariantResults) -> set[str]:
    """Return the cases that ran, and that passed or were out of reach with all of their parameters."""
    unmended = {result.function for result in judgement.results if result.outcome not in _NOT_FAILED}
    return {result.function for result in judgement.results} - unmended


@dataclass
class RemedySearch:
    """Each verification takes a run, so the mildest changes go first, and the search ends with one that is enough."""

    inputs: DeploymentInputs
    arguments: list[str]
    is_enough: Callable[[Variant, VariantResults], bool]
    emulated: bool
    found: dict[Variant, VariantResults] = field(default_factory=dict)
    untried: list[Variant] = field(default_factory=list)  # which might have mended it too
    further_faults: list[str] = field(default_factory=list)  # which showed only once it fitted

    def harshness(self, variant: Variant) -> tuple[int, bool, int]:
        recipe = self.inputs.recipe
        brings_our_backend = applied(recipe, variant).environment != recipe.environment
        return len(features_lost(variant)), brings_our_backend, len(variant)

    def _conditions(self, variant: Variant) -> dict[str, bool]:
        assert self.inputs.model
        changed = replace(applied(self.inputs.recipe, variant), model=self.inputs.model.canary, geometry=None)
        return changed.engine.conditions(changed)

    def _is_known_to_stay(self, failure: Result, variant: Variant) -> bool:
        """Tell whether the failure is a known fault, whose conditions all hold with this change too."""
        needs = faults()[failure.fault].only_with if failure.fault in faults() else ()
        return bool(needs) and all(map(self._conditions(variant).get, needs))

    def _may_help(
        self, base: Variant, workarounds: list[Workaround], failures: list[Result]
    ) -> Callable[[Variant], bool]:
        """Return a quick test of a change. Unless a fault is known, its cases run with each workaround alone."""
        known = [failure for failure in failures if self._is_known_to_stay(failure, base)]
        failing = {failure.function for failure in failures if failure not in known and not failure.is_served}
        left: dict[Workaround, set[str]] = {}
        if failing:
            singles = [(*base, workaround) for workaround in workarounds]
            tried = judge("trying each setting", [*self.arguments, *sorted(failing)], singles)
            left = {variant[-1]: failing - _mended_cases(judgement) for variant, judgement in tried.items()}

        def may_help(variant: Variant) -> bool:
            stays = any(self._is_known_to_stay(failure, base + variant) for failure in known)
            return not stays and not (failing and failing.intersection(*(left[one] for one in variant)))

        return may_help

    def _verify(
        self, variants: list[Variant], verdict: VariantResults, *, with_kernels: bool = True
    ) -> dict[Variant, VariantResults]:
        """Run the cases with each variant, and keep those that mend the verdict's failures."""
        layers = [] if with_kernels else ["suites/e2e", "suites/engine"]
        judged = judge("verifying", [*processes_for(self.inputs.recipe), *self.arguments, *layers], variants)
        failing = {result.function for result in verdict.failures}
        self.found |= {variant: judgement for variant, judgement in judged.items() if judgement.mends(failing)}
        return judged

    def _other_kernels(self, verdict: VariantResults) -> list[Workaround]:
        """Return the changes that bring other kernels. Only a GPU can judge those of fp8."""
        recipe = self.inputs.recipe
        changes = [change for change in recipe.engine.replacements(recipe) if change.apply(recipe) != recipe]
        if not has_our_plugin(self.inputs.launch):
            changes = [change for change in changes if change.apply(recipe).environment == recipe.environment]
        if not self.emulated and any(one.is_served for one in verdict.results) and recipe.settings.cache in PRESETS:
            changes += [change for kind, change in cache_changes(recipe).items() if kind.name == "fp8"]
        return changes

    def _mend_faults(self, base: Variant, verdict: VariantResults) -> None:
        """Search on top of the changes in `base`, with which the cases gave this verdict."""
        recipe, other_kernels = self.inputs.recipe, self._other_kernels(verdict)
        presets = [change for change in other_kernels if change.apply(recipe).settings.cache in PRESETS]
        presets = [change for change in presets if change.apply(recipe).environment == recipe.environment]
        workarounds = [one for one in workarounds_of(recipe) if one.setting != FEATURES[0]] + presets
        may_help = self._may_help(base, workarounds, verdict.failures)
        kernels_passed = {one.outcome for one in verdict.results if layer_of(one.id) == "kernels"} <= _NOT_FAILED
        standing_alone: list[Variant] = [(change,) for change in other_kernels if change not in presets]
        right: dict[Variant, bool] = {}
        for _ in range(MOST_ROUNDS):
            waiting = [*worth_trying(workarounds, right, may_help), *standing_alone]
            for _, group in groupby(sorted(waiting, key=self.harshness), key=self.harshness):
                alike = list(group)
                if any(self.is_enough(*remedy) for remedy in self.found.items()):
                    self.untried += [base + variant for variant in alike]
                    continue
                with_kernels = not kernels_passed or any(set(other_kernels).intersection(one) for one in alike)
                self._verify([base + variant for variant in alike], verdict, with_kernels=with_kernels)
                right |= {variant: base + variant in self.found for variant in alike}
            if self.found:
                return
            standing_alone = []

    def run(self, verdict: VariantResults) -> None:
        """Look for changes that keep a quantized cache. A deployment has to fit before its faults can show."""
        if not lacks_memory(verdict):
            self._mend_faults((), verdict)
        elif ways := ways_to_fit(self.inputs, verdict, self.arguments):
            mildest = self._verify(ways, verdict)[ways[0]]
            if not self.found and mildest.failures:
                self.further_faults = sorted({failure.cause for failure in mildest.failures})
                self._mend_faults(ways[0], mildest)
