"""The options of an export."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

from ckptscope.base.shell import ckptscope_command
from ckptscope.model.key_edits import KeyEdit, spell_rename

FORMATS = ("torch", "legacy", "safetensors", "huggingface")
DEFAULT_SHARD_SIZE = "5GB"


@dataclass(frozen=True)
class Repairs:
    """They combine. `docs/troubleshooting.md` describes each.

    Keys are edited in this order: `select`, the prefixes, each of `rename`, each of `drop`. `rename` holds pairs of
    a regular expression and its replacement. A replacement of None drops the keys, at that place in the order.
    Last, each pair of `tie` adds its first key, for the tensor that has its second.
    """

    to: str | None = None
    select: str = ""
    strip_prefix: str = ""
    add_prefix: str = ""
    drop_optimizer: bool = False
    state_dict: bool = False
    portable: bool = False
    salvage: bool = False
    dtype: str | None = None
    compact: bool = True
    rename: tuple[KeyEdit, ...] = ()
    drop: tuple[str, ...] = ()
    format: str | None = None
    tie: tuple[tuple[str, str], ...] = ()
    dequantize: bool = False
    max_shard_size: str | None = None

    @property
    def key_edits(self) -> tuple[KeyEdit, ...]:
        return (*self.rename, *((pattern, None) for pattern in self.drop))

    def merged(self, other: Repairs) -> Repairs:
        """These repairs, with whatever `other` sets and they do not. Its edits of keys follow theirs."""
        unset = [field.name for field in fields(self) if getattr(self, field.name) == field.default]
        return replace(
            replace(self, **{name: getattr(other, name) for name in unset}),
            rename=(*self.rename, *(edit for edit in other.rename if edit not in self.rename)),
            drop=(*self.drop, *(pattern for pattern in other.drop if pattern not in self.drop)),
        )

    def arguments(self) -> list[str]:
        """The options of `ckptscope export` that ask for these repairs."""
        words: list[str] = []
        for field in fields(self):
            value = getattr(self, field.name)
            if value != field.default and not isinstance(value, tuple):
                flag = ("--no-" if value is False else "--") + field.name.replace("_", "-")
                words += [flag] if isinstance(value, bool) else [flag, value]
        for pattern, new in self.key_edits:
            words += ["--drop", pattern] if new is None else ["--rename", spell_rename(pattern, new)]
        for name, source in self.tie:
            words += ["--tie", f"{name}={source}"]
        return words


@dataclass(frozen=True)
class Fix:
    """A way to cure findings. A remap is enough unless `needs_export`."""

    label: str
    repairs: Repairs
    needs_export: bool = True

    def command_line(self, source: str, is_folder: bool = False) -> str:
        words = ["export" if self.needs_export else "remap", source]
        words.append("fixed" if is_folder and not self.needs_export else "fixed.pth")
        return ckptscope_command([*words, *self.repairs.arguments()])
