"""From the options of `yama` to cases that are loaded and checked."""

from __future__ import annotations

import functools
import hashlib
import os
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ageval.case.case import Case, PlannedRun, with_skill, without_skill
from ageval.case.lint import IDLE_PASSES
from ageval.case.load import load_case
from ageval.case.plugins import Plugin, YamaProject, find_cases, plugin_root_above
from ageval.documents import Document
from ageval.errors import InputError, Location, Problems, blank_flags, suggest
from ageval.models.config import ModelConfig, merge
from ageval.models.limits import parse_price
from ageval.models.scripted import Script, load_script
from ageval.secrets import remember_variables
from ageval.transcript import Record

LONGEST_FLAT_KEY = 200
"""In bytes, since it names a folder."""


class CaseOptions(Record):
    """Stored with the run, which can be planned again from them. Paths start at `folder`."""

    folder: Path
    paths: tuple[Path, ...] = ()
    plugin_root: Path | None = None
    plugins: tuple[str, ...] = ()
    all_plugins: bool = False
    filters: tuple[str, ...] = ()
    response_script: Path | None = None
    model: str | None = None
    base_url: str | None = None
    price: str | None = None
    repeat: int | None = None
    strict: bool = False
    result_dir: Path | None = None
    with_skill: str | None = None
    without_skill: str | None = None
    """At most one of the two is set, in an arm of `--lift`."""


@dataclass(frozen=True)
class PluginCase:
    id: str
    """Its key, after its plugin's name when several plugins are run."""
    case: Case
    plugin: Plugin
    runs: tuple[PlannedRun, ...]
    result_dir: Path
    script: Script | None
    """The case's own, unless a flag names another model."""

    @property
    def attempts(self) -> int:
        return sum(run.times for run in self.runs)

    def run(self, number: int) -> PlannedRun:
        for run in self.runs:
            if (number := number - run.times) <= 0:
                break
        return run

    @functools.cached_property
    def flat_key(self) -> str:
        """Two keys can flatten alike, as a/b.yaml and a-b.yaml do. Both then get a mark of their own."""
        key, flat = self.case.key, _flattened(self.case.key)
        twins = self.plugin.home.once(_flat_keys, self.plugin)[flat.casefold()]
        is_globbed = key in self.plugin.home.once(_keys, self.plugin)
        if twins - is_globbed < 1 and len(os.fsencode(flat)) <= LONGEST_FLAT_KEY and flat.strip("."):
            return flat
        return f"{flat[-LONGEST_FLAT_KEY // 5 :]}-{hashlib.sha256(os.fsencode(key)).hexdigest()[:8]}"

    @property
    def workspaces(self) -> Path:
        return self.plugin.home.root / ".yama" / "fs-runs" / self.flat_key

    @property
    def artifacts(self) -> Path:
        return self.result_dir / self.flat_key

    @property
    def reports(self) -> Path:
        return self.result_dir.parent / "reports"


def run_folder(number: int) -> str:
    return f"run-{number:03}"


def _flattened(key: str) -> str:
    return key.removesuffix(".yaml").removesuffix(".yml").replace("/", "-")


def _keys(plugin: Plugin) -> set[str]:
    return set(map(plugin.key_of, plugin.case_files))


def _flat_keys(plugin: Plugin) -> Counter[str]:
    return Counter(_flattened(key).casefold() for key in _keys(plugin))


@dataclass(frozen=True)
class Selection:
    workspace: YamaProject
    plugins: list[Plugin]
    cases: list[PluginCase]


