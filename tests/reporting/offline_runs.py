"""Read W&B's own offline files back, with W&B's own tool."""

import json
import subprocess
import sys
from functools import cached_property


class OfflineRun:
    def __init__(self, job_folder):
        (self.file,) = job_folder.glob("wandb/offline-run-*/*.wandb")

    @cached_property
    def records(self):
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", self.file]
        return [json.loads(line) for line in subprocess.check_output(command).splitlines()]

    def of(self, kind):
        return [record[kind] for record in self.records if kind in record]

    @property
    def run(self):
        return self.of("run")[-1]

    @property
    def config(self):
        return self.run["config"]["update"]

    @property
    def history(self):
        return [record["item"] for record in self.of("history")]

    @property
    def summary(self):
        parts = [*self.history, *(r.get("update", {}) for r in self.of("summary"))]
        return {key: value for part in parts for key, value in part.items()}

    def curve(self, name):
        return [(row["train/step"], row[name]) for row in self.history if name in row]

    def table(self, name):
        return json.loads((self.file.parent / "files" / self.summary[f"{name}.path"]).read_text())
