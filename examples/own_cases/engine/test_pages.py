"""An engine case: the attention backend gets the steps that a scheduler would give it."""

from tqconf.cases import Drivers, EngineConfig, Layer, assert_matches_oracle, requirement


@requirement("FORK-1")
def test_verify_step_crosses_a_page(drivers: Drivers) -> None:
    engine = drivers.engine(EngineConfig(Layer("4bit_nc", page_size=16), speculation="ngram"))
    engine.prefill(lengths=[14, 31])

    step = engine.step(new_tokens=[4, 4])

    assert_matches_oracle(step)
