import pytest

import claimcard as cc

pytestmark = pytest.mark.verify
# The class-mean direction's odds on pythia-70m, with each sentence at its own positions, from an independent run.
ALIGNED = {
    "agr_gender": 3.39,
    "agr_sv_num_pp": 5.20,
    "agr_refl_num_pp": 4.11,
    "npi_any_subj-relc": 1.83,
    "garden_mvrr": 1.28,
    "gss_subord": 1.27,
    "cleft": 4.38,
    "filler_gap_obj": 3.91,
}


def gym(data, tmp_path, *options):
    from causalgym import main

    files = ["--templates", str(data / "causalgym_templates.json"), "--json", str(tmp_path / "out.json")]
    return main([*files, "--model", "EleutherAI/pythia-70m", *options])


def test_causalgym(data, tmp_path):
    accuracy, results = gym(data, tmp_path, "--method=mean", "--method=random")
    mean, random = (sum(task[method]["odds"] for task in results.values()) / 29 for method in ("mean", "random"))
    assert (accuracy, mean, random < 0.1) == (pytest.approx(0.767, abs=0.02), pytest.approx(2.41, abs=0.15), True)
    assert {name: results[name]["mean"]["odds"] for name in ALIGNED} == pytest.approx(ALIGNED, abs=0.4)


def test_alignment_search_beats_the_mean(data, tmp_path):
    assert (
        gym(data, tmp_path, "--method=das", "--task=agr_gender")[1]["agr_gender"]["das"]["odds"] > ALIGNED["agr_gender"]
    )


@pytest.mark.parametrize("options", [{}, {"heads": 16}])
def test_steering_gpt2(options):
    subject = cc.Subject.load("openai-community/gpt2", answers=(" he", " she"))
    names = {"man": ["John", "Paul", "James", "David", "Mark"], "woman": ["Mary", "Anna", "Sarah", "Emma", "Laura"]}
    examples = cc.template_pairs(
        "{name} {did} because",
        {"name": names, "did": ["left", "smiled", "went home", "called", "stayed", "ran"]},
        "name",
    )
    sweep = cc.steering_sweep(subject, examples, **options)
    assert (sweep.monotonic, sweep.doses[-1].target - sweep.doses[0].target > 2) == (True, True)
    (unsteered,) = (dose.sample for dose in sweep.doses if dose.dose == 0)
    assert unsteered == subject.generate(sweep.sample_prompt, max_new_tokens=16)
