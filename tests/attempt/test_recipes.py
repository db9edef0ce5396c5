import pytest

from ageval.attempt.recipes import agent_spec
from ageval.sources.run_config import resolve_job
from ageval.sources.discovery import open_dataset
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
    dataset = open_dataset(answer_task(tmp_path, files, dataset={"shared/lib/a.py": ""}))
    tasks = dataset.load_tasks(["one"])
    spec = agent_spec(tasks[0], resolve_job(dataset, tasks, agent="oracle"), "docker")
    assert any(entry.name == "shared/lib/a.py" for entry in spec.image.context) is gets_it
