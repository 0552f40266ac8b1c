"""A served case. A canary copies a part of its prompt, so each token has one right answer."""

from tqconf.cases import MinContext, Need, ServerUnderTest, assert_copies, copy_task, needs, requirement


@requirement("E2E-2")
@needs(Need.CANARY, MinContext(600))
def test_answer_crosses_token_512(served: ServerUnderTest, seed: int) -> None:
    assert_copies(served, copy_task(length=500, count=24, seed=seed))
