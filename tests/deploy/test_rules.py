"""The alert rules under `promtool test rules`: a healthy hour, and one change at a time."""

import subprocess

import yaml

from tests.deploy.files import DEPLOY, alert_rules

# A point each minute. "0+60x60" rises by 60 a minute, and "1x60" stays at 1.
HEALTHY = {
    "oddflow_packets_total": "0+600000x60",
    'oddflow_packets_dropped_total{reason="kernel"}': "0+60x60",
    'oddflow_flows_dropped_total{reason="shed"}': "7x60",
    "oddflow_tap_up": "1x60",
    'oddflow_tap_warning{kind="truncated"}': "0x60",
    'oddflow_flows_scored_total{protocol="TCP"}': "0+6000x60",
    'oddflow_anomalies_total{detector="freeup",protocol="TCP"}': "0+12x60",
    "oddflow_flows_without_networks_total": "0+60x60",
    "oddflow_false_alarm_rate": "0.001x60",
    "oddflow_drift": "0x60",
    'oddflow_learning_state{state="failed"}': "0x60",
    'oddflow_learning_state{state="watching"}': "1x60",
    "oddflow_models_refused_total": "1x60",
    "oddflow_workers": "2x60",
    'oddflow_queue_lag_seconds_bucket{queue="tap",le="1"}': "0+60x60",
    'oddflow_queue_lag_seconds_bucket{queue="tap",le="30"}': "0+60x60",
    'oddflow_queue_lag_seconds_bucket{queue="tap",le="+Inf"}': "0+60x60",
    "oddflow_monitor": "1x60",
    "oddflow_bus_up": "1x60",
    'up{job="oddflow"}': "1x60",
    'oddflow_alerts_lost_total{output="syslog",reason="refused"}': "3x60",
    'oddflow_alerts_waiting{output="eve"}': "0x60",
    'oddflow_write_errors_total{what="alerts"}': "0x60",
    "oddflow_results_lost_total": "0x60",
    "oddflow_records_dropped_total": "0x60",
    "oddflow_files_lost_total": "0x60",
    "oddflow_internal_errors_total": "2x60",
    'oddflow_batches_set_aside_total{reason="failing"}': "0x60",
}
GOES_OFF, COMES_ON, ONE_MORE = "1x20 0x39", "0x20 1x39", "0x55 1x4"
BLINKS_OFF, BLINKS_ON = "1x58 0 0", "0x58 1 1"
# The series that changes, then values that must fire the rule, and values that must not.
CASES = {
    "OddflowAnomalySurge": ("oddflow_anomalies", "0+120x60", "0x53 9000x6"),
    "OddflowDrift": ("oddflow_drift", COMES_ON, BLINKS_ON),
    "OddflowLearningFailed": ('state="failed"', COMES_ON, BLINKS_ON),
    "OddflowModelRefused": ("oddflow_models_refused", ONE_MORE, COMES_ON),
    "OddflowTapDown": ("oddflow_tap_up", GOES_OFF, BLINKS_OFF),
    "OddflowTapIncomplete": ("oddflow_tap_warning", COMES_ON, BLINKS_ON),
    "OddflowPacketsDropped": ("oddflow_packets_dropped", "0+1200x60", "0x53 900000x6"),
    "OddflowFlowsDropped": ("oddflow_flows_dropped", ONE_MORE, "7x55 0x4"),
    "OddflowNoWorker": ("oddflow_workers", GOES_OFF, BLINKS_OFF),
    "OddflowQueueLag": ('le="1"', "0+30x60", "0+57x60"),
    "OddflowNetworksSkipped": ("oddflow_flows_without", "0+1200x60", "0x53 90000x6"),
    "OddflowNoMonitor": ("oddflow_monitor", "1x20 stale", BLINKS_OFF),
    "OddflowBusDown": ("oddflow_bus_up", GOES_OFF, BLINKS_OFF),
    "OddflowRoleDown": ('job="oddflow"', GOES_OFF, "0x60"),
    "OddflowAlertsLost": ("oddflow_alerts_lost", ONE_MORE, COMES_ON),
    "OddflowAlertsStuck": ("oddflow_alerts_waiting", COMES_ON, BLINKS_ON),
    "OddflowWritesFailing": ("oddflow_write_errors", ONE_MORE, COMES_ON),
    "OddflowTrafficLost": ("oddflow_results_lost", ONE_MORE, COMES_ON),
    "OddflowBug": ("oddflow_internal_errors", ONE_MORE, COMES_ON),
    "OddflowBatchesSetAside": ("oddflow_batches_set_aside", ONE_MORE, COMES_ON),
}
# A new process can count these before its first scrape.
FROM_THE_START = ("AlertsLost", "Bug", "BatchesSetAside", "WritesFailing")


def case(name, changes, firing=None):
    """At the end of the hour, that rule fires and no other. `changes` go by part of a name."""
    series = dict(HEALTHY)
    for part, values in changes.items():
        [key] = [key for key in HEALTHY if part in key]
        series[key] = values
    expected = [{"labels": f'{{alertname="{firing}"}}', "value": 1}] if firing else []
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    return {
        "name": name,
        "interval": "1m",
        "input_series": [{"series": key, "values": values} for key, values in series.items()],
        "promql_expr_test": [{"expr": query, "eval_time": "60m", "exp_samples": expected}],
    }


def test_each_rule_fires_alone_and_is_otherwise_quiet(program, tmp_path):
    silence = {"oddflow_packets_total": "9x60", "oddflow_packets_dropped": "0x60"}
    few_flows = {"oddflow_flows_scored": "0+9x60", "oddflow_anomalies": "0+1x60"}
    cases = [
        case("healthy", {}),
        case("a silent tap", silence, "OddflowTapSilent"),
        case("lost records", {"oddflow_records_dropped": ONE_MORE}, "OddflowTrafficLost"),
        case("a lost file", {"oddflow_files_lost": ONE_MORE}, "OddflowTrafficLost"),
        case("no packets, and no tap", silence | {"oddflow_tap_up": "_"}),
        case("a high share of few flows", few_flows | {"oddflow_flows_without": "0x60"}),
    ]
    for rule, (part, firing, quiet) in CASES.items():
        cases += [case(rule, {part: firing}, rule), case(f"not {rule}", {part: quiet})]
    for rule in (f"Oddflow{name}" for name in FROM_THE_START):
        cases.append(case(f"{rule} at once", {CASES[rule][0]: "_x55 1x4"}, rule))
    assert {*CASES, "OddflowTapSilent"} == {rule["alert"] for rule in alert_rules()}

    suite = tmp_path / "suite.yml"
    rules = str(DEPLOY / "prometheus" / "rules.yml")
    suite.write_text(yaml.safe_dump({"rule_files": [rules], "tests": cases}))
    done = subprocess.run([program("promtool"), "test", "rules", suite], capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
