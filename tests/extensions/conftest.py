import importlib.util
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent / "package"


def build_wheel(folder, version):
    """Build the package's wheel by hand, since a build backend may not be installed."""
    project = tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"]
    info = f"ageval_quiz-{version}.dist-info"
    files = {f"ageval_quiz/{path.name}": path.read_text() for path in PACKAGE.glob("ageval_quiz/*.py")}
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {version}\n"
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{info}/entry_points.txt"] = "".join(
        f"[{group}]\n{name} = {value}\n"
        for group, points in project["entry-points"].items()
        for name, value in points.items()
    )
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"])
    wheel = folder / f"ageval_quiz-{version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return wheel


@pytest.fixture(scope="session")
def install(tmp_path_factory):
    """Install a version of the package into a new folder, and return the folder."""

    def install(version):
        folder = tmp_path_factory.mktemp("installed")
        pip = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check", "install"]
        installer = pip if importlib.util.find_spec("pip") else ["uv", "pip", "install", "--python", sys.executable]
        flags = ["--no-deps", "--no-index", "--no-cache-dir", "--target", folder / "site"]
        done = subprocess.run([*installer, *flags, build_wheel(folder, version)], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return folder / "site"

    return install


@pytest.fixture(scope="session")
def site(install):
    return install("1.0")
