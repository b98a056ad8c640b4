"""Gathers a file or folder of monitors into one configuration for each namespace."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatch
from glob import glob
from pathlib import Path
from typing import Any

import click
import yaml

from tocsin.client.yaml_files import YamlFile

PROJECT_FILES = ("montecarlo.yml", "montecarlo.yaml")
TEXT_SETTINGS = ("version", "namespace", "default_resource", "default_domain")
LIST_SETTINGS = ("include_file_patterns", "exclude_file_patterns")
ALWAYS_EXCLUDED = ("target/*", "dbt_packages/*", "dbt_project.y*ml")
# dbt's schema files may hold monitors too.
ROOT_KEYS = ("montecarlo", "namespace", "version", "models", "sources", "seeds", "snapshots", "exposures")


@dataclass
class Source:
    """One namespace, as the server takes it."""

    namespace: str
    default_domain: str = ""
    default_resource: str = ""
    config: dict[str, list[Any]] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)

    def add(self, file: YamlFile, block: yaml.Node) -> None:
        if not isinstance(block, yaml.MappingNode):
            raise file.error(block, "montecarlo: Give sections such as `job:` here.")
        for section, (key, entries) in file.pairs(block).items():
            if not isinstance(entries, yaml.SequenceNode):
                raise file.error(
                    key, f"{section}: Give a list, each entry starting with `- `, or [] for none."
                )
            self.places.setdefault(section, file.place(key))
            merged = self.config.setdefault(section, [])
            for entry in entries.value:
                path = f"{section}.{len(merged)}"
                self.places[path] = file.place(entry)
                merged.append(file.value(entry, path, self.places))


def read_project(path: Path, namespace: str | None, *, needs_namespace: bool = True) -> list[Source]:
    """A file's own namespace beats the project's, which beats the one given."""
    folder = path if path.is_dir() else path.parent
    settings = _settings(folder)
    if path.name in PROJECT_FILES and settings:
        path = folder
    sources: dict[str, Source] = {}
    for found in _files(folder, settings) if path.is_dir() else [path]:
        file = YamlFile(found, str(found))
        for document in file.documents:
            for block in _blocks(file, document):
                own = _text(file, document, "namespace")
                name = own or settings.get("namespace") or namespace or ""
                if needs_namespace and not name:
                    raise click.UsageError("Give --namespace, or set `namespace` in montecarlo.yml.")
                defaults = [settings.get(key, "") for key in ("default_domain", "default_resource")]
                sources.setdefault(name, Source(name, *defaults)).add(file, block)
    if not sources:
        raise click.ClickException(f"{path} holds no YAML with a `montecarlo:` key. Nothing was changed.")
    if namespace and namespace not in sources:
        raise click.ClickException(
            f"The files name the namespace {', '.join(sources)}, not {namespace}. Leave out --namespace."
        )
    return list(sources.values())


def _settings(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for path in filter(Path.is_file, (folder / name for name in PROJECT_FILES)):
        file = YamlFile(path, str(path))
        for document in file.documents:
            pairs = file.pairs(document)
            for name, (key, node) in pairs.items():
                if name in TEXT_SETTINGS:
                    settings[name] = _text(file, document, name)
                elif name in LIST_SETTINGS:
                    patterns = settings[name] = file.value(node, name, {}) or []
                    if not isinstance(patterns, list) or not all(map(_is_pattern, patterns)):
                        raise file.error(key, f"{name}: Give a list of patterns inside this folder.")
                elif "montecarlo" not in pairs:
                    raise _unknown_key(file, key, (*TEXT_SETTINGS, *LIST_SETTINGS))
    return settings


def _is_pattern(pattern: Any) -> bool:
    return isinstance(pattern, str) and bool(pattern.strip("./")) and not pattern.startswith("/")


def _files(folder: Path, settings: dict[str, Any]) -> list[Path]:
    excluded = [*settings.get("exclude_file_patterns", ()), *ALWAYS_EXCLUDED]
    included = settings.get("include_file_patterns") or ["**/*.[yY][mM][lL]", "**/*.[yY][aA][mM][lL]"]
    names = {name for pattern in included for name in glob(pattern, root_dir=folder, recursive=True)}
    kept = (folder / name for name in sorted(names) if not any(fnmatch(name, each) for each in excluded))
    return [path for path in kept if not path.is_dir()]


def _blocks(file: YamlFile, document: yaml.Node) -> Iterator[yaml.Node]:
    """What stands under each `montecarlo:`. A file that only nearly has one is refused, not skipped."""
    pairs = file.pairs(document)
    for name, (key, node) in pairs.items():
        if name == "montecarlo":
            yield node
        elif name == "models" and isinstance(node, yaml.SequenceNode):
            for model in node.value:
                for holder in (model, _inside(file, model, "config")):
                    if block := _inside(file, _inside(file, holder, "meta"), "montecarlo"):
                        yield block
        elif name in ("job", "volume", "audiences", "sla") and isinstance(node, yaml.SequenceNode):
            raise file.error(key, f"Indent {name!r} under `montecarlo:`.")
        elif name in ROOT_KEYS or not file.anchor_lines.isdisjoint(_lines(key, node)):
            continue
        elif "montecarlo" in pairs or get_close_matches(name.lower(), ["montecarlo"], 1, 0.8):
            raise _unknown_key(file, key, ROOT_KEYS)


def _lines(key: yaml.Node, node: yaml.Node) -> range:
    return range(key.start_mark.line, node.end_mark.line + bool(node.end_mark.column))


def _inside(file: YamlFile, node: yaml.Node | None, key: str) -> yaml.Node | None:
    return file.pairs(node).get(key, (None, None))[1]


def _text(file: YamlFile, document: yaml.Node, key: str) -> str:
    node = _inside(file, document, key)
    if node and not isinstance(node, yaml.ScalarNode):
        raise file.error(node, f"{key}: Give a single value here.")
    return (node and file.value(node, key, {})) or ""


def _unknown_key(file: YamlFile, key: yaml.Node, known: Collection[str]) -> click.ClickException:
    hint = "".join(f" Did you mean {name!r}?" for name in get_close_matches(key.value.lower(), known, 1, 0.4))
    return file.error(key, f"Tocsin has no key {key.value!r} here.{hint}")
