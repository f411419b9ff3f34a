import pytest


@pytest.mark.verify
def test_the_plant_investigation(tmp_path):
    from plant_investigation import main

    results = main(tmp_path)
    assert (results["probe before"] >= 0.95, results["certified"], results["gate"]) == (True, True, (1, 0))
    assert "brightness" in results["screen"]
    actions = [results[name] for name in ("before", "after", "one-light", "similar-plants")]
    assert actions == ["retrain", "improve_data", "narrow", "record"]
