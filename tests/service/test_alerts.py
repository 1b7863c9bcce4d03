"""When the shipped alerts fire, as Prometheus evaluates them."""

import json
import shutil
import subprocess

import pytest

from support.models import ROOT


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_a_pi_s_short_dip_and_its_heat_raise_alerts(tmp_path):
    series = {
        'inferd_throttled{instance="weak", by="under_voltage"}': "0x4 1 0x14",
        'inferd_throttled{instance="hot", by="under_voltage"}': "0x20",
        'inferd_temperature_celsius{instance="weak"}': "60x20",
        'inferd_temperature_celsius{instance="hot"}': "82x20",
        'inferd_temperature_celsius{instance="pc"}': "82x20",
    }
    firing = {
        "expr": 'count by (alertname, instance) (ALERTS{alertstate="firing"})',
        "eval_time": "15m",
        "exp_samples": [
            {"labels": '{alertname="InferdUnderVoltage", instance="weak"}', "value": 1},
            {"labels": '{alertname="InferdPiTooHot", instance="hot"}', "value": 1},
        ],
    }
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [firing]}
    file = tmp_path / "test.yml"
    file.write_text(json.dumps({"rule_files": [str(ROOT / "monitoring/alerts.yml")], "tests": [test]}))
    subprocess.run(["promtool", "test", "rules", file], check=True)
