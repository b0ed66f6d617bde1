"""The short cuts for large tensors give what torch gives."""

import io

import numpy as np
import pytest
import torch

import ckptscope
from ckptscope.base.threads import map_in_order
from ckptscope.model.tensors import Tensor
from ckptscope.values.casts import cast
from support import files

BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
TARGETS = ["float16", "bfloat16", "float32", "float64", "float8_e5m2", "float8_e4m3fn"]


def bits_of(tensor):
    return tensor.view(BITS[tensor.element_size()])


def our_cast(values, dtype):
    raw = bits_of(values).numpy().view(f"u{values.element_size()}")
    return cast(raw, Tensor(str(values.dtype).removeprefix("torch."), raw.shape), dtype)


def assert_casts_as_torch(values, dtype):
    wanted = values.to(getattr(torch, dtype))
    if dtype == "float8_e4m3fn":  # Only recent releases of torch saturate.
        wanted = values.float().clamp(-448, 448).to(wanted.dtype)
    found = torch.frombuffer(bytearray(our_cast(values, dtype).elements.tobytes()), dtype=wanted.dtype)
    numbers = ~values.double().isnan()
    assert torch.equal(bits_of(found)[numbers], bits_of(wanted)[numbers])
    assert found.double()[~numbers].isnan().all()


@pytest.mark.parametrize("dtype", TARGETS)
@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_cast_as_torch_casts_it(source, dtype):
    assert_casts_as_torch(torch.arange(-(2**15), 2**15).to(torch.int16).view(source), dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("source", [torch.float32, torch.float64])
def test_float32_is_rounded_as_torch_rounds_it_on_each_side_of_every_tie(source, dtype):
    upper = np.arange(1 << 20, dtype=np.uint32) << 12
    bits = np.concatenate([upper, upper + 1, upper + 0xFFF])
    assert_casts_as_torch(torch.from_numpy(bits.view(np.float32)).to(source), dtype)


@pytest.mark.parametrize(
    ("value", "source", "dtype", "overflowed", "underflowed"),
    [
        (65519.0, torch.float32, "float16", False, False),
        (-65520.0, torch.float32, "float16", True, False),
        (float("inf"), torch.float32, "float16", False, False),
        (float("nan"), torch.float32, "float16", False, False),
        (-(2.0**-25), torch.float32, "float16", False, True),
        (2.0**-24, torch.float32, "float16", False, False),
        (-0.0, torch.float32, "float16", False, False),
        (3.4e38, torch.float32, "bfloat16", True, False),
        (-1e-45, torch.float32, "bfloat16", False, True),
        (1e300, torch.float64, "float16", True, False),
        (1e-300, torch.float64, "float16", False, True),
        (1e30, torch.bfloat16, "float16", True, False),
        (1e-30, torch.bfloat16, "float16", False, True),
        (1000.0, torch.float16, "float8_e4m3fn", True, False),
    ],
)
def test_one_loss_among_many_values_is_noticed(value, source, dtype, overflowed, underflowed):
    values = torch.ones(150_000, dtype=source)
    values[70_000] = value
    done = our_cast(values, dtype)
    assert done.overflowed == overflowed
    assert done.underflowed == underflowed


def saved(path, tensor):
    torch.save({"w": tensor}, path)
    return path


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e5m2, torch.int16, torch.float32])
def test_a_large_tensors_statistics_are_those_of_its_values(tmp_path, dtype):
    values = (torch.randn(700, 300, generator=torch.Generator().manual_seed(0)) * 40 + 3).to(dtype)
    odd = dtype.is_floating_point
    if odd:
        values[5, :3] = torch.tensor([float("nan"), float("inf"), -float("inf")]).to(dtype)
    with ckptscope.open(saved(tmp_path / "a.pth", values)) as checkpoint:
        found = checkpoint["w"].statistics()
    finite = values.double()[values.double().isfinite()]
    assert (found.minimum, found.maximum) == (finite.min().item(), finite.max().item())
    assert found.mean == pytest.approx(finite.mean().item(), rel=1e-9)
    assert found.deviation == pytest.approx(finite.std(correction=0).item(), rel=1e-9)
    assert found.zeros == (finite == 0).sum()
    assert (found.nans, found.infinities) == ((1, 2) if odd else (0, 0))
    bins = ((finite - finite.min()) / (finite.max() - finite.min()) * 64).long().clamp(max=63)
    assert list(found.histogram) == bins.bincount(minlength=64).tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("value", ["nan", "-nan", "inf", "-inf"])
