"""The parts that can be chosen by name, and the plug-ins that add to them.

A plug-in is a user's module. lm imports one only when a command names it: a run records which it
needs, so that it can ask for them, but never imports them itself.
"""

import hashlib
import importlib
import importlib.util
import inspect
import re
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from lm.config.base import Section
from lm.config.schema import Config
from lm.errors import UserError, log, suggest
from lm.records import Record

T = TypeVar("T")
_FILE_MODULE = "lm_plugin_"  # A file's module is named so that it can hide no installed one.


class MissingPlugin(UserError):
    """A run needs code that the command did not name."""


class PluginRecord(Record):
    """One part that a run takes from a plug-in, as the run stores it."""

    plugin: str  # a file's name without its folder, or a module's
    sha256: str  # of its file
    kind: str
    name: str
    setting: str  # that chooses the part


@dataclass(frozen=True)
class _Plugged:
    record: PluginRecord
    module: str
    path: str
    settings: type[Section] | None


_plugged: dict[tuple[str, str], _Plugged] = {}  # by kind and name
_registries: list["Registry[Any]"] = []
_arguments: list[str] = []  # of --plugin, as they were typed


class Registry(Generic[T]):
    """Parts of one kind, such as objectives. `setting` is the one that chooses among them."""

    def __init__(
        self,
        kind: str,
        setting: str,
        built_in: Mapping[str, T],
        names_in: Callable[[Mapping[str, Any]], Iterable[str]] | None = None,
    ):
        """`names_in` finds the chosen names among flat settings, if `setting` is not just one."""
        self.kind, self.setting, self._parts = kind, setting, dict(built_in)
        self.names_in = names_in or (lambda settings: [settings[setting]])
        _registries.append(self)

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __contains__(self, name: object) -> bool:
        return name in self._parts

    def __getitem__(self, name: str) -> T:
        if name not in self._parts:
            raise UserError(
                f"There is no {self.kind} {name}. {suggest(name, self)} If a plug-in adds it, name "
                "that with --plugin."
            )
        return self._parts[name]

    def register(self, name: str, part: T, settings: type[Section] | None = None) -> None:
        """`settings` declares the part's own, which are then named as in `train.NAME.beta`."""
        module, path = _calling_module()
        is_named_by_file = module == "__main__" or module.startswith(_FILE_MODULE)
        plugin = Path(path).name if is_named_by_file and path else module
        if not re.fullmatch(r"[a-z][a-z0-9_]+", name):
            raise UserError(
                f"{plugin} names its {self.kind} {name!r}. A name has two or more lower-case "
                "letters, digits or underscores, and starts with a letter."
            )
        earlier = _plugged.get((self.kind, name))
        if name in self and not (earlier and earlier.path == path):  # A notebook runs cells again.
            owner = earlier.record.plugin if earlier else "lm"
            raise UserError(f"{plugin} adds the {self.kind} {name}, and {owner} has one already.")
        record = PluginRecord(
            plugin=plugin,
            sha256=hash_of_code(path),
            kind=self.kind,
            name=name,
            setting=self.setting,
        )
        self._parts[name] = part
        _plugged[self.kind, name] = _Plugged(record, module, path, settings)

    def code_of(self, name: str) -> str | None:
        """A hash of the plug-in that adds a part, for the keys of caches. lm's own have none."""
        plugged = _plugged.get((self.kind, name))
        return plugged.record.sha256 if plugged else None


def hash_of_code(path: str) -> str:
    """Code from a notebook has no file to go by, so it never counts as the same again."""
    if not Path(path).is_file():
        return uuid.uuid4().hex
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def _calling_module() -> tuple[str, str]:
    """The name and the file of the nearest module on the stack that is not lm's."""
    frames = (each.frame.f_globals for each in inspect.stack(context=0))
    module = next(each for each in frames if each.get("__name__", "").split(".")[0] != "lm")
    return module.get("__name__", ""), module.get("__file__") or ""


