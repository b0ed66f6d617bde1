"""The findings' cards, the banner, and the buttons that remap."""

import ast
import pathlib
import re
from dataclasses import replace

import torch
from PySide6.QtCore import Qt
from PySide6.QtGui import QGuiApplication
from PySide6.QtWidgets import QLabel, QPushButton

import ckptscope
from ckptscope.findings.model import Finding
from ckptscope_gui.finding_card import FindingCard
from ckptscope_gui.findings_tab import CARDS_A_PAGE
from ckptscope_gui.wording import without_flags
from support import files, troubles

FLAG = re.compile(r"(^|[ (`])--[a-z]{2}")


def cards_of(user, path):
    user.drop(path)
    user.window.commands["show_findings"].trigger()
    return user.space.findings.cards


def run_the_clipboard():
    names = {"torch": torch}
    exec(QGuiApplication.clipboard().text(), names)
    return names


def remap_buttons(user):
    buttons = user.window.findChildren(QPushButton)
    return [button.text() for button in buttons if button.isVisible() and "Remap" in button.text()]


def test_a_card_has_a_title_a_cause_and_code_that_runs(user, tmp_path):
    cards = cards_of(user, files.save(files.training_checkpoint("module."), tmp_path / "f", "cuda:0"))
    assert cards[1].title.text() == "The keys have a wrapper's prefix"
    assert "DataParallel" in cards[1].cause.text()
    user.click(cards[1].copy_button)
    files.net().load_state_dict(run_the_clipboard()["state"])
    QGuiApplication.clipboard().clear()
    user.window.commands["copy_finding_code"].trigger()
    assert QGuiApplication.clipboard().text() == cards[1].code.text()


def test_a_cards_button_fixes_its_own_finding(user, tmp_path):
    cards = cards_of(user, files.save(files.training_checkpoint("module."), tmp_path / "f", "cuda:0"))
    user.click(cards[1].fix_button)
    assert user.dialog().strip.text() == "module."


def test_no_card_names_a_flag(user, tmp_path):
    for name in ("training", "namespace", "tar", "truncated"):
        cards = cards_of(user, troubles.CASES[name][2](tmp_path / name))
        assert cards
        assert not [label.text() for card in cards for label in card.findChildren(QLabel) if FLAG.search(label.text())]


def test_hundreds_of_findings_are_built_a_page_at_a_time(user, qtbot, tmp_path):
    cards_of(user, files.save(files.weights(), tmp_path / "f", "cuda:0"))
    tab = user.space.findings
    many = tuple(Finding("corrupt", "error", f"<b>{n}</b>") for n in range(500))
    user.document.report = replace(user.document.report, findings=many)
    user.document.report_changed.emit()
    user.click(tab.next_button)
    assert tab.cards[0].cause.text() == f"<b>{CARDS_A_PAGE}</b>"
    assert tab.cards[0].title.text() == "Corrupt"
    qtbot.keyClick(tab.cards[0], Qt.Key.Key_Up)
    assert tab.selected() is many[CARDS_A_PAGE - 1]
    tab.show_finding(499)
    assert tab.range.text().endswith("500 of 500")
    assert not tab.next_button.isEnabled()
    assert tab.cards[-1].visibleRegion().boundingRect() == tab.cards[-1].rect()
    user.until(lambda: len(tab.findChildren(FindingCard)) <= CARDS_A_PAGE)


def test_the_banner_offers_the_map_location_line_on_one_line(user, tmp_path):
    user.drop(files.save(files.weights(), tmp_path / "f", "cuda:0"))
    banner = user.space.verdict
    user.window.resize(900, 600)
    assert banner.text.text().startswith("Plain torch.load fails")
    assert banner.copy_line.text() == 'map_location="cpu"'
    assert banner.height() < 3 * banner.fontMetrics().height()
    assert banner.rect().contains(banner.action.geometry())
    user.click(banner.copy_line)
    files.assert_same(run_the_clipboard()["checkpoint"], files.weights())


def test_the_banner_keeps_the_line_back_where_it_would_fail(user, tmp_path):
    user.drop(files.save(files.net(), tmp_path / "f", "cuda:0"))
    assert not user.space.verdict.copy_line.isVisible()
    assert not user.window.commands["copy_map_location"].isEnabled()


def test_remap_buttons_never_name_different_devices(user, tmp_path):
    cards_of(user, files.save(files.weights(), tmp_path / "f", "cuda:0"))
    assert remap_buttons(user) == ["Remap to CPU and Save…"] * 3
    for target in ("cuda:1", "cud"):
        user.space.controls.target.set_device(target)
        assert remap_buttons(user) == ["Remap to GPU and Save…"]
    with user.saving_as(tmp_path / "out.pth"):
        user.click(user.space.verdict.action)
        user.settle()
    assert files.tags_of(tmp_path / "out.pth") == {"cpu"}


def test_a_remap_that_would_change_nothing_says_so_first(user, tmp_path):
    user.drop(files.save(files.weights(), tmp_path / "f"))
    message = user.window.desk.message
    with user.saving_as(tmp_path / "out.pth"):
        user.click(user.space.controls.remap_button)
        user.settle()
        assert "would change nothing" in message.text.text()
        assert not (tmp_path / "out.pth").exists()
        user.click(message.action)
        user.settle()
    assert files.tags_of(tmp_path / "out.pth") == {"cpu"}


def test_the_table_of_devices_says_when_nothing_would_change(user, tmp_path):
    user.drop(files.save({"a": torch.ones(1), "b": torch.ones(2)}, tmp_path / "f", lambda s: f"cuda:{s.nbytes() // 4}"))
    user.click(user.space.controls.remap_button)
    dialog = user.dialog()
    for device, box in dialog.targets.items():
        box.setCurrentText(device)
    user.until(lambda: "would change nothing" in dialog.totals.text())


def test_an_error_names_the_control_and_not_the_flag(user, tmp_path):
    user.drop(troubles.truncated(tmp_path / "f"))
    user.window.commands["export"].trigger()
    dialog = user.dialog()
    user.until(dialog.problem.text)
    assert "tick Salvage" in dialog.problem.text()


def test_every_flag_that_the_core_advises_has_a_control():
    """Add a phrase to `wording.py` for each message that this lists."""
    root = pathlib.Path(ckptscope.__file__).parent
    unseen = (
        # The window always gives one device and no sizes, and exports what cannot be remapped.
        "Say where the tensors should go",
        "A device map already spreads",
        "The GPUs' sizes are for a plan",
        " To export: ",
        " --dequantize",
        # It takes only a .py as a script.
        "is a notebook",
        "`: write `ckptscope trace",
    )
    left = []
    for path in root.rglob("*.py"):
        if path.relative_to(root).parts[0] in ("cli", "findings"):
            continue
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
        sentences = [text for text in texts if isinstance(text, str) and " " in text and not text.startswith(unseen)]
        left += [text for text in sentences if FLAG.search(without_flags(text))]
    assert left == []
