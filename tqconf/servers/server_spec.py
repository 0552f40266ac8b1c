"""What is known of a server before any case runs, and where a case gets that server from."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from tqconf.canaries import Canary
from tqconf.servers.api import Server, ServerInfo, Settings
from tqconf.servers.engines.base import Recipe, ServingEngine, Workaround
from tqconf.spec.needs import Need

GIVEN = "given"  # a user's server, in case ids: the same for every recipe, so that reports compare
CONTROL = "control"


@dataclass(frozen=True)
class ServerSpec:
    name: str
    source: Recipe | str  # the URL of a server that someone else started
    engine: ServingEngine | None  # None if such a server does not say
    canary: Canary | None
    settings: Settings
    control: "ServerSpec | None"
    features: frozenset[Need]
    floor_name: str  # what its floors are kept under
    slow: bool = False  # whether its cases run only with `-m slow`
    only_for: Need | None = None  # it is given only to the cases with this need
    explains_failures: bool = True  # whether it is worth booting other servers to learn why this one is wrong

    @classmethod
    def of(cls, recipe: Recipe, name: str = GIVEN) -> "ServerSpec":
        engine = recipe.engine
        control = replace(engine.control(recipe), name=f"{recipe.name}-control")
        features = {Need.MAY_CRASH, Need.CACHE_EVIDENCE, Need.KNOWN_CONTEXT, Need.TIMING, *engine.features(recipe)}
        features.add(Need.COMPLETIONS if engine.has_completions else Need.CHAT_ONLY)
        if recipe.canary and not recipe.canary.width and engine.has_completions:
            features.add(Need.TRAFFIC)
        control_spec = cls.of(control, CONTROL) if recipe.settings.cache else None
        floor_name = f"{recipe.name}+canary" if recipe.canary and name == GIVEN else recipe.name
        return cls(name, recipe, engine, recipe.canary, recipe.settings, control_spec, frozenset(features), floor_name)

    @property
    def is_control(self) -> bool:
        return self.name == CONTROL

    @property
    def is_emulated(self) -> bool:
        return isinstance(self.source, Recipe) and self.source.emulated_arch is not None

    @property
    def recipe(self) -> Recipe:
        assert isinstance(self.source, Recipe), "someone else started this server"
        return self.source

    @property
    def meets(self) -> set[Need]:
        needs = {*self.features, Need.CANARY if self.canary else Need.REAL_MODEL}
        if self.canary and self.canary.has_links:
            needs.add(Need.LINKS)
        if self.canary and self.canary.has_dice:
            needs.add(Need.DICE)
        if self.canary and self.canary.width:
            needs.add(Need.BALLAST)
        if self.settings.speculation:
            needs.add(Need.SPECULATION)
        if self.control:
            needs.add(Need.CONTROL)
        return needs

    def without_a_gpu(self, arch: int) -> "ServerSpec":
        """Return the server as it is emulated. One that cannot be gets no traffic, which is all that runs so."""
        recipe = self.recipe.engine.without_a_gpu(self.recipe, arch)
        if recipe is None or Need.TRAFFIC not in self.features:
            return replace(self, features=self.features - {Need.TRAFFIC})
        control = self.control and self.control.without_a_gpu(arch)
        return replace(self, source=recipe, settings=recipe.settings, control=control)

    def without_speculation(self) -> "ServerSpec | None":
        """Return the same server with speculation off, if it has that on and the suite can start it."""
        if isinstance(self.source, str) or not (self.settings.speculation and self.explains_failures):
            return None
        plain = self.recipe.engine.without_speculation(self.recipe)
        return ServerSpec.of(replace(plain, name=f"{plain.name}-no-speculation"))


class ServerSource(ABC):
    @abstractmethod
    def get(self, spec: ServerSpec) -> Server:
        """Return the server, ready for requests. That may boot it, and stop another to make room."""

    def fit_together(self, *specs: ServerSpec | None) -> bool:
        """Tell whether these servers can be up at once."""
        return True

    def fits_with_control(self, spec: ServerSpec) -> bool:
        return self.fit_together(spec, spec.control)

    def has_booted(self, spec: ServerSpec) -> bool:
        """Tell whether the server is known to boot, even if it has been stopped since."""
        return False

    def info(self, spec: ServerSpec) -> ServerInfo:
        """Return what the server says of itself. One that has said so before is not booted again for that."""
        return self.get(spec).info()

    def assert_alive(self, spec: ServerSpec) -> None:
        """Fail if the server has died since its last answer."""
        return

    def wait_for_boots(self) -> None:
        """Return once no server is booting, so that nothing is timed beside a boot."""
        return

    def describe(self, spec: ServerSpec) -> dict[str, str]:
        """Return what the server says of its build, if it has been asked."""
        return {}

    def workaround_taken(self, spec: ServerSpec) -> Workaround | None:
        """Return the setting that the server turned down by itself when it booted, if that can be seen."""
        return None

    def memory(self, spec: ServerSpec) -> int | None:
        """Return the bytes that the server holds, if they can be seen."""
        return None
