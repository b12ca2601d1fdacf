"""`engine=llamacpp`: the user's llama-server, on 127.0.0.1."""

import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.base.files import content_digest
from specflow.drafts.config import Method
from specflow.engines.engine import EngineLoad, ExternalEngine, Session, Speculation
from specflow.engines.llamacpp import build, models
from specflow.engines.options import DecodingOptions
from specflow.engines.process import find_program
from specflow.formats import gguf
from specflow.target.config import Target


class LlamaCpp(ExternalEngine):
    name = "llamacpp"
    format = "gguf"
    counts_past_limit = False

    server: str = "llama-server"
    target_gguf: str | None = None
    draft_gguf: str | None = None  # of draft=model
    converter: str | None = None  # convert_hf_to_gguf.py, for a model without a GGUF
    python: str | None = None  # that runs the converter

    unkeyed = {*ExternalEngine.unkeyed, "server", "target_gguf", "draft_gguf", "converter"}

    def is_installed(self) -> bool:
        return bool(find_program(self.server) and (self.target_gguf or self._converter()))

    def _server(self) -> str:
        if not (found := find_program(self.server)):
            raise UserError(
                f"engine.server: there is no program '{self.server}'. Install llama.cpp, and put "
                "llama-server on PATH or give its path."
            )
        return found

    def _converter(self) -> Path | None:
        return models.find_converter(self.converter, find_program(self.server))

    def version(self) -> str:
        return build.version(self._server())

    def input_digests(self, target: Target) -> Any:
        files = {"target_gguf": self.target_gguf, "draft_gguf": self.draft_gguf}
        return {k: content_digest(models.given(v, k)) for k, v in files.items() if v}

    def _llms(self, target: Target, method: Method | None) -> dict[str, tuple[Target, str | None]]:
        found = {"target_gguf": (target, self.target_gguf)}
        if smaller := method and method.language_model(target):
            found["draft_gguf"] = (smaller, self.draft_gguf)
        return found

    def check(self, target: Target, method: Method, settings: DecodingOptions) -> None:
        super().check(target, method, settings)
        gguf.require_package()
        if not (method.is_trained or method.language_model(target)):
            raise UserError(
                f"engine=llamacpp runs EAGLE-3 and draft=model, not draft={method.name}. "
                "Use engine=torch."
            )
        if method.is_trained and not build.has_eagle3(self._server()):
            raise UserError(
                f"EAGLE-3 is a stub in this llama.cpp (build {self.version()}), which would decode "
                "without the draft. Set engine.server to a newer build, or use draft=model."
            )
        for setting, (model, file) in self._llms(target, method).items():
            models.check(model, file, setting, self._converter())

    @contextmanager
    def _arguments(
        self, target: Target, speculation: Speculation | None, load: EngineLoad
    ) -> Iterator[list[str]]:
        with ExitStack() as stack:
            tools = (self._converter(), self.python, load.store)
            files = [
                models.given(file, setting)
                if file
                else stack.enter_context(models.converted(model, *tools))
                for setting, (model, file) in self._llms(
                    target, speculation.method if speculation else None
                ).items()
            ]
            options: dict[str, Any] = {"model": files[0]}
            if speculation:
                trained = speculation.folder and speculation.folder / gguf.FILE
                options["model-draft"] = trained or files[1]
                options["spec-type"] = "draft-eagle3" if trained else "draft-simple"
                options |= {"spec-draft-n-max": speculation.drafting.tokens, "spec-draft-p-min": 0}
            options |= {name.replace("_", "-"): value for name, value in self.args.items()}
            arguments = []
            for name, value in options.items():
                if value is not False and value is not None:
                    arguments += [f"--{name}"] if value is True else [f"--{name}", str(value)]
            yield arguments

    @contextmanager
    def open(
        self, target: Target, speculation: Speculation | None, load: EngineLoad
    ) -> Iterator[Session]:
        from specflow.engines.llamacpp.server import start_server

        name = f"llama.cpp {self.version()}"
        with self._arguments(target, speculation, load) as arguments:
            command = [self._server(), *arguments]
            with start_server(name, command, load, bool(speculation), self.timeout) as session:
                yield session

    def serve_command(
        self,
        target: Target,
        speculation: Speculation | None,
        load: EngineLoad,
        about: dict[str, Any],
    ) -> str:
        with self._arguments(target, speculation, load) as arguments:
            return shlex.join([self.server, *arguments])
