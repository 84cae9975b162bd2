"""gpulease gives the answers that were recorded from Slurm. This needs neither root nor Slurm."""

import casebook
import pytest
import runner
import sandbox

LANES = 8


@pytest.fixture(scope="session")
def answers(request):
    """Runs all the chosen cases at once, since most of a case's time is spent waiting."""
    if not sandbox.is_possible():
        pytest.skip(sandbox.IMPOSSIBLE)
    cases = [item.callspec.params["case"] for item in request.session.items if item.originalname == "test_answer"]
    return runner.run("gpulease", cases, LANES)


@pytest.mark.parametrize("case", casebook.read(), ids=lambda case: case.name)
def test_answer(case, answers):
    assert case.slurm, "record Slurm's answer with `compare.py --record`"
    if case.exception:
        assert answers[case.name] != case.slurm, "gpulease now answers as Slurm does, so delete the exception"
    assert answers[case.name] == case.expected
