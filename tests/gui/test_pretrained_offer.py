"""The window offers a Hugging Face folder's own model."""

import pytest

from ckptscope_gui.dialogs.load_options import LoadOptionsDialog
from support import files
from support.hf_folders import edit_config, save_model

pytest.importorskip("transformers")


def test_the_banner_offers_the_configs_model(user, qtbot, tmp_path):
    user.drop(edit_config(save_model(tmp_path), num_hidden_layers=3))
    assert "LlamaForCausalLM" in user.space.verdict.offer.toolTip()
    user.click(user.space.verdict.offer)
    qtbot.waitUntil(lambda: user.document.report is not None, timeout=120_000)
    assert [found.title for found in user.document.report.findings] == ["The file is missing layers"]
    assert user.document.options.model == "auto"
    assert not user.space.verdict.offer.isVisible()


def test_the_options_offer_it_only_beside_a_config(user, tmp_path):
    user.drop(files.save(files.weights(), tmp_path / "plain.pth"))
    assert not user.space.verdict.offer.isVisible()
    assert not user.window.commands["check_config"].isEnabled()
    assert LoadOptionsDialog(user.window, user.document).use_config.isHidden()
    user.drop(save_model(tmp_path / "model"))
    LoadOptionsDialog(user.window, user.document).open()
    user.click(user.dialog().use_config)
    assert user.dialog().choices().model == "auto"
    user.dialog().reject()


def test_from_pretrained_loads_in_the_chosen_dtype(user, qtbot, tmp_path):
    user.drop(save_model(tmp_path))
    user.window.commands["load_options"].trigger()
    user.dialog().dtype.setCurrentText("bfloat16")
    user.click(user.dialog().accept_button)
    user.settle()
    box = user.space.controls.strategy
    assert box.model().item(box.findData("from-pretrained")).isEnabled()
    box.setCurrentText("from-pretrained")
    user.click(user.space.controls.load_button)
    page = user.space.memory
    qtbot.waitUntil(lambda: not page.is_loading, timeout=240_000)
    run = page.selected_run()
    assert (run.strategy, run.status) == ("from-pretrained", "done")
    assert "bfloat16" in run.code
    assert page.view.runs.headerItem().text(0) == "To cpu as bfloat16"
