"""Corrects one of the user's statements, changing as little of its text as it can. None means that it cannot."""

from __future__ import annotations

import ast
import json
import warnings

_DEVICE_KEYWORDS = {
    "load": "map_location",
    "load_file": "device",
    "load_model": "device",
    "safe_open": "device",
    "load_from_checkpoint": "map_location",
    "load_state_dict_from_url": "map_location",
}
_DEVICE_POSITIONS = {"safe_open": 2, "load_model": 3, "load_state_dict_from_url": 2}
# Many libraries have a `load`, and only these are known to take `map_location`.
_HAVE_TORCHS_LOAD = {"torch", "th", "T", "t", "jit", "serialization", "ckptscope"}
_MOVES = {"to", "cuda", "cpu", "half", "float", "double", "bfloat16", "type"}


def _last_name(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def _is_a_known_loader(call: ast.Call) -> bool:
    """Whether its arguments can be told by their position, and one can be added."""
    name = _last_name(call.func)
    if name == "load":
        return isinstance(call.func, ast.Attribute) and _last_name(call.func.value) in _HAVE_TORCHS_LOAD
    # Many people have a `load_model` of their own.
    return name != "load_model" or len(call.args) > _DEVICE_POSITIONS[name]


def _device_given(call: ast.Call) -> ast.expr | None:
    given = [word.value for word in call.keywords if word.arg in ("map_location", "device")]
    if _is_a_known_loader(call):
        given += call.args[_DEVICE_POSITIONS.get(_last_name(call.func), 1) :]
    return next(iter(given), None)


def _holder(node: ast.expr) -> ast.expr:
    """For `state[key]`, that is `state`."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return node


class Code:
    """A statement, or the heading of one."""

    def __init__(self, text: str) -> None:
        self._data = text.encode(errors="replace")
        self._tree: ast.AST = ast.Module([], [])
        for whole in (text, f"{text}\n pass"):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    self._tree = ast.parse(whole)
                break
            except (SyntaxError, ValueError, RecursionError):
                continue

    def _offset(self, line: int | None, column: int | None) -> int:
        return sum(map(len, self._data.splitlines(keepends=True)[: (line or 1) - 1])) + (column or 0)

    def _span(self, node: ast.expr | ast.stmt | ast.keyword) -> tuple[int, int]:
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

    def _text(self, node: ast.expr) -> str:
        return self._data[slice(*self._span(node))].decode()

    def _replaced(self, span: tuple[int, int], text: str) -> str:
        return self._data[: span[0]].decode() + text + self._data[span[1] :].decode()

    def _calls(self, *names: str) -> list[ast.Call]:
        calls = (node for node in ast.walk(self._tree) if isinstance(node, ast.Call))
        return [call for call in calls if _last_name(call.func) in names]

    def _loaders(self) -> list[ast.Call]:
        return [call for call in self._calls(*_DEVICE_KEYWORDS) if _is_a_known_loader(call) or _device_given(call)]

    def _assignment(self, holding: ast.AST | None = None) -> tuple[ast.stmt, ast.expr, ast.expr] | None:
        """The statement, its one target and its value."""
        for node in ast.walk(self._tree):
            if not isinstance(node, ast.stmt) or (holding and holding not in ast.walk(node)):
                continue
            if isinstance(node, ast.Assign) and len(node.targets) == 1:
                return node, node.targets[0], node.value
            if isinstance(node, ast.AnnAssign) and node.value:
                return node, node.target, node.value
        return None

    def target(self) -> str | None:
        """What holds the loaded value afterwards: for `state[key] = ...`, that is `state`."""
        found = self._assignment(holding=next(iter(self._loaders()), None))
        target = _holder(found[1]) if found else None
        return self._text(target) if isinstance(target, (ast.Name, ast.Attribute)) else None

    def filled_from(self) -> str | None:
        """The variable that holds what it gives to `load_state_dict`."""
        given = (_holder(call.args[0]) for call in self._calls("load_state_dict") if call.args)
        return next((self._text(node) for node in given if isinstance(node, (ast.Name, ast.Attribute))), None)

    def loads_a_whole_model(self) -> bool:
        """Whether the model itself goes wherever its checkpoint is sent."""
        return bool(self._calls("load_from_checkpoint"))

    def filled_model(self) -> str | None:
        """What it calls `load_state_dict` on."""
        for call in self._calls("load_state_dict"):
            if isinstance(call.func, ast.Attribute) and not isinstance(call.func.value, ast.Call):
                return self._text(call.func.value)
        return None

    def without_moves(self) -> str | None:
        """With its one `.to(device)` or `.cuda()` left out."""
        calls = self._calls("to", "cuda")
        if len(calls) != 1 or not isinstance(calls[0].func, ast.Attribute):
            return None
        arguments = [*calls[0].args, *(word for word in calls[0].keywords if word.arg != "non_blocking")]
        return None if len(arguments) > 1 else self._replaced(self._span(calls[0]), self._text(calls[0].func.value))

    def moves_each_item(self) -> bool:
        """Whether it has a move like that of `{key: value.to(device) for key, value in ...}`."""
        loops = (node for node in ast.walk(self._tree) if isinstance(node, ast.comprehension))
        items = {node.id for loop in loops for node in ast.walk(loop.target) if isinstance(node, ast.Name)}
        moves = (call.func for call in self._calls("to", "cuda"))
        return any(isinstance(move, ast.Attribute) and _last_name(move.value) in items for move in moves)

    def loading_to(self, device: str) -> str | None:
        """With its loader told to put the tensors on `device`."""
        return next(filter(None, (self._sent_to(call, device) for call in self._loaders())), None)

    def _sent_to(self, call: ast.Call, device: str) -> str | None:
        if given := _device_given(call):
            is_so_already = isinstance(given, ast.Constant) and given.value == device
            return None if is_so_already else self._replaced(self._span(given), json.dumps(device))
        arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
        # Each of these may already say where the tensors go.
        is_starred = any(isinstance(argument, ast.Starred) for argument in call.args)
        if not arguments or is_starred or any(word.arg in (None, "device_map", "into") for word in call.keywords):
            return None
        end = max(self._span(argument)[1] for argument in arguments)
        return self._replaced((end, end), f", {_DEVICE_KEYWORDS[_last_name(call.func)]}={json.dumps(device)}")

    def with_parameter_outermost(self) -> str | None:
        """`nn.Parameter(t).to(device)` as `nn.Parameter(t.to(device))`, and likewise `nn.Parameter(t) * 0.02`."""
        found = self._assignment()
        if found is None:
            return None
        inner = found[2].left if isinstance(found[2], ast.BinOp) else found[2]
        while isinstance(inner, ast.Call) and isinstance(inner.func, ast.Attribute) and inner.func.attr in _MOVES:
            inner = inner.func.value
        if inner is found[2] or not isinstance(inner, ast.Call) or _last_name(inner.func) != "Parameter":
            return None
        if not inner.args or self._span(inner)[0] != self._span(found[2])[0]:
            return None
        data, (start, end), whole_end = inner.args[0], self._span(inner), self._span(found[2])[1]
        moves, (data_start, data_end) = self._data[end:whole_end].decode(), self._span(data)
        needs_no_brackets = isinstance(data, (ast.Call, ast.Name, ast.Attribute, ast.Subscript))
        moved = (self._text(data) if needs_no_brackets else f"({self._text(data)})") + moves
        before, after = self._data[start:data_start].decode(), self._data[data_end:end].decode()
        return self._replaced((start, whole_end), before + moved + after)

    def wrapped_in(self, wrapper: str) -> str | None:
        """With the value that it assigns passed through `wrapper`."""
        found = self._assignment()
        if found is None or isinstance(found[1], ast.Tuple):
            return None
        return self._replaced(self._span(found[2]), f"{wrapper}({self._text(found[2])})")

    def as_buffer(self) -> str | None:
        found = self._assignment()
        if found is None or not isinstance(target := found[1], ast.Attribute):
            return None
        call = f"{self._text(target.value)}.register_buffer({json.dumps(target.attr)}, {self._text(found[2])})"
        return self._replaced(self._span(found[0]), call)