def test_verify_finds_one_value_that_is_not_finite_whatever_its_sign(tmp_path, dtype, value):
    values = torch.tensor([torch.finfo(dtype).max, torch.finfo(dtype).min], dtype=dtype).repeat(50)
    assert not ckptscope.check(saved(tmp_path / "a.pth", values), on="cpu", verify=True).findings
    values[41] = float(value.lstrip("-"))
    if value.startswith("-"):
        bits_of(values)[41] |= -(1 << (8 * values.element_size() - 1))
    report = ckptscope.check(saved(tmp_path / "b.pth", values), on="cpu", verify=True)
    assert [finding.code for finding in report.findings] == ["non-finite"]


def test_verify_names_the_one_damaged_tensor_among_large_ones(tmp_path):
    buffer = io.BytesIO()
    torch.save({f"w{n}": torch.full((300_000,), float(n + 1)) for n in range(6)}, buffer)
    four, five = (np.float32(number).tobytes() for number in (4, 5))
    (tmp_path / "a.pth").write_bytes(buffer.getvalue().replace(four * 8, five * 8, 1))
    (finding,) = ckptscope.check(tmp_path / "a.pth", on="cpu", verify=True).findings
    assert finding.code == "corrupt"
    assert list(finding.keys) == ["w3"]


@pytest.mark.parametrize("place", [0, 65_536, 1_048_575, 1_048_576, 2_400_000])
def test_diff_finds_one_changed_value_anywhere_in_a_large_tensor(tmp_path, place):
    values = torch.rand(2_400_001, generator=torch.Generator().manual_seed(0))
    first = saved(tmp_path / "a.pth", values)
    assert not ckptscope.diff(first, saved(tmp_path / "same.pth", values)).differs
    changed = values.clone()
    changed[place] -= 2
    (change,) = ckptscope.diff(first, saved(tmp_path / "b.pth", changed)).changed
    gap = (changed.double() - values.double()).abs().max().item()
    assert change.largest_difference == gap
    assert change.relative_difference == pytest.approx(gap / values.double().norm().item(), rel=1e-9)


def test_equal_bytes_in_another_arrangement_are_a_difference(tmp_path):
    values = torch.arange(9.0).reshape(3, 3)
    assert ckptscope.diff(saved(tmp_path / "a.pth", values), saved(tmp_path / "b.pth", values.T)).differs


def test_threads_keep_the_order_and_run_only_a_little_ahead():
    taken = []

    def items():
        for number in range(100):
            taken.append(number)
            yield number

    results = map_in_order(lambda number: 2 * number, items())
    assert next(results) == 0
    assert len(taken) <= 6
    assert list(results) == list(range(2, 200, 2))


def test_bfloat16_is_read_without_waiting_for_ml_dtypes(tmp_path):
    path = files.save({"w": torch.tensor([-1.5, 3.0, float("nan")]).bfloat16()}, tmp_path / "f.pth")
    code = "import sys, ckptscope; s = ckptscope.open(sys.argv[1])['w'].statistics()"
    assert files.python(f"{code}; print(s.mean, s.nans, 'ml_dtypes' in sys.modules)", path) == "0.75 1 False\n"


def test_a_diff_of_equal_files_does_no_arithmetic(tmp_path, monkeypatch):
    first, second = (files.save({"w": torch.arange(5000.0)}, tmp_path / name) for name in "ab")
    monkeypatch.setattr("ckptscope.values.tensor_diff.measure", None)
    assert not ckptscope.diff(first, second).differs