def load_plugin(name: str) -> None:
    """Imports a Python file by its path, or an installed module by its name."""
    is_file = name.endswith(".py")
    if is_file:
        _import_file(Path(name).expanduser().resolve(), name)
    else:
        _import_module(name)
    if name not in _arguments:
        _arguments.append(name)


def _import_file(path: Path, name: str) -> None:
    if not path.is_file():
        raise UserError(f"--plugin names {name}, and there is no such file.")
    module_name = _FILE_MODULE + hashlib.sha256(bytes(path)).hexdigest()[:16]
    if module_name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[module_name]
        raise


def _import_module(name: str) -> None:
    missing = UserError(
        f"--plugin names {name}, which is no installed module. A file's name must end in .py."
    )
    if not all(part.isidentifier() for part in name.split(".")):
        raise missing
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # The plug-in itself lacks a package.
            raise
        raise missing from None


def plugin_options() -> list[str]:
    """This command's own, for the commands that it suggests."""
    return [word for name in _arguments for word in ("--plugin", name)]


def _chosen(config: Config) -> list[_Plugged]:
    settings = config.flat()
    keys = [(each.kind, name) for each in _registries for name in each.names_in(settings)]
    return [_plugged[key] for key in dict.fromkeys(keys) if key in _plugged]


def plugins_needed(config: Config) -> list[PluginRecord]:
    return [plugged.record for plugged in _chosen(config)]


def plugins_to_load(config: Config) -> list[tuple[str, str | None]]:
    """For another process: each one's name for `load_plugin`, and any folder to import it from."""
    found: list[tuple[str, str | None]] = []
    for plugged in _chosen(config):
        if plugged.module == "__main__":  # Importing that would run the whole program again.
            raise UserError(
                f"The compiler runs in another process, which cannot import the "
                f"{plugged.record.kind} {plugged.record.name} from your main program. Move it to a "
                "file of its own."
            )
        if plugged.module.startswith(_FILE_MODULE):
            found.append((plugged.path, None))
        else:
            module = Path(plugged.path).resolve().with_suffix("")
            if module.name == "__init__":
                module = module.parent
            found.append((plugged.module, str(module.parents[plugged.module.count(".")])))
    return found


def require_plugins(run: Path, records: Sequence[PluginRecord]) -> None:
    """Refuses to go on without the plug-ins that a run recorded."""
    if missing := [each for each in records if (each.kind, each.name) not in _plugged]:
        parts = " and ".join(
            f"the {each.kind} {each.name} from the plug-in {each.plugin}" for each in missing
        )
        raise MissingPlugin(
            f"{run} needs {parts}, and lm runs no code unasked. If you trust that code, name it "
            "with --plugin, or in Python, import it first."
        )


def warn_of_edits(run: Path, records: Iterable[PluginRecord]) -> None:
    for record in records:
        if _plugged[record.kind, record.name].record.sha256 != record.sha256:
            log.warning(
                "Warning: the code of the %s %s may have changed since %s began with it.",
                *(record.kind, record.name, run),
            )


def with_plugin_settings(config: Config) -> Config:
    """Checks the settings of the chosen plug-ins, and writes out their defaults."""
    declared: dict[str, Any] = {}
    for plugged in _chosen(config):
        if plugged.settings is not None:
            section, name = plugged.record.setting.partition(".")[0], plugged.record.name
            values = getattr(config, section).settings_of(name, plugged.settings)
            dumped = values.model_dump(mode="json")
            if tables := [key for key, value in dumped.items() if isinstance(value, dict)]:
                raise UserError(
                    f"The setting {section}.{name}.{tables[0]} is a table. A plug-in's setting "
                    "must be a number, a text, true or false, or a list of those."
                )
            declared |= {f"{section}.{name}.{key}": value for key, value in dumped.items()}
    for key in config.plugin_keys():
        if key not in declared:
            raise UserError(
                f"Unknown setting {key}. It would belong to a plug-in's {key.split('.')[1]}, and "
                "this run has chosen no such part that has settings."
            )
    return config.changed(declared)
