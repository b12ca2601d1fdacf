"""A stage of your own: zip the draft for shipping, if the engine measured enough."""

import shutil

from specflow import Context, Stage, UserError


class PackageDraft(Stage):
    inputs = ("convert", "evaluate")

    floor: float

    def run(self, context: Context) -> dict:
        measured = context.metrics_of("evaluate")["acceptance_length"]
        if measured < self.floor:
            raise UserError(
                f"Acceptance length {measured:.2f} is below {self.floor}. Train longer."
            )
        draft = context.inputs["convert"] / "speculators"
        shutil.make_archive(str(context.folder / "draft"), "zip", draft)
        return {"margin": measured - self.floor}
