"""Define the whole configuration, and give Hydra its defaults."""

from pathlib import Path
from typing import Any, Literal, Self

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf
from pydantic import Field, model_validator

from specflow.base.quotes import ShowText
from specflow.base.settings import Settings, unparse
from specflow.data.config import Data
from specflow.drafts.builtin import METHODS
from specflow.drafts.config import Method
from specflow.drafts.eagle3.config import Eagle3
from specflow.engines.auto import Auto
from specflow.engines.builtin import Torch
from specflow.engines.engine import Engine
from specflow.engines.llamacpp import LlamaCpp
from specflow.engines.openvino import OpenVino
from specflow.engines.vllm import Vllm
from specflow.evaluation.comparison import Comparison, compared, published_draft
from specflow.evaluation.config import Evaluation
from specflow.evaluation.gating import Gating
from specflow.evaluation.suites import suite_default
from specflow.evaluation.tuning import Tuning
from specflow.formats.format import Conversion
from specflow.generation.config import Generation
from specflow.maintenance.config import Maintaining
from specflow.planning.config import Planning
from specflow.publishing.config import Publishing
from specflow.reporting.logger import Csv, Logger
from specflow.reporting.wandb import Wandb
from specflow.target.config import Target
from specflow.training.config import Refreshing, TrainerSettings, Training

# This happens on import, since a launcher's workers never call `register_defaults`.
OmegaConf.register_new_resolver("compared", compared, replace=True)
OmegaConf.register_new_resolver("published_draft", published_draft, replace=True)
OmegaConf.register_new_resolver("suite", suite_default, replace=True)
OmegaConf.register_new_resolver("if", lambda test, yes, no: yes if test else no, replace=True)


def packaged_folder(name: str) -> Path:
    """Find the folder `conf` or `pipelines`: inside the package in a wheel, or else beside it."""
    package = Path(__file__).parent.parent
    return package / name if (package / name).is_dir() else package.parent / name


class Config(Settings):
    """Every setting of a run. docs/configuration.md describes them."""

    pipeline: str = "train"
    store: str = "outputs/store"
    until: str | None = None
    force: list[str] | str = []
    dry_run: bool = False
    show_text: ShowText = "auto"  # of the data, in the output, results and reports
    plan: Planning = Field(default_factory=Planning)
    seed: int = Field(default=0, ge=0, lt=2**32)
    objective: str | None = None  # STAGE.METRIC
    objective_goal: Literal["maximize", "minimize"] = "maximize"
    target: Target = Field(default_factory=Target)
    data: Data = Field(default_factory=Data)
    generate: Generation = Field(default_factory=Generation)
    draft: Method = Field(default_factory=Eagle3)
    train: Training = Field(default_factory=Training)
    trainer: TrainerSettings = Field(default_factory=TrainerSettings)
    convert: Conversion = Field(default_factory=Conversion)
    engine: Engine = Field(default_factory=Auto)
    eval: Evaluation = Field(default_factory=Evaluation)
    tune: Tuning = Field(default_factory=Tuning)
    gate: Gating = Field(default_factory=Gating)
    refresh: Refreshing = Field(default_factory=Refreshing)
    publish: Publishing = Field(default_factory=Publishing)
    maintain: Maintaining = Field(default_factory=Maintaining)
    compare: Comparison = Field(default_factory=Comparison)
    logger: Logger = Field(default_factory=Wandb)
    extra: dict[str, Any] = {}  # for users' own stages

    @model_validator(mode="after")
    def _other_hardware_is_only_planned(self) -> Self:
        if self.plan.names_hardware() and not self.dry_run:
            raise ValueError(
                "plan.gpu and plan.gpus describe another machine. Add dry_run=true, or remove them."
            )
        return self


def register_defaults() -> None:
    """Offer Hydra the classes' defaults as the config group `/defaults`.

    The files in `conf/` build on that group, so that each default is written only once.
    """
    config_store = ConfigStore.instance()
    root = unparse(Config())
    for group in ("draft", "engine", "logger"):  # whose keys depend on the choice
        del root[group]
    config_store.store(group="defaults", name="config", node=root)
    plugins: list[Any] = [*METHODS.values(), Auto, Torch, Vllm, OpenVino, LlamaCpp, Csv, Wandb]
    for plugin in plugins:
        config_store.store(group="defaults", name=plugin.__name__.lower(), node=unparse(plugin()))
    # The benchmarks' experiments also go by their names alone, as in +experiment=smollm2_search.
    for path in packaged_folder("conf").glob("experiment/benchmarks/*.yaml"):
        alias = {"defaults": [f"benchmarks/{path.stem}"]}
        config_store.store(group="experiment", name=path.stem, node=alias, package="_global_")
