"""A quantized weight is one row of the tree, with the values that it stands for."""

import pytest
import torch

import ckptscope
from ckptscope.base.jobs import Job
from ckptscope.model.contents.rows import Order, RowEdit
from ckptscope.model.repairs import Repairs
from ckptscope.service import requests
from support import quantized
from support.driving import ThroughJson

WEIGHT = ("group:fc", "weight:weight")


@pytest.fixture
def ask():
    service = ThroughJson()
    yield lambda request: service.call(request, Job())
    service.close()


def rows_of(view):
    return {row.path: row for page in view.pages for row in page.rows}


@pytest.mark.parametrize("name", ["nf4 nested", "gptq 4", "fp8 one"])
def test_the_stored_tensors_lie_under_their_weight(ask, name, tmp_path):
    layer = quantized.LAYERS[name]()
    file = ask(requests.Open(str(layer.save(tmp_path / "model"))))
    row = rows_of(file.view)[WEIGHT]
    assert (row.dtype, row.detail) == (layer.scheme, "×".join(map(str, layer.plain.shape)))
    assert row.parameters == layer.plain.numel()
    assert row.nbytes == sum(tensor.nbytes for tensor in layer.state.values())
    assert row.id not in [page.parent for page in file.view.pages]
    assert {part.key for part in ask(requests.ListRows(file.handle, Order(), row.id)).rows} == set(layer.state)

    assert ask(requests.Measure(file.handle, 0, WEIGHT)).maximum == pytest.approx(layer.plain.max().item())
    assert ask(requests.ShowTree(file.handle, Order(), reveal=("fc.weight",))).selected == (row.id,)
    assert ask(requests.ShowTree(file.handle, Order(layer.scheme))).matches == len(layer.state)
    largest = ask(requests.ShowOverview(file.handle)).largest[0]
    assert (largest.path, largest.nbytes) == (WEIGHT, row.nbytes)


def test_edits_of_a_weights_row_go_to_the_keys_that_store_it(ask, tmp_path):
    layer = quantized.gptq()
    file = ask(requests.Open(str(layer.save(tmp_path / "model"))))

    def keys_after(path, label, **repairs):
        edits = (RowEdit(path, label),)
        ask(requests.Export(file.handle, str(tmp_path / "out.pth"), Repairs(**repairs), force=True, row_edits=edits))
        return set(torch.load(tmp_path / "out.pth"))

    assert keys_after(WEIGHT, None) == {"fc.bias"}
    assert keys_after((*WEIGHT, "str:g_idx"), None) == {*layer.state, "fc.bias"} - {"fc.g_idx"}
    assert keys_after(WEIGHT[:1], "head", dequantize=True) == {"head.weight", "head.bias"}
    with pytest.raises(ckptscope.CkptscopeError, match="rename its layer"):
        keys_after(WEIGHT, "kernel")


def test_codes_that_pose_as_floats_are_not_taken_for_nan(ask, tmp_path):
    layer = quantized.four_bit(storage=torch.bfloat16)
    assert layer.state["fc.weight"].isnan().any()
    folder = layer.save(tmp_path / "model")
    assert not ask(requests.ScanValues(ask(requests.Open(str(folder))).handle, "everything")).with_nan
    assert "non-finite" not in [found.code for found in ckptscope.check(folder, on="cpu", verify=True).findings]

    layer.state["fc.weight.absmax"][3] = torch.nan
    file = ask(requests.Open(str(layer.save(tmp_path / "broken"))))
    assert rows_of(file.view)[WEIGHT].id in ask(requests.ScanValues(file.handle, "everything")).nan_rows


def test_the_window_shows_a_weight_decoded_and_exports_it_plain(user, tmp_path):
    layer = quantized.awq()
    user.drop(layer.save(tmp_path / "model"))
    user.space.show_page("Tensor")
    user.space.tree.select_path(WEIGHT)
    user.until(lambda: user.space.tensor.plots and user.space.tensor.figures["maximum"].text() not in ("", "–"))
    assert user.space.tensor.figures["maximum"].text() == f"{layer.plain.max().item():.5g}"
    assert user.space.tensor.note.text().startswith("Decoded from AWQ, 4 bits, groups of 64 · 96×192")

    user.window.commands["export"].trigger()
    dialog = user.dialog()
    dialog.switches["dequantize"].setChecked(True)
    user.until(lambda: "Decoded from AWQ" in dialog.remarks.toPlainText())
    with user.saving_as(tmp_path / "plain.pth"):
        user.click(dialog.accept_button)
        user.until((tmp_path / "plain.pth").exists)
    user.settle()
    assert torch.equal(torch.load(tmp_path / "plain.pth")["fc.weight"], layer.plain)


def test_a_weight_that_cannot_be_decoded_says_why(user, tmp_path):
    user.drop(quantized.gptq().save(tmp_path / "model", with_config=False))
    user.space.show_page("Tensor")
    user.space.tree.select_path(WEIGHT)
    user.until(lambda: "This GPTQ weight cannot be decoded" in user.space.tensor.empty.reason.text())
    assert user.space.tensor.empty.isVisible()
