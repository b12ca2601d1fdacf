"""The `maintain` stage, which keeps a server's draft fresh. Its refresh is a job of its own."""

import math
import shutil
import uuid
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, Self

from omegaconf import OmegaConf

from specflow.base.errors import UserError
from specflow.base.files import atomic, digest, read_jsonl
from specflow.base.hub import find_repository
from specflow.base.processes import environment
from specflow.base.settings import parse
from specflow.chat.messages import openai_messages
from specflow.cli.config import Config
from specflow.data.same_prompt import TRAINED_PROMPTS, Prompts
from specflow.engines.endpoint import PROBE_PROMPTS
from specflow.engines.vllm.plugin_client import DraftServer, Status
from specflow.evaluation.confirming import Swap
from specflow.flow.inventory import entries, prune
from specflow.flow.metrics import ABSENT, Result
from specflow.flow.nodes import this_node
from specflow.flow.results import Job, Results
from specflow.flow.stage import Context, Stage, read_history
from specflow.formats.checkpoint import WEIGHTS_FILE, weights_id
from specflow.maintenance.history import History, Refresh, history_of, new_name
from specflow.maintenance.refresh import refresh_config
from specflow.maintenance.traffic import has_rows, take_snapshot

_KEPT_RESULTS = 50  # of this stage in the store, which cron would otherwise fill


@dataclass(kw_only=True)
class MaintainResult(Result):
    action: Literal["none", "kept", "swapped"]
    because: str
    new_prompts: int = ABSENT
    # With a refresh, from its gate:
    baseline_acceptance_length: float = ABSENT
    acceptance_length: float = ABSENT

    def summary(self) -> str:
        return f"{self.action}: {self.because}"


class Maintain(Stage):
    """Looks at a server and its logs and, if there is reason to, refreshes and swaps its draft."""

    isolated = False
    result_type = MaintainResult

    config: dict[str, Any]  # the run's settings, which the refresh starts from
    run_id: str = ""  # a server can change at any time, so no result is ever taken as cached

    unkeyed = {"config"}

    def resolve(self) -> Self:
        return self.model_copy(update={"run_id": uuid.uuid4().hex})

    def check(self, store: Path) -> None:
        config = parse(Config, self.config)
        link = config.publish.folder()
        if not (config.maintain.url and config.data.path and link):
            raise UserError(
                "pipeline=maintain needs the server, its logs and a place for its drafts: "
                "maintain.url=http://HOST:8000 data.path=LOGS publish.path=DIR."
            )
        if config.publish.repo or this_node().count > 1:
            raise UserError("pipeline=maintain runs on one node, and does not take publish.repo.")
        if link.is_relative_to(store.resolve()):
            raise UserError(f"publish.path={link} is in the store, which is pruned. Name another.")
        History(link).check()

    def run(self, context: Context) -> MaintainResult:
        maintainer = _Maintainer(self.config, context)
        with maintainer.history.locked() as is_alone:
            if not is_alone:
                return MaintainResult(action="none", because="another run is at work")
            results = [
                each for each in entries(context.store, "maintain") if each.path != context.folder
            ]
            for entry in sorted(results, key=lambda entry: entry.created)[:-_KEPT_RESULTS]:
                prune(entry)
            return maintainer.run()


