import pytest

import ckptscope
from support import files


def test_each_file_gets_the_report_that_it_gets_alone(tmp_path):
    paths = [
        files.save(files.weights(), tmp_path / "gpu.pth", "cuda:0"),
        tmp_path / "missing.pth",
        files.save(files.weights(), tmp_path / "good.pth"),
    ]
    found = files.run_json("check", *paths, "--on", "cpu", status=1)
    assert [report.pop("file") for report in found["files"]] == list(map(str, paths))
    assert [report["severity"] for report in found["files"]] == ["error", "error", "note"]
    assert found["files"][2] == files.run_json("check", paths[2], "--on", "cpu")
    assert files.run("check", paths[2], paths[2]).stdout.endswith("Checked 2 files: no errors.\n")


def test_an_option_that_suits_only_some_files_is_reported_for_the_others(tmp_path):
    files.save({"net": files.weights()}, tmp_path / "a.pth")
    files.save(files.weights(), tmp_path / "b.pth")
    nested, flat = ckptscope.check(sorted(tmp_path.iterdir()), select="net").files
    assert nested.error is None
    assert "net" in flat.error.message
    with pytest.raises(ckptscope.UsageError):
        ckptscope.check(tmp_path.iterdir(), model="net.py:Net", against=tmp_path / "a.pth")
    with pytest.raises(ckptscope.UsageError, match="empty"):
        ckptscope.check([])
