"""`engine=llamacpp` runs the user's llama-server on 127.0.0.1.

An LLM's GGUF file is the user's own, or one that llama.cpp's converter makes. `server.py` starts
the server and talks to it.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError, first_line
from specflow.base.files import content_digest, file_digest
from specflow.drafts.config import Method
from specflow.engines.engine import EngineLoad, ExternalEngine, Session, Speculation
from specflow.engines.llamacpp.server import SAMPLERS, has_architecture, start_server, version
from specflow.engines.options import DecodingOptions
from specflow.engines.process import find_program, flags, run_engine, tied_to_parent
from specflow.flow.store import build_once
from specflow.formats import gguf
from specflow.target.config import Target

_CONVERTER = "convert_hf_to_gguf.py"


class LlamaCpp(ExternalEngine):
    name = "llamacpp"
    format = "gguf"
    counts_past_limit = False

    server: str = "llama-server"
    target_gguf: str | None = None
    draft_gguf: str | None = None  # of draft=model
    converter: str | None = None  # convert_hf_to_gguf.py, which `python` runs if a GGUF is missing

    unkeyed = {*ExternalEngine.unkeyed, "server", "target_gguf", "draft_gguf", "converter"}

    def is_installed(self) -> bool:
        return bool(find_program(self.server) and (self.target_gguf or self._converter()))

    def _server(self) -> str:
        program = find_program(self.server)
        if not program:
            raise UserError(
                f"engine.server: there is no program '{self.server}'. Install llama.cpp, and put "
                "llama-server on PATH or give its path."
            )
        return program

    def _converter(self) -> Path | None:
        """Look for the converter where configured, on PATH, then in the server's source tree."""
        if self.converter:
            return _existing_file(self.converter, "converter")
        server = find_program(self.server)
        nearby = [folder / _CONVERTER for folder in Path(server).parents[:3]] if server else []
        candidates = [Path(find_program(_CONVERTER) or ""), *nearby]
        return next((path for path in candidates if path.is_file()), None)

    def version(self) -> str:
        return version(self._server())

    def precision(self, target: Target) -> str:
        """The user's own file or cache may be quantised. A converted target may be in bfloat16."""
        return "quantised" if self.target_gguf or self.args else "bfloat16"

    def input_digests(self, target: Target) -> Any:
        files = {"target_gguf": self.target_gguf, "draft_gguf": self.draft_gguf}
        return {
            setting: content_digest(_existing_file(file, setting))
            for setting, file in files.items()
            if file
        }

    def _llms(self, target: Target, method: Method | None) -> dict[str, tuple[Target, str | None]]:
        """Each LLM to load and the user's GGUF file of it, if any, by that file's setting."""
        llms = {"target_gguf": (target, self.target_gguf)}
        if draft_llm := method and method.language_model(target):
            llms["draft_gguf"] = (draft_llm, self.draft_gguf)
        return llms

    def check(self, target: Target, method: Method, settings: DecodingOptions) -> None:
        super().check(target, method, settings)
        gguf.require_package()
        if not (method.is_trained or method.language_model(target)):
            raise UserError(
                f"engine=llamacpp runs trained drafts and draft=model, not draft={method.name}. "
                "Use engine=torch."
            )
        architecture = "dflash" if method.name in gguf.BLOCK_DRAFTS else "eagle3"
        if method.is_trained and not has_architecture(self._server(), architecture):
            raise UserError(
                f"This llama.cpp (build {self.version()}) has no draft={method.name}, or only a "
                "stub that would decode without it. Set engine.server to a newer build, or use "
                "draft=model."
            )
        converter = self._converter()
        for setting, (model, file) in self._llms(target, method).items():
            if file:
                _check_gguf(model, file, setting)
            elif not converter:
                raise UserError(
                    f"llama.cpp needs {model.path} as GGUF. Set engine.{setting}=FILE, or "
                    f"engine.converter=LLAMA_CPP/{_CONVERTER}."
                )

    def _converted(self, model: Target, store: Path) -> AbstractContextManager[Path]:
        """Provide a folder with the LLM as model.gguf, which is converted once for each store."""
        converter, python = self._converter(), self.python or sys.executable
        assert converter
        precision = "f32" if model.compute_dtype() == "float32" else "auto"

        def convert(folder: Path) -> None:
            command = [python, str(converter), str(model.repository().folder())]
            command += ["--outtype", precision, "--outfile", str(folder / "model.gguf")]
            with run_engine(converter.name, tied_to_parent(command), {}, math.inf) as running:
                if running.process.wait():
                    raise running.failure(f"could not convert {model.path}")

        key = ["gguf", model.repository().identity(), precision, file_digest(converter)]
        return build_once(store, "exports", key, convert)

    @contextmanager
    def _arguments(
        self, target: Target, speculation: Speculation | None, load: EngineLoad
    ) -> Iterator[list[str]]:
        """Yield llama-server's arguments for the models. LLMs are converted on first use."""
        with ExitStack() as stack:
            options: dict[str, Any] = {}
            llms = self._llms(target, speculation.method if speculation else None)
            for setting, (model, file) in llms.items():
                if file:
                    path = _existing_file(file, setting)
                else:
                    path = stack.enter_context(self._converted(model, load.store)) / "model.gguf"
                options["model" if setting == "target_gguf" else "model-draft"] = str(path)
            if speculation:
                options["spec-type"] = "draft-simple"
                if speculation.folder:
                    options["model-draft"] = str(speculation.folder / gguf.FILE)
                    options["spec-type"] = f"draft-{speculation.method.name}"
                # With no least probability it always drafts in full, as the other engines do.
                options |= {"spec-draft-n-max": speculation.drafting.tokens, "spec-draft-p-min": 0}
            options |= {name.replace("_", "-"): value for name, value in self.args.items()}
            yield flags(options)

    @contextmanager
    def open(
        self, target: Target, speculation: Speculation | None, load: EngineLoad
    ) -> Iterator[Session]:
        program, has_draft = self._server(), bool(speculation)
        with (
            self._arguments(target, speculation, load) as arguments,
            start_server(program, arguments, load, has_draft, self.timeout) as session,
        ):
            yield session

    def serve_command(
        self,
        target: Target,
        speculation: Speculation | None,
        load: EngineLoad,
        about: dict[str, Any],
    ) -> list[str]:
        # These come last, and so win over `engine.args`, as a measured request's own settings do.
        request_defaults = {
            "samplers": ";".join(SAMPLERS),
            "temp": load.sampling.temperature,
            "top-k": load.sampling.top_k,
            "top-p": load.sampling.top_p,
            "chat-template-kwargs": target.template_options or None,
        }
        with self._arguments(target, speculation, load) as arguments:
            return [self.server, *arguments, *flags(request_defaults)]


def _existing_file(file: str, setting: str) -> Path:
    """The absolute path of the file that `engine.<setting>` names."""
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise UserError(f"engine.{setting}: '{file}' is not a file. Give a .gguf file.")
    return path


def _check_gguf(model: Target, file: str, setting: str) -> None:
    """Raise `UserError` unless `file` is this model's GGUF."""
    from gguf import GGUFReader

    try:
        fields = GGUFReader(_existing_file(file, setting)).fields
        model_type = fields["general.architecture"].contents()
        width = fields[f"{model_type}.embedding_length"].contents()
        layers = fields[f"{model_type}.block_count"].contents()
    except (ValueError, KeyError, IndexError) as error:
        raise UserError(
            f"engine.{setting}: {file} is not a model in GGUF ({first_line(error)})."
        ) from None
    shape = model.shape()
    if (width, layers) != (shape.hidden_size, shape.layers):
        raise UserError(
            f"engine.{setting}: {file} has {layers} layers of width {width}, and {model.path} has "
            f"{shape.layers} of {shape.hidden_size}. Give the GGUF of that model."
        )