def select(options: CaseOptions) -> Selection:
    """Raises `InputError` with the mistakes of every case."""
    _load_dotenv(options.folder)
    workspace, plugins = _plugins(options)
    overrides, problems = _model_overrides(options), Problems()
    problems.add(*blank_flags(model=options.model, base_url=options.base_url))
    cases: dict[str, PluginCase] = {}
    for plugin, path in find_cases(plugins, [options.folder / path for path in options.paths], options.filters):
        key, result_dir = plugin.key_of(path), plugin.result_dir
        case_id = f"{plugin.name}:{key}" if len(plugins) > 1 else key
        if options.result_dir:
            result_dir = options.folder / options.result_dir / (plugin.name if len(plugins) > 1 else "")
        with problems.gathering():
            if case_id in cases:
                fix = "rename one, or move it into the plugin"
                raise InputError.of(f"two case files have the key {key!r}", fix=fix, at=Location(path))
            case = load_case(Document.read(path), key, plugin.home)
            if options.strict:
                problems.add(*(warning for warning in case.warnings if warning.code == IDLE_PASSES))
            case = replace(case, model=merge(case.model, overrides))
            own_script = None if options.response_script or options.model or options.base_url else case.response_script
            script = plugin.home.once(load_script, own_script) if own_script else None
            cases[case_id] = PluginCase(case_id, case, plugin, _runs(case, options, overrides), result_dir, script)
    problems.raise_if_any()
    return Selection(workspace, plugins, _arm(list(cases.values()), options))


def _load_dotenv(folder: Path) -> None:
    if nearest := next((each for each in (folder, *folder.parents) if (each / ".env").is_file()), None):
        from ageval.dataset.variables import read_variables

        os.environ.update(read_variables(nearest))
    remember_variables()


def _plugins(options: CaseOptions) -> tuple[YamaProject, list[Plugin]]:
    if sum(map(bool, (options.plugin_root, options.plugins, options.all_plugins))) > 1:
        raise InputError.of("--plugin-root, --plugin and --all-plugins exclude each other", fix="give one of them")
    workspace = YamaProject.around(options.folder)
    if options.plugins or options.all_plugins:
        return workspace, workspace.plugins_named(options.plugins or None)
    if options.plugin_root:
        return workspace, [workspace.plugin_at(options.folder / options.plugin_root)]
    if not (workspace.root / "SYSTEM.md").is_file():
        # The workspace is no plugin, so the one that is meant can only be the one that the paths lead into.
        roots = {plugin_root_above((options.folder / path).resolve()) for path in options.paths or [Path()]}
        if len(roots) == 1 and (root := roots.pop()):
            workspace = YamaProject.around(root)
            return workspace, [workspace.plugin_at(root)]
    return workspace, [workspace.plugin_at(workspace.root)]


def _model_overrides(options: CaseOptions) -> ModelConfig:
    overrides: dict[str, Any] = {}
    if options.model:
        overrides |= {"name": options.model, "price": None}
        if "/" in options.model:
            overrides["provider"] = None
    if options.base_url:
        overrides["base_url"] = options.base_url
    if options.price:
        overrides["price"] = parse_price(options.price)
    return ModelConfig.of(**overrides)


def _runs(case: Case, options: CaseOptions, overrides: ModelConfig) -> tuple[PlannedRun, ...]:
    plan = case.run_plan()
    if options.model:
        return (PlannedRun(None, case.model, options.repeat or sum(run.times for run in plan)),)
    return tuple(PlannedRun(run.label, merge(run.model, overrides), options.repeat or run.times) for run in plan)


def _arm(cases: list[PluginCase], options: CaseOptions) -> list[PluginCase]:
    """A case that does not offer the skill would be the same in both arms, and only blur the difference."""
    if (skill := options.with_skill or options.without_skill) is None:
        return cases
    if not (offering := [each for each in cases if skill in each.case.skill_names]):
        known = sorted({name for each in cases for name in each.case.skill_names})
        fix = suggest(skill, known) if known else "list it in a case's `context.skills`"
        raise InputError.of(f"none of these cases offers the skill {skill!r}", fix=fix)
    change = with_skill if options.with_skill else without_skill
    return [replace(each, case=change(each.case, skill)) for each in offering]
