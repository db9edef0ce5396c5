import re

from tests.support.files import PROJECT, write_files
from tests.support.plugins import yama_in


def test_the_examples_in_the_guide_work(tmp_path):
    guide = (PROJECT / "docs/writing-a-case.md").read_text()
    write_files(tmp_path, dict(re.findall(r"^`([^`]+)`:\n\n```\w+\n(.*?)```", guide, re.MULTILINE | re.DOTALL)))
    assert yama_in(tmp_path, "--strict").code == 0
    cases = re.findall(r"```yaml\n(context:.*?)```", guide, re.DOTALL)
    write_files(tmp_path, {f"__evals__/cases/{number}.yaml": case for number, case in enumerate(cases)})
    assert len(yama_in(tmp_path, "--list", "--strict").stdout.split()) == 3
