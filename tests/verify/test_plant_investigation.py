import pytest


@pytest.mark.verify
def test_the_plant_investigation(tmp_path):
    from plant_investigation import main

    results = main(tmp_path)
    assert (min(results["probe before"], results["probe after"]) >= 0.95, results["gate"]) == (True, (1, 0))
    assert results["repaired share"] < 0.05
    assert "contrast" in results["screen"]
    actions = [results[name] for name in ("before", "after", "one-light", "similar-plants")]
    assert actions == ["retrain", "gather_evidence", "narrow", "record"]
