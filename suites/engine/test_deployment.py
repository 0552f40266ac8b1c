"""The steps that the deployment of `tqconf check` can come to, in an engine that has its settings.

A case whose step the settings rule out ends `unsupported`.
"""

from dataclasses import replace

from tqconf.attention.checks.steps import assert_matches_oracle
from tqconf.attention.deployed import captured_requests, engine_of, real_engine, with_scratch_in_proportion
from tqconf.attention.drivers import Drivers
from tqconf.attention.engine_driver import EngineDriver
from tqconf.outcomes.errors import NotApplicable
from tqconf.plugin.markers import for_deployments, requirement
from tqconf.spec.attention import EngineConfig
from tqconf.spec.deployment import Deployment, EffectiveSettings

from .shared_checks import (
    LONG_CHUNK,
    assert_ignores_host_lengths,
    assert_keeps_precision,
    assert_layers_stay_apart,
    assert_replay_follows_the_batch,
    assert_replay_reads_the_context,
    assert_serves_largest_batch,
    assert_serves_longest_context,
    assert_serves_request,
    assert_workspace_holds_longest_context,
)

pytestmark = for_deployments


def start(drivers: Drivers, deployment: Deployment) -> EngineDriver:
    return drivers.engine(engine_of(deployment, drivers.settings_of(deployment), drivers.device))


def continues_prompts(settings: EffectiveSettings) -> bool:
    return settings.prefix_caching or settings.chunked_prefill


def require_continued_prompts(settings: EffectiveSettings) -> None:
    if not continues_prompts(settings):
        raise NotApplicable("each prompt is computed in one step")


def long_chunk(config: EngineConfig, settings: EffectiveSettings) -> int:
    """Return the size of a long chunk, or the most tokens below that which a request can add to a cached context."""
    return min(LONG_CHUNK, config.step_tokens) if continues_prompts(settings) else config.decode_len


@requirement("ENG-2")
def test_request_from_its_prompt_to_decode(drivers: Drivers, deployment: Deployment) -> None:
    engine = start(drivers, deployment)

    assert_serves_request(engine, steps=[18, 2, engine.config.decode_len, 1])


@requirement("ENG-4")
def test_decode_or_verify_step_with_all_heads(drivers: Drivers, deployment: Deployment) -> None:
    """With all of the rank's heads, since forks choose the kernel of a verify step by their number."""
    settings = drivers.settings_of(deployment)
    config = engine_of(deployment, settings, drivers.device)
    layer = replace(config.layer, query_heads=settings.query_heads, kv_heads=settings.kv_heads)

    assert_replay_reads_the_context(drivers.engine(replace(config, layer=layer)), lengths=[3])


@requirement("ENG-8")
def test_replay_follows_the_batch(drivers: Drivers, deployment: Deployment) -> None:
    engine = start(drivers, deployment)
    engine.require_graphs()

    assert_replay_follows_the_batch(engine)


@requirement("ENG-5")
def test_step_after_rejected_drafts(drivers: Drivers, deployment: Deployment) -> None:
    settings = drivers.settings_of(deployment)
    if not (settings.speculation and settings.async_scheduling):
        raise NotApplicable("without speculation and async scheduling, the host knows each length")
    prompts = [0, 12] if settings.max_requests > 1 else [0]

    assert_ignores_host_lengths(start(drivers, deployment), prompts, host_slack=settings.drafts)


@requirement("ENG-6")
def test_short_prompt_joins_a_running_request(drivers: Drivers, deployment: Deployment) -> None:
    engine = start(drivers, deployment)
    if engine.config.max_requests == 1:
        raise NotApplicable("it takes one request at a time")
    engine.prefill(lengths=[9, 0])

    for new in (6, 2):
        assert_matches_oracle(engine.step(new_tokens=[engine.config.decode_len, new]))


@requirement("ENG-7")
def test_largest_batch_once_it_serves(drivers: Drivers, deployment: Deployment) -> None:
    engine = start(drivers, deployment)
    engine.warm_up(captured_requests(engine.config, drivers.settings_of(deployment)))

    assert_serves_largest_batch(engine)


@requirement("ENG-7")
def test_chunk_at_the_longest_context_once_it_serves(drivers: Drivers, deployment: Deployment) -> None:
    settings = drivers.settings_of(deployment)
    require_continued_prompts(settings)
    config = with_scratch_in_proportion(engine_of(deployment, settings, drivers.device), settings)
    engine = drivers.engine(config)
    engine.warm_up(captured_requests(config, settings))

    assert_serves_longest_context(engine)


@requirement("ENG-7")
def test_workspace_at_the_real_size(drivers: Drivers, deployment: Deployment) -> None:
    settings = drivers.settings_of(deployment)
    require_continued_prompts(settings)
    config = real_engine(deployment, settings)

    assert_workspace_holds_longest_context(drivers, config, captured_requests(config, settings))


@requirement("ENG-19")
def test_several_layers_in_one_step(drivers: Drivers, deployment: Deployment) -> None:
    settings = drivers.settings_of(deployment)
    config = engine_of(deployment, settings, drivers.device)

    assert_layers_stay_apart(drivers, config, long_chunk(config, settings))


@requirement("ENG-25")
def test_scores_with_a_common_offset(drivers: Drivers, deployment: Deployment) -> None:
    """With several splits if the deployment has them, since one leaves nothing to merge."""
    settings = drivers.settings_of(deployment)
    config = engine_of(deployment, settings, drivers.device)
    layer = replace(config.layer, splits=max(config.layer.splits, min(settings.splits, 3)))

    assert_keeps_precision(drivers, replace(config, layer=layer), long_chunk(config, settings))
