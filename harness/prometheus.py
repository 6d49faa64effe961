"""A real Prometheus on loopback, with the configuration and the rules in docker/monitoring/."""

import contextlib
import json
import subprocess
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import yaml

from harness.broker import free_port
from harness.helpers import started, wait_for

MONITORING = Path(__file__).parent.parent / "docker" / "monitoring"


def alert_rules():
    groups = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]


@contextlib.contextmanager
def prometheus(ports, token):
    """Scrapes each job at its port every second, and its alerts fire without waiting. Yields a query function."""
    config, address = yaml.safe_load((MONITORING / "prometheus.yml").read_text()), f"127.0.0.1:{free_port()}"
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    for job in config["scrape_configs"]:
        job["static_configs"][0]["targets"] = [f"127.0.0.1:{ports[job['job_name']]}"]
    rules = [rule | {"for": "0s"} for rule in alert_rules()]
    Path("prometheus.yml").write_text(yaml.safe_dump(config))
    Path("alerts.yml").write_text(yaml.safe_dump({"groups": [{"name": "all", "rules": rules}]}))
    Path("token").write_text(token)

    def query(expression):
        """The labels and the value of each series."""
        with urlopen(f"http://{address}/api/v1/query?{urlencode({'query': expression})}") as answer:
            return [(one["metric"], float(one["value"][1])) for one in json.load(answer)["data"]["result"]]

    def scrapes():
        with contextlib.suppress(OSError):
            return query("up")

    options = "--config.file=prometheus.yml", "--storage.tsdb.path=series", f"--web.listen-address={address}"
    with started(["prometheus", *options], "prometheus.txt"):
        wait_for(scrapes)
        yield query


def check_rules(cases):
    """Have promtool run the rules. A case is made-up series, a minute, and the alerts that then fire."""
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [
                {
                    "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": f"{minute}m",
                    "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing],
                }
            ],
        }
        for series, minute, firing in cases
    ]
    Path("cases.yml").write_text(yaml.safe_dump({"rule_files": [str(MONITORING / "alerts.yml")], "tests": tests}))
    done = subprocess.run(["promtool", "test", "rules", "cases.yml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
