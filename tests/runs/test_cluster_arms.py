import shutil

import dask
import distributed  # noqa: F401 - Its defaults must be in place before the test sets others.
import pytest

import ageval
from tests.support.arms import DOLLAR_A_CALL
from tests.support.cluster import Cluster
from tests.support.files import write_files
from tests.support.model_server import ModelServer
from tests.support.plugins import SKILL, plugin, step


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not on the PATH")
def test_workers_get_each_arms_version_of_a_skill_and_keep_one_budget_for_all(tmp_path):
    case = step("assistant_contains: Drafted", head="context: {skills: [refunds], tools: [{builtin: skill}]}\n")
    root = plugin(tmp_path / "plugin", case)
    write_files(tmp_path, {"draft/SKILL.md": SKILL.replace("How to refund", "Drafted")})
    (tmp_path / "cluster").mkdir()
    cluster = Cluster(tmp_path / "cluster")
    try:
        cluster.keep("a")
        with dask.config.set(cluster.settings), ModelServer(lambda sent: sent.body["messages"][0]["content"]) as server:
            options = {"model": "openai/m", "base_url": server.url, "price": DOLLAR_A_CALL, "concurrency": 1}
            versions = {"skill": ["current", tmp_path / "draft"]}
            runs = ageval.run_matrix(root, versions, attempts=4, budget=5, scheduler=cluster.address, **options)
    finally:
        cluster.close()
    assert [(run.summary.passed, run.summary.failed) for run in runs] == [(0, 3), (2, 0)]
    assert (len(server.requests), [run.header.unrecorded_cost_usd for run in runs]) == (5, [0, 0])
