"""The Diff page: a tree that sorts and filters, and the values of a tensor in both files."""

import pytest
import torch
from PySide6.QtCore import Qt

from ckptscope.base.errors import CkptscopeError
from ckptscope.service import diff_requests
from ckptscope_gui.diff.columns import BAR, CHANGE, RELATIVE
from support import files
from support.driving import ThroughJson


def shown(user, parent=0):
    model = user.space.diff.tree.model
    under = model.index_of(parent)
    rows = [row for at in range(model.rowCount(under)) if (row := model.row_at(model.index(at, 0, under)))]
    return {key: each for row in rows for key, each in ({row.key: row} | shown(user, row.id)).items()}


def cell(user, key, column):
    return user.space.diff.tree.model.index_of(shown(user)[key].id).siblingAtColumn(column)


def click(user, key):
    view = user.space.diff.tree.view
    view.scrollTo(cell(user, key, 0))
    place = view.visualRect(cell(user, key, CHANGE)).center()
    user.qtbot.mouseClick(view.viewport(), Qt.MouseButton.LeftButton, pos=place)
    user.settle()


@pytest.fixture
def pair(tmp_path):
    a = {"enc.w": torch.full((4,), 1.5), "enc.b": torch.full((4,), 2.0), "head.w": torch.ones(2), "old": torch.ones(1)}
    b = {"enc.w": torch.full((4,), 1.75), "enc.b": a["enc.b"], "head.w": torch.ones(2) * 3, "new": torch.ones(3)}
    return files.save(a, tmp_path / "a.pth"), files.save(b, tmp_path / "b.pth")


def diff(user, a, b):
    user.drop(a)
    with user.opening(b):
        user.window.commands["diff"].trigger()
    user.settle()
    return user.space.diff


def test_modules_have_totals_and_bars(user, pair):
    page = diff(user, *pair)
    assert list(shown(user)) == ["enc", "enc.w", "head", "head.w", "old", "new"]
    assert cell(user, "enc", CHANGE).data() == "1 of 2 tensors changed"
    assert cell(user, "enc", RELATIVE).data() == "10%"
    assert cell(user, "head.w", RELATIVE).data() == "200%"
    assert not cell(user, "head.w", BAR).data()
    shares = [page.tree.model.bar_share(shown(user)[key]) for key in ("enc", "enc.w", "head")]
    assert 0 < shares[0] < shares[1] < shares[2] <= 1


def test_a_heading_sorts_largest_first_and_keeps_the_selection(user, qtbot, pair):
    page = diff(user, *pair)
    click(user, "enc.w")
    header = page.tree.view.header()
    place = header.rect().center()
    place.setX(header.sectionViewportPosition(RELATIVE) + header.sectionSize(RELATIVE) // 2)
    tops = []
    for _ in range(3):
        qtbot.mouseClick(header.viewport(), Qt.MouseButton.LeftButton, pos=place)
        user.settle()
        tops.append(next(iter(shown(user))))
        assert page.tree.current_row().key == "enc.w"
    assert tops == ["head", "old", "enc"]
    user.window.commands["sort_diff_by_name"].trigger()
    user.settle()
    assert list(shown(user))[-2:] == ["new", "old"]


def test_the_filter_and_the_unchanged(user, qtbot, pair):
    page = diff(user, *pair)
    page.tree.with_same.click()
    user.settle()
    assert shown(user)["enc.b"].status == "same"
    qtbot.keyClicks(page.tree.filter, "added")
    user.until(lambda: list(shown(user)) == ["new"])
    assert page.tree.matches.text() == "1 found"


def test_a_tensor_shows_a_b_and_their_difference_without_leaving_the_page(user, pair):
    page = diff(user, *pair)
    click(user, "enc.w")
    detail = page.detail
    panels = detail.a, detail.b, detail.difference
    assert user.space.tabs.current == "Diff"
    assert user.space.tree.selected_keys() == ["enc.w"]
    user.until(detail.difference.heatmap.isVisible)
    assert all(panel.heatmap.isVisible() for panel in panels)
    detail.as_numbers.click()
    user.until(detail.difference.table.isVisible)
    assert [panel.table.item(0, 0).text() for panel in panels] == ["1.5", "1.75", "0.25"]
    click(user, "new")
    assert detail.note.text() == "Only B has this tensor."
    user.until(lambda: detail.difference.reason.text() == "No values")
    assert [panel.table.isVisible() for panel in panels] == [False, True, False]
    click(user, "enc")
    assert not detail.isVisible()


def test_a_long_list_arrives_as_it_is_scrolled(user, tmp_path):
    a, b = (files.save({f"w{n}": torch.ones(1) * v for n in range(400)}, tmp_path / f"{v}") for v in (1, 2))
    page = diff(user, a, b)
    assert len(shown(user)) < 400
    for _ in range(2):
        page.tree.view.scrollToBottom()
        user.settle()
    assert len(shown(user)) == 400


def test_another_open_file_can_be_b(user, pair):
    for path in reversed(pair):
        user.drop(path)
    (action,) = user.menu("Diff Against an &Open File").actions()
    action.trigger()
    user.settle()
    assert user.space.diff.files.text() == "A is a.pth, B is b.pth"


def test_a_file_that_cannot_be_read_leaves_the_last_diff(user, pair, tmp_path):
    page = diff(user, *pair)
    page.compare_with(str(tmp_path / "absent"))
    user.settle()
    assert user.window.desk.message.isVisible()
    click(user, "head.w")
    assert page.detail.note.text() == "Largest change, at [0]: 1 → 3"


def test_a_server_that_keeps_no_diffs_still_gives_the_tree(start, pair, monkeypatch):
    call = ThroughJson.call

    def released(service, request, job):
        if isinstance(request, diff_requests.OpenDiff):
            raise CkptscopeError("The server does not know it.", "unknown-request")
        return call(service, request, job)

    monkeypatch.setattr(ThroughJson, "call", released)
    user = start(in_process=True)
    diff(user, *pair)
    assert cell(user, "head.w", RELATIVE).data() == "200%"
    assert shown(user)["new"].status == "added"
