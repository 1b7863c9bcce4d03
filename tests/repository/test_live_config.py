"""How the keys from each model's `config.pbtxt` combine with what the operator gives."""

from inferd.config import load_config
from inferd.config.live import LiveConfig


def batching_of(config):
    settings = config.settings_for("m")
    return settings.max_batch, settings.batch_delay


def test_a_model_s_keys_rank_between_its_table_and_the_defaults():
    live = LiveConfig(load_config(None, ["defaults.batch_delay=1", "models.m.max_batch=2"]))
    live.set_model_tables({"m": {"max_batch": 8, "batch_delay": 5}})
    assert (batching_of(live.current), batching_of(live.given)) == ((2, 5), (2, 1))


def test_a_reload_keeps_the_model_s_keys_and_nothing_of_the_old_config():
    live = LiveConfig(load_config(None, ["models.m.max_batch=2", "models.m.batch_delay=1"]))
    live.set_model_tables({"m": {"max_batch": 8}})
    live.replace(load_config())
    assert batching_of(live.current) == (8, 0)


def test_keys_go_with_their_file():
    live = LiveConfig(load_config())
    live.set_model_tables({"m": {"max_batch": 8}})
    assert live.set_model_tables({})
    assert live.current == live.given


def test_the_same_keys_leave_the_very_same_config_since_another_would_repeat_a_load():
    live = LiveConfig(load_config())
    assert live.set_model_tables({"m": {"max_batch": 8}})
    before = live.current
    assert not live.set_model_tables({"m": {"max_batch": 8}})
    assert live.current is before
