import pytest

from inferd.driver import OptionsMap
from inferd.registry import open_driver


def test_setting_again_replaces():
    options = OptionsMap({"a": {"x": 1, "y": 2}})
    options.set("a", {"y": 3})
    assert options.get("a") == {"y": 3}


def test_an_unknown_id_gives_nothing():
    assert OptionsMap({"a": {"x": 1}}).get("b") == {}


@pytest.mark.parametrize("driver", ["a", "a" * 63, "é" * 31])
def test_ids_of_1_to_63_bytes_are_taken(driver):
    assert OptionsMap({driver: {"x": 1}}).get(driver) == {"x": 1}


@pytest.mark.parametrize("driver", ["", "a" * 64, "é" * 32])
def test_other_ids_are_not(driver):
    with pytest.raises(ValueError, match="1 to 63 bytes"):
        OptionsMap({driver: {}})


def test_a_ninth_driver_is_refused_and_the_eight_can_still_change():
    options = OptionsMap({f"d{number}": {} for number in range(8)})
    with pytest.raises(ValueError, match="at most 8"):
        options.set("d8", {"x": 1})
    options.set("d0", {"x": 1})
    assert (options.get("d0"), options.get("d8")) == ({"x": 1}, {})


def test_the_map_keeps_its_own_copy():
    given = {"x": 1}
    options = OptionsMap({"a": given})
    given["x"] = 2
    assert options.get("a") == {"x": 1}


def test_each_driver_receives_only_its_own():
    options = OptionsMap({"xnnpack": {"threads": 1, "feature_level": 2}, "reference": {"feature_level": 3}})
    xnnpack, reference = (open_driver(name, options).options for name in ("xnnpack", "reference"))
    assert (xnnpack.threads, xnnpack.feature_level, reference.feature_level) == (1, 2, 3)
