"""A borrowed GPU machine has no Qt, no S3 libraries and no install, and must still collect the `gpu` tests."""

import os
from pathlib import Path

from support import files

ROOT = Path(__file__).parents[2]
WITHOUT_THE_REST = """
import sys
absent = "PySide6 pyqtgraph pytestqt ckptscope_gui ckptscope_resources boto3 botocore moto s3fs flask hatchling atheris"
sys.modules.update(dict.fromkeys(absent.split()))
"""
COLLECT = """
import pytest
sys.exit(pytest.main(["tests/core", "-m", "gpu", "--collect-only", "-q", "-p", "no:cacheprovider"]))
"""
HELP = """
import runpy
sys.argv[1:] = ["--help"]
runpy.run_module("ckptscope", run_name="__main__")
"""


def test_the_gpu_tests_are_collected_without_the_windows_packages():
    bare = os.environ | {"PYTHONPATH": "core", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert "test_cuda.py" in files.python(WITHOUT_THE_REST + COLLECT, cwd=ROOT, env=bare)


def test_the_commands_are_listed_without_them():
    assert {"desktop", "doctor"} <= set(files.python(WITHOUT_THE_REST + HELP).split())
