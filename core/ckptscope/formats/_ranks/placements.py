"""Reads what a pickled DTensor says of its mesh and placements, and works out which box of the whole it holds."""

from __future__ import annotations

import math
from typing import NamedTuple

from ckptscope.formats._ranks.joining import Shape, count_in, is_plain
from ckptscope.model.contents.entries import entries
from ckptscope.model.records import Instance
from ckptscope.model.tensors import Tensor


class Uncertain(Exception):
    """A DTensor's place in the whole cannot be told. The message continues a sentence that starts with its name."""


class Mesh(NamedTuple):
    """As one rank saw it. `ranks` are those of the whole run, as far as it lists them."""

    shape: Shape
    coordinate: Shape | None
    rank: int | None
    ranks: Shape


class Placed(NamedTuple):
    local: Tensor
    offsets: Shape
    mesh: Mesh


def class_name(value: object) -> str:
    named = value.subclass if isinstance(value, Tensor) else value
    return str(getattr(named, "path", "")).rpartition(".")[2]


def is_dtensor(value: object) -> bool:
    return isinstance(value, Tensor) and class_name(value) == "DTensor"


def _attributes(value: object) -> dict[object, object]:
    return value.attributes if isinstance(value, Instance) else {}


def _integers(value: object) -> Shape | None:
    if isinstance(value, (tuple, list)) and all(count_in(item) is not None and type(item) is int for item in value):
        return tuple(value)
    return None


def _size(value: object) -> int:
    """An axis that was flattened from several has a nest of their sizes."""
    return math.prod(map(_size, value)) if isinstance(value, tuple) else count_in(value) or 0


def _mesh_shape(state: dict[object, object]) -> Shape:
    """Until torch 2.8 a mesh kept a tensor of its ranks, and since then a layout, of which there are two forms."""
    layout = _attributes(state.get("_layout"))
    if isinstance(axes := layout.get("axes"), tuple):
        return tuple(_size(_attributes(axis).get("shape")) for axis in axes)
    if (sizes := layout.get("shape")) is not None:
        return tuple(map(_size, sizes if isinstance(sizes, tuple) else (sizes,)))
    ranks = state.get("mesh", state.get("_mesh"))
    return ranks.shape if isinstance(ranks, Tensor) else ()


def _position(shape: Shape, coordinate: Shape) -> int:
    return sum(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(coordinate))


def read_mesh(value: object) -> Mesh:
    state = _attributes(value)
    shape, coordinate = _mesh_shape(state), _integers(state.get("_coordinate_on_dim"))
    ranks = _integers(state.get("_flatten_rank_map", state.get("_flatten_mesh_list"))) or ()
    if not shape or not all(shape) or "_coordinate_on_dim" not in state:
        raise Uncertain("has a device mesh in a form that is unknown here")
    if coordinate is not None and (len(coordinate) != len(shape) or any(map(int.__ge__, coordinate, shape))):
        raise Uncertain("lies outside its device mesh")
    rank = count_in(state.get("_rank"))
    if rank is None and coordinate is not None and len(ranks) == math.prod(shape):
        rank = ranks[_position(shape, coordinate)]
    return Mesh(shape, coordinate, rank, ranks)


def _spec(tensor: Tensor) -> tuple[object, dict[object, object]]:
    held = dict(entries(tensor) or ())
    return held.get("_local_tensor"), _attributes(held.get("_spec"))


def mesh_of(tensor: Tensor) -> Mesh:
    return read_mesh(_spec(tensor)[1].get("mesh"))


def _splits(spec: dict[object, object], mesh: Mesh, shape: Shape) -> dict[int, list[int]]:
    """For each axis of the tensor that is split, the mesh's axes that split it, in the order in which they do."""
    placements = spec.get("placements")
    if not isinstance(placements, (tuple, list)) or len(placements) != len(mesh.shape):
        raise Uncertain("has placements in a form that is unknown here")
    splits: dict[int, list[int]] = {}
    factors: dict[int, object] = {}
    for mesh_axis, placement in enumerate(placements):
        kind, state = class_name(placement), _attributes(placement)
        if kind == "Replicate":
            continue
        axis = state.get("dim")
        if kind not in ("Shard", "_StridedShard") or not isinstance(axis, int) or not -len(shape) <= axis < len(shape):
            raise Uncertain(f"is placed as {kind or 'something unknown'}, and not as whole values")
        splits.setdefault(axis % len(shape), []).append(mesh_axis)
        if kind == "_StridedShard":
            factors[mesh_axis] = state.get("split_factor", state.get("_split_factor"))
    for axis, order in splits.items():
        if not factors.keys().isdisjoint(order):
            # FSDP2 over tensor parallelism, which cut the tensor first.
            later = math.prod(mesh.shape[mesh_axis] for mesh_axis in order[1:])
            if factors.get(order[0]) != later or shape[axis] % later or not factors.keys().isdisjoint(order[1:]):
                raise Uncertain("is split with a stride, unevenly or in an unusual order")
            order.append(order.pop(0))
    stated = spec.get("shard_order")
    for entry in stated if isinstance(stated, tuple) else ():
        if not isinstance(entry, Instance) or list(entry.args[1]) != splits.get(entry.args[0] % len(shape)):
            raise Uncertain("is split in an unusual order")
    return splits


def place(tensor: Tensor) -> Placed | None:
    """None if the rank that saved it is outside its mesh."""
    local, spec = _spec(tensor)
    mesh = read_mesh(spec.get("mesh"))
    if mesh.coordinate is None:
        return None
    if not isinstance(local, Tensor) or not is_plain(local) or local.dtype != tensor.dtype:
        raise Uncertain("is not made of plain tensors")
    offsets, sizes = [0] * len(tensor.shape), list(tensor.shape)
    for axis, order in _splits(spec, mesh, tensor.shape).items():
        for mesh_axis in order:
            # As torch.chunk does it, so late parts may be short or empty.
            each = -(-sizes[axis] // mesh.shape[mesh_axis])
            start = min(each * mesh.coordinate[mesh_axis], sizes[axis])
            offsets[axis] += start
            sizes[axis] = min(each, sizes[axis] - start)
    if local.shape != tuple(sizes) and (local.numel or math.prod(sizes)):
        raise Uncertain("has a part of another shape than its placements give")
    return Placed(local, tuple(offsets), mesh)
