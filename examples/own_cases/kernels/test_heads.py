"""A kernel case: store and decode, against float64 attention over the same bytes."""

from tqconf.cases import Drivers, Layer, by_preset, requirement


@requirement("KER-7")
@by_preset("preset", ["4bit_nc", "k8v4"])
def test_seven_query_heads_share_a_key(drivers: Drivers, preset: str) -> None:
    driver = drivers.kernels(Layer(preset, head_size=128, query_heads=7, kv_heads=1))

    driver.assert_decodes(driver.contexts(lengths=[1, 33, 100]))
