from dataclasses import replace

import pytest

from ckptscope.loading.catalogue import all_strategies
from ckptscope.loading.results import Comparison, Run
from ckptscope.loading.verdict import flaws, judged, recommend, usual_fingerprint, verdict

MIB = 1 << 20
WEIGHTS = 1000 * MIB
GPU = "cuda:0"
FLAWS = {
    "splits tied parameters": {"split_ties": (("a", "b"),)},
    "leaves tensors on meta": {"left_on_meta": ("cache",)},
    "stays mapped to the file": {"file_backed": True},
}


def run(name, host=1000, device=1000, **fields):
    """A sound run that ends on the GPU, with its peaks in MiB."""
    sound = Run(name, name, "done", seconds=1.0, model_device=GPU, fingerprint="same")
    return replace(sound, peak_host_bytes=host * MIB, peak_device_bytes=device * MIB, **fields)


def best(*runs, weights=WEIGHTS, model_seen=False):
    chosen = recommend(runs, GPU, weights, model_seen)
    return chosen and chosen.strategy


def said(*runs):
    return verdict(runs, recommend(runs, GPU, WEIGHTS, False), GPU, WEIGHTS)


def test_device_memory_counts_before_host_memory():
    assert best(run("light host", host=0, device=2000), run("light device", host=2000)) == "light device"


def test_host_memory_counts_before_time():
    assert best(run("fast", host=2000, seconds=0.1), run("lean", seconds=9.0)) == "lean"


@pytest.mark.parametrize("figure", ["host", "device"])
@pytest.mark.parametrize(("peak", "winner"), [(1150, "fast"), (1151, "lean")])
def test_time_decides_between_peaks_within_a_share_of_the_weights(figure, peak, winner):
    assert best(run("lean"), run("fast", seconds=0.1, **{figure: peak})) == winner


@pytest.mark.parametrize(("host", "winner"), [(24, "fast"), (25, "lean")])
def test_host_noise_is_ignored_for_a_small_file(host, winner):
    assert best(run("lean", host=0), run("fast", host=host, seconds=0.1), weights=MIB) == winner


@pytest.mark.parametrize(
    "fault",
    [
        *FLAWS.values(),
        {"not_in_file": ("bias",)},
        {"status": "killed"},
        {"model_device": "cpu"},
        {"fits": False},
        {"fingerprint": "other", "assigns": True},
    ],
)
def test_an_unsound_run_is_never_recommended(fault):
    assert best(run("unsound", host=0, device=0, seconds=0.1, **fault), run("sound")) == "sound"


def test_assign_wins_on_time_only_with_the_users_own_model():
    runs = run("assign", assigns=True, seconds=0.1), run("copy")
    assert best(*runs, model_seen=False) == "copy"
    assert best(*runs, model_seen=True) == "assign"


def test_copying_runs_set_the_usual_fingerprint():
    assigned = run("assign", assigns=True, fingerprint="other")
    assert usual_fingerprint([assigned, assigned, run("copy")]) == "same"
    assert usual_fingerprint([assigned]) == "other"
    assert usual_fingerprint([run("predicted", fingerprint="")]) == ""


def test_a_failed_run_leaves_nothing_mapped():
    assert flaws(run("a", file_backed=True, status="failed")) == []


@pytest.mark.parametrize("reason", FLAWS)
def test_the_verdict_says_why_a_leaner_run_lost(reason):
    sentence = said(run("lean", host=0, **FLAWS[reason]), run("sound"))
    assert sentence == f"Best in plain torch: sound. lean needs less, but {reason}."


def test_the_verdict_warns_of_map_location_alone():
    sentence = said(run("map-only", model_device="cpu"), run("sound"))
    assert sentence.endswith(" map-only leaves the model on the CPU.")


def test_a_prediction_gives_no_time():
    assert said(run("a")).startswith("a puts the model on cuda:0: 1")
    assert "peaking at" in said(run("a"))
    assert "peaking at" not in said(run("a", seconds=None))


@pytest.mark.parametrize(
    ("fault", "of_one", "of_several"),
    [
        ({"status": "cancelled"}, "a: Cancelled.", "Cancelled before"),
        ({"status": "failed", "message": "No loader."}, "a: No loader.", "No strategy put a sound model"),
        ({"fits": False}, "It will not fit.", "No strategy fits"),
        ({"model_device": "cpu"}, "leaves the model on cpu, not cuda:0", "No strategy put a sound model"),
        ({"not_in_file": ("bias",)}, "has nothing for bias", "No strategy put a sound model"),
    ],
)
def test_the_verdict_says_why_nothing_is_recommended(fault, of_one, of_several):
    assert of_one in said(run("a", **fault))
    assert of_several in said(run("a", **fault), run("b", **fault))


def judge(*runs, weights=WEIGHTS, tried_all=True):
    skipped = dict.fromkeys(all_strategies(), "It does not apply.") if tried_all else {}
    return judged(Comparison("f", GPU, "", weights, runs, "", skipped=skipped), model_seen=False)


def test_nothing_is_claimed_of_strategies_that_were_not_tried():
    runs = run("mmap", fits=False), run("stream", needs_ckptscope=True), run("cpu-then-move")
    assert judge(*runs, tried_all=False).verdict.startswith("Best in plain torch, of those tried: cpu-then-move.")
    assert judge(*runs[:2], tried_all=False).verdict.startswith("Only stream does it, of those tried")


@pytest.mark.parametrize(
    ("figures", "overall", "beside"),
    [
        ({"host": 16}, "stream", "stream is leaner, but needs ckptscope."),
        ({"seconds": 0.5}, "stream", "stream is faster, but needs ckptscope."),
        ({"seconds": 2.0}, "mmap", "stream needs ckptscope, and does no better."),
    ],
)
def test_the_best_in_plain_torch_is_named_with_stream_beside_it(figures, overall, beside):
    result = judge(run("slow", seconds=5.0), run("mmap"), run("stream", needs_ckptscope=True, **figures))
    assert result.recommended == overall
    assert result.recommended_plain == "mmap"
    assert result.verdict == f"Best in plain torch: mmap. {beside}"


def test_no_plain_strategy_is_named_when_none_works():
    result = judge(run("mmap", fits=False), run("stream", needs_ckptscope=True))
    assert result.recommended_plain is None
    assert result.verdict == "Only stream does it, and it needs ckptscope."


def test_plain_torch_is_not_said_to_fail_where_it_was_not_tried():
    runs = run("from-pretrained", needs_transformers=True, seconds=2.0), run("stream", needs_ckptscope=True)
    assert judge(*runs, tried_all=False).verdict == "The best of those tried is stream, which needs ckptscope."


def test_a_small_file_makes_the_choice_moot_but_not_the_mistake():
    sentence = judge(run("map-only", model_device="cpu"), run("mmap"), weights=100).verdict
    assert sentence.startswith("At 100 B, the weights are too small for the choice to matter.")
    assert sentence.endswith("map-only leaves the model on the CPU.")


def test_the_newest_run_of_a_strategy_counts_unless_it_was_cancelled():
    runs = run("a", seconds=0.1), run("b"), run("a", seconds=5.0), run("b", status="cancelled")
    assert judge(*runs).recommended == "b"
