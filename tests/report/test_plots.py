import pytest

from tests.report.samples import report_of
from tqconf.report.model import Result
from tqconf.report.plots import plots


def timed(recipe, workload, tokens, speed):
    facts = {"recipe": recipe, "workload": workload, "prompt tokens": str(tokens)}
    series = {"tested": [speed], "control": [100], "what the bandwidth allows": [200]}
    return Result(f"case[{recipe}-{workload}]", "E2E-4", "passed", facts=facts, series=series)


def test_each_recipe_with_several_depths_gets_a_plot_of_its_single_requests():
    results = [
        timed("ballast", "100K x1", 100_000, 30),
        timed("ballast", "shallow x1", 600, 90),
        timed("ballast", "32K x4", 32_768, 170),
        timed("small", "shallow x1", 96, 450),
    ]

    (plot,) = [plot for plot in plots(report_of(results)) if "by prompt tokens" in plot.title]

    assert plot.title.endswith("ballast")
    assert list(plot.lines) == ["tested", "control", "what the bandwidth allows"]
    assert [point.hint for point in plot.lines["tested"]] == ["tested: 90", "tested: 30"]


@pytest.mark.parametrize("outcome", ["failed", "error"])
def test_case_that_ended_before_it_took_a_speed_is_left_out(outcome):
    """Its server was wrong, or the GPU was busy. The bound from the bandwidth is known before that."""
    facts = {"recipe": "ballast", "workload": "32K x1"}
    ended = Result("case", "E2E-4", outcome, facts=facts, series={"what the bandwidth allows": [200]})
    results = [timed("ballast", "shallow x1", 600, 90), timed("ballast", "100K x1", 100_000, 30)]

    assert plots(report_of([*results, ended])) == plots(report_of(results))
