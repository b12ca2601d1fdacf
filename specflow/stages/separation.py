"""Keeps the prompts that a run trains on apart from those that it measures, in any pipeline.

Whether they overlap is known only once `prepare` has read the rows. If they do, it gets the
overlap as settings and runs again. If not, no cache key changes, so a new `eval.prompts` or another
baseline costs only the measurement.
"""

from functools import cached_property
from itertools import chain
from pathlib import Path

from specflow.data.same_prompt import TRAINED_PROMPTS, Prompts, measured_keys
from specflow.data.split import read_split, trained_prompts
from specflow.flow.graph import Graph, StageSpec
from specflow.flow.plan import Plan, Step
from specflow.stages.convert import Convert
from specflow.stages.engine_stage import EngineStage
from specflow.stages.generate import Generate
from specflow.stages.prepare import Prepare
from specflow.stages.train import Train


class Separation:
    """What a pipeline's drafts have learned, and what it measures. Each is read only if needed."""

    def __init__(self, graph: Graph) -> None:
        self.graph = dict(graph)  # with the corrections so far

    def correct(self, plan: Plan) -> bool:
        """Change the first `Prepare` stage whose stored rows overlap, and say if there is one."""
        for name, step in plan.items():
            if isinstance(step.stage, Prepare) and (changes := self._changes(step, plan)):
                spec = self.graph[name]
                self.graph[name] = StageSpec(spec.stage.model_copy(update=changes), spec.needs)
                return True
        return False

    def _changes(self, step: Step, plan: Plan) -> dict[str, list]:
        assert isinstance(step.stage, Prepare)
        if not (step.artifact and step.artifact.manifest()) or step.artifact.damaged_files():
            return {}
        folder = step.artifact.path
        rows = chain(read_split(folder, "held_out"), read_split(folder, "validation"))
        set_aside = Prompts.matching(measured_keys(rows, "all"))
        records = [record for record in self._records if record]
        if not step.stage.trained and set_aside & Prompts.read(*records):
            return {"trained": records}
        starts_afresh = [  # for each `generate`
            other.action == "run" and not other.artifact.partial.exists()
            for other in plan.values()
            if other.artifact and isinstance(other.stage, Generate)
        ]
        if not starts_afresh:
            return {}
        if not any(starts_afresh):
            # States stay with the split that they were made from. Measuring skips any overlap.
            set_aside = Prompts()
        # Of a draft without a record, the earlier data is all that tells what it has learned. So
        # those rows stay, and are not measured.
        is_earlier = any(other.needs.get("earlier") == step.name for other in plan.values())
        measured = Prompts() if is_earlier and not all(self._records) else self._measured
        overlap = trained_prompts(folder) & (measured | set_aside)
        overlap |= Prompts.of(read_split(folder, "validation")) & measured
        withheld = Prompts(step.stage.withheld or [])
        if len(overlap | withheld) == len(withheld):
            return {}
        return {"withheld": (overlap | withheld).hashes.tolist()}

    @cached_property
    def _records(self) -> list[Path | None]:
        """For each draft that the run is given, the file of its prompts, if it has one."""
        stages = (spec.stage for spec in self.graph.values())
        drafts = (stage.draft for stage in stages if isinstance(stage, Train | Convert))
        checkpoints = dict.fromkeys(draft.checkpoint() for draft in drafts if draft.is_trained)
        return [checkpoint.file(TRAINED_PROMPTS) for checkpoint in checkpoints if checkpoint]

    @cached_property
    def _measured(self) -> Prompts:
        """All that is the same prompt as one of `eval.prompts` or `eval.suite`."""
        measured = Prompts()
        for spec in self.graph.values():
            if isinstance(spec.stage, EngineStage) and spec.stage.eval.sources():
                settings = spec.stage.eval.resolve().for_stage(spec.stage)
                chosen = settings.given_chats(spec.stage.seed)
                measured |= Prompts.matching(measured_keys(chosen, settings.turns))
        return measured
