import pytest

from ageval.request import RunRequest
from ageval.sources.planner import plan_run
from tests.support.attempts import answer_task


@pytest.mark.parametrize(
    ("lines", "gets_it"),
    [
        ("COPY shared/ /opt/shared/", True),
        ("copy --chown=1 ./shared/lib/a.py /opt/", True),
        ('ADD ["shared", "/opt"]', True),
        ("COPY data \\\r\n  shared /opt/", True),
        ("# COPY shared/ /opt/\nCOPY . /app", False),
        ("COPY . /shared", False),
        ("COPY . /shared/app\nRUN ls /usr/shared now", False),
        ("COPY shared_notes.txt . /app/", False),
    ],
)
def test_only_a_dockerfile_that_copies_shared_by_name_is_given_it(tmp_path, lines, gets_it):
    files = {"environment/Dockerfile": f"FROM ageval-attempt:base\n{lines}\n"}
    root = answer_task(tmp_path, files, dataset={"shared/lib/a.py": ""})
    # With a scheduler, the plan asks nothing of this machine's Docker.
    spec = (
        plan_run(RunRequest(dataset=str(root), agent="oracle", scheduler="unused")).tasks["one"].procedure.environment
    )
    assert any(entry.name == "shared/lib/a.py" for entry in spec.image.context) is gets_it
