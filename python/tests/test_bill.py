"""Projects, GPU-hours over a range of dates, and asking to be told."""

from datetime import date

import pytest

import gpulease

pytestmark = pytest.mark.usefixtures("cluster")


def test_a_project_has_the_gpu_hours_of_its_job() -> None:
    job = gpulease.wait(gpulease.submit(["sleep", "0.1"], project="atlas"), check=True)
    assert job.project == "atlas"
    usage = gpulease.usage(by="project,class", since=date(2025, 1, 1), project="atlas")
    assert usage.gpu_hours == pytest.approx(job.raw["gpu_hours"], abs=1e-6)
    assert (usage.rows, usage.missing) == (({"project": "atlas", "class": None, "gpu_hours": usage.gpu_hours},), ())
    assert gpulease.usage(until="2025-01").rows == ()
    with pytest.raises(gpulease.Invalid, match="is not a month"):
        gpulease.usage(month="soon")


def test_a_notification_that_cannot_be_sent_is_refused() -> None:
    with pytest.raises(gpulease.Forbidden, match="no way to notify"):
        gpulease.submit(["true"], notify="end,fail", notify_to=["chat:lab"])
    with pytest.raises(gpulease.Invalid, match="is unknown"):
        gpulease.submit(["true"], notify=["soon"])
