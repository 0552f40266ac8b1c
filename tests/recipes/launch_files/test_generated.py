"""No generated file is misread, and most are read. bash and docker-compose are the oracles."""

import pytest

from tests.recipes.launch_files.differential import judge_compose, judge_script


@pytest.mark.parametrize(("judge", "count"), [(judge_script, 200), (judge_compose, 100)], ids=["scripts", "compose"])
def test_file_is_read_rightly_or_refused(judge, count, tmp_path):
    answers = {seed: judge(seed, tmp_path / str(seed)) for seed in range(count)}

    assert {seed: details for seed, (answer, details) in answers.items() if answer == "misread"} == {}
    assert sum(answer == "read" for answer, _ in answers.values()) > 0.6 * count
