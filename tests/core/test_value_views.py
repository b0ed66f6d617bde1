"""Heat maps that lose nothing, the scan for NaN and Inf, and a diff as a tree."""

import math

import numpy as np
import psutil
import pytest
import torch

from ckptscope.base.errors import Cancelled
from ckptscope.base.jobs import Job
from ckptscope.service import diff_requests, requests
from ckptscope.service.local import LocalService
from ckptscope.values.diff_rows import DiffOrder
from support import files, servers


@pytest.fixture
def ask():
    service = LocalService()
    yield lambda request: service.call(request, Job())
    service.close()


@pytest.fixture
def opened(ask, tmp_path):
    return lambda state, name="a": ask(requests.Open(str(files.save(state, tmp_path / name))))


@pytest.fixture
def diffed(ask, opened, tmp_path):
    """Gives the rows of a diff by key, and a reader of their values."""

    def run(a, b, order=None):
        handle = opened(a).handle
        found = ask(diff_requests.OpenDiff(handle, str(files.save(b, tmp_path / "b"))))
        view = ask(diff_requests.ShowDiff(found.id, order or DiffOrder()))
        rows = {row.key: row for page in view.pages for row in page.rows}
        return rows, lambda key: ask(diff_requests.ReadDiffValues(handle, found.id, rows[key].id))

    return run


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("shape", [(3_000_001,), (1501, 999), (3, 1_100_003)])
def test_each_nan_and_inf_marks_its_own_cell(ask, opened, shape, dtype):
    tensor = torch.ones(shape, dtype=dtype)
    tensor.view(-1)[-2], tensor.view(-1)[1] = torch.nan, torch.inf
    handle = opened({"w": tensor}).handle
    found = ask(requests.ReadSlice(handle, 0, path=("str:w",), search=True))
    heatmap = np.array(found.heatmap)
    assert np.flatnonzero(np.isnan(heatmap)).tolist() == [heatmap.size - 1]
    assert np.flatnonzero(np.isinf(heatmap)).tolist() == [0]
    assert tensor[found.first_alarm].isnan()


def test_a_backwards_slice_marks_the_right_cell(ask, opened):
    tensor = torch.ones(1000, 2, 1000)
    tensor[998, 1, 3] = torch.nan
    found = ask(requests.ReadSlice(opened({"w": tensor}).handle, 0, "::-1, 1, 1::2", ("str:w",), search=True))
    assert np.argwhere(np.isnan(found.heatmap)).tolist() == [[0, 0]]
    assert found.steps == (-1, 2)


def test_a_huge_expanded_view_is_not_read_through(ask, opened):
    handle = opened({"w": torch.tensor(torch.nan).expand(1 << 20, 1 << 20)}).handle
    assert not ask(requests.ReadSlice(handle, 0, path=("str:w",), search=True)).is_searched
    assert ask(requests.ScanValues(handle, "if cheap")).with_nan == 1


def test_a_remote_file_is_neither_scanned_nor_downloaded_for_a_look(ask, tmp_path):
    files.save({"w": torch.ones(4096, 4096)}, tmp_path / "f")
    with servers.http_server(tmp_path) as server:
        handle = ask(requests.Open(f"{server.url}/f")).handle
        assert ask(requests.ScanValues(handle, "if cheap")).unread == 1
        assert ask(requests.ReadSlice(handle, 0, path=("str:w",))).expression == ":256, :"
        assert server.sent < 16 << 20


def test_a_tensor_that_cannot_be_read_is_never_counted_as_clean(ask, tmp_path):
    path = files.save({"a": torch.ones(9), "b": torch.ones(100_000)}, tmp_path / "f")
    path.write_bytes(path.read_bytes()[:200_000])
    found = ask(requests.ScanValues(ask(requests.Open(str(path))).handle, "everything"))
    assert found.read == 1
    assert found.unread == 1


def test_a_modules_change_is_that_of_its_floats_with_ties_counted_once(diffed):
    def state(step):
        torch.manual_seed(0)
        w, same, one = torch.randn(5, 5) * step, torch.randn(7), torch.full((1,), step / 2)
        return {"m.w": w, "m.tied": w, "m.same": same, "m.wide": one.expand(9), "m.count": torch.tensor(step * 999)}

    a, b = (torch.cat([state(n)[key].flatten() for key in ("m.w", "m.same", "m.wide")]) for n in (1, 2))
    rows, _ = diffed(state(1), state(2))
    assert rows["m"].relative == pytest.approx(((b - a).norm() / a.norm()).item())
    assert rows["m"].change == "4 of 5 tensors changed"


def test_filtered_groups_total_what_matches_and_new_nans_sort_first(diffed):
    a = {"m.x": torch.ones(1), "m.y": torch.ones(1), "m.xnan": torch.ones(1)}
    b = {"m.x": torch.ones(1) * 2, "m.y": torch.ones(1) * 50, "m.xnan": torch.ones(1) * torch.nan}
    rows, _ = diffed(a, b, DiffOrder("m.x", "relative", descending=True))
    assert list(rows) == ["m", "m.xnan", "m.x"]
    assert rows["m"].largest == 1
    assert rows["m"].gains_nan


def test_one_changed_element_shows_in_the_difference(diffed):
    a = torch.ones(3, 900, 700)
    a[1, 0, 0] = torch.nan
    b = a.clone()
    b[1, 899, 1] = -2
    values = diffed({"w": a}, {"w": b})[1]("w")
    heatmap = np.array(values.difference.heatmap)
    assert heatmap[-1, 0] == -3
    assert np.count_nonzero(heatmap) == 1
    assert math.isnan(values.a.heatmap[0][0])
    assert values.note == "Largest change, at [1, 899, 1]: 1 → -2"


def test_one_nan_shows_in_a_tensor_that_was_added(diffed):
    added = torch.ones(900, 700)
    added[1, 1] = torch.nan
    values = diffed({}, {"w": added})[1]("w")
    assert math.isnan(values.b.heatmap[0][0])


@pytest.mark.parametrize(
    ("a", "b", "difference"),
    [
        (torch.tensor([2**62 + 1]), torch.tensor([2**62]), "-1"),
        (torch.tensor([3], dtype=torch.uint8), torch.tensor([1], dtype=torch.uint8), "-2"),
        (torch.tensor([True]), torch.tensor([False]), "-1"),
        (torch.tensor(1.0), torch.tensor(1.5).half(), "0.5"),
        (torch.tensor([1j]), torch.tensor([2j]), "0+1j"),
        (torch.ones(2), torch.ones(3), None),
        (torch.ones(0), torch.ones(1), None),
        (torch.ones(1), torch.ones(1, device="meta"), None),
        (torch.eye(2).to_sparse(), torch.eye(2).flip(0).to_sparse(), None),
    ],
)
def test_the_difference_is_exact_or_absent_with_a_reason(diffed, a, b, difference):
    values = diffed({"w": a}, {"w": b})[1]("w")
    assert (values.difference and values.difference.values[0][0]) == difference
    assert values.note


def test_a_diff_is_closed_with_its_file(ask, opened, tmp_path):
    handle, other = opened({"w": torch.ones(1)}).handle, files.save({}, tmp_path / "other")
    found = ask(diff_requests.OpenDiff(handle, str(other)))
    ask(requests.Close(handle))
    assert str(other) not in [file.path for file in psutil.Process().open_files()]
    with pytest.raises(Cancelled):
        ask(diff_requests.ShowDiff(found.id, DiffOrder()))