class _Maintainer:
    """One run of the stage. It goes on from wherever a killed one has stopped."""

    def __init__(self, values: dict[str, Any], context: Context) -> None:
        self.values, self.config, self.context = values, parse(Config, values), context
        self.settings, link = self.config.maintain, self.config.publish.folder()
        assert link
        self.history = History(link)
        self.server = DraftServer(str(self.settings.url))
        # The snapshot of the logs, and the refresh's own store. Both go once it is decided.
        self.work = context.store / "maintaining" / f"for-{digest(str(link))[:12]}"

    def run(self) -> MaintainResult:
        status = self._undo_unconfirmed_swap()
        refresh = self.history.state.refresh
        if refresh and not (
            refresh.baseline_id == status.draft.id and self._work_of(refresh).exists()
        ):
            self.history.begin(None)
        if not self.history.state.refresh:
            result = self._follow_server(status) or self._begin(status)
            if result:
                return result
        result = self._refresh_and_swap(status)
        self.history.decide(result.action == "swapped", self.settings.keep)
        shutil.rmtree(self.work)
        return result

    def _work_of(self, refresh: Refresh) -> Path:
        return self.work / refresh.name

    def _as_served(self, name: str) -> str:
        return str(history_of(Path(self.settings.served_path or self.history.link)) / name)

    def _undo_unconfirmed_swap(self) -> Status:
        status, refresh = self.server.status(), self.history.state.refresh
        if refresh and status.draft.id == weights_id(self.history.folder / refresh.name):
            self.server.roll_back(status.draft.id)
            return self.server.status()
        return status

    def _follow_server(self, status: Status) -> MaintainResult | None:
        """Settle a difference between the draft in service and the newest in the history."""
        state, newest = self.history.state, self.history.newest()
        if not newest or newest[1] == status.draft.id:
            return None
        if status.previous:  # someone has swapped or rolled back on purpose
            for name in [name for name in state.drafts if state.drafts[name] == status.draft.id]:
                self.history.make_newest(name)
        elif status.draft.id in state.replaced_ids:
            self.server.swap(self._as_served(newest[0]), newest[1])
            return MaintainResult(
                action="swapped", because="the server had restarted with an older draft"
            )
        return None

    def _begin(self, status: Status) -> MaintainResult | None:
        """Begin a refresh, or else return why there is none."""
        shutil.rmtree(self.work, ignore_errors=True)
        baseline = self._find_draft(status)
        refresh = Refresh(
            name=new_name(), baseline_id=status.draft.id, baseline_folder=str(baseline)
        )
        data, earlier = self.config.data, self.config.refresh.earlier
        if not has_rows(data):
            return MaintainResult(action="none", because="the logs are empty", new_prompts=0)
        target = self.config.target
        if not target.path:
            served = {"path": status.target, "revision": status.target_revision}
            target = target.model_copy(update=served)
        data = data.for_target(target)
        # Requests to a LoRA adapter are another model's.
        data = data.model_copy(update={"model": data.model or status.models})
        whole = {"path": earlier, "since": None, "until": None, "model": self.config.data.model}
        snapshot = take_snapshot(
            data,
            data.model_copy(update=whole) if earlier else None,
            seen=Prompts.read(self.history.seen_file(self.history.state.seen)),
            learned=Prompts.read(baseline / TRAINED_PROMPTS),
            folder=self._work_of(refresh),
        )
        if snapshot.new_prompts < self.settings.min_requests:
            shutil.rmtree(self.work)
            because = f"{snapshot.new_prompts} new prompts are fewer than maintain.min_requests"
            return MaintainResult(action="none", because=because, new_prompts=snapshot.new_prompts)
        with atomic(self.history.folder / f"{refresh.name}.seen") as file:
            file.write_bytes(snapshot.all_prompts.hashes.tobytes())
        self.history.begin(refresh)
        self.context.note(f"Refreshing {status.draft.name} on {snapshot.new_prompts} new prompts.")
        return None

    def _find_draft(self, status: Status) -> Path:
        """Find a copy of the draft in service. The server's own path may mean nothing here."""
        history, draft = self.history, self.config.draft
        folders = [history.folder / name for name in history.state.drafts]
        folders += [history.link, Path(status.draft.name)]
        if draft.path:
            weights = find_repository(draft.path, draft.revision, "draft.path").file(WEIGHTS_FILE)
            folders.append(weights.parent if weights else Path(draft.path).expanduser())
        for folder in folders:
            if weights_id(folder) == status.draft.id:
                return folder.resolve()
        raise UserError(
            f"The server drafts with {status.draft.name}, and no copy of that is found here. Give "
            "one as draft.path."
        )

    def _refresh_and_swap(self, status: Status) -> MaintainResult:
        refresh = self.history.state.refresh
        assert refresh
        results, candidate = self._refresh(refresh, status), self.history.folder / refresh.name
        self.context.restore_history(read_history(Path(results.stages["train"].path or "")))
        gate = results.stages["gate"].metrics
        figures = {name: gate[name] for name in ("acceptance_length", "baseline_acceptance_length")}
        change = "{baseline_acceptance_length:.3f} to {acceptance_length:.3f}".format(**figures)
        if results.rejected:
            return MaintainResult(action="kept", because=str(results.error), **figures)
        if gate["verdict"] != "better":
            because = f"the refresh is not clearly better, at {change}"
            return MaintainResult(action="kept", because=because, **figures)
        swap = Swap(self.server, self.settings, self.context.note, _held_out_prompts(results))
        if not swap.run(self._as_served(refresh.name), weights_id(candidate)):
            because = "the server accepted less with the new draft, and was rolled back"
            return MaintainResult(action="kept", because=because, **figures)
        return MaintainResult(action="swapped", because=f"the gate measured {change}", **figures)

    def _refresh(self, refresh: Refresh, status: Status) -> Results:
        """Run `pipeline=refresh`, which publishes its draft in the history if that passes."""
        from specflow.cli.job import run_job

        destination = self.history.folder / refresh.name
        values = refresh_config(self.values, status, refresh, self._work_of(refresh), destination)
        assert self.context.logs
        self.context.logs.mkdir(parents=True, exist_ok=True)
        job = Job(self.context.logs, Results(), parallel=True, is_nested=True)
        share = self.settings.memory_share
        limit = {"PYTORCH_ALLOC_CONF": f"per_process_memory_fraction:{share}"} if share else {}
        with environment(limit):
            run_job(OmegaConf.create(values), job)
        if job.results.status != "ok" and not job.results.rejected:
            # The next run takes a new snapshot, in case this one is the cause.
            self.history.begin(None)
            shutil.rmtree(self.work)
            raise UserError(
                f"The refresh failed, and the server keeps its draft.\n{job.results.error}"
            )
        return job.results


def _held_out_prompts(results: Results) -> list[dict[str, Any]]:
    """A few prompts of the new traffic, to confirm the swap with if the server is idle."""
    from specflow.states.corpus import Corpus

    corpus = Corpus(Path(results.stages["generate"].path or ""), "held_out")
    stride = math.ceil(len(corpus) / len(PROBE_PROMPTS))  # the rows are in the order of time
    files = (corpus.folder / "chats" / f"{shard}.jsonl" for shard in corpus.shards)
    prompts: list[dict[str, Any]] = []
    for index, chat in islice(enumerate(chain(*map(read_jsonl, files))), 0, None, stride):
        tokens, is_reply = corpus.sample(index)
        if corpus.images(index):  # which token ids cannot hold
            prompts.append({"messages": openai_messages(chat["messages"][:-1])})
        else:
            prompts.append({"prompt": tokens[~is_reply].tolist()})
    return prompts
