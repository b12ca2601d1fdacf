"""A format for a runtime without torch: an EAGLE-3 draft as NumPy arrays, with a JSON file.

From this folder:

    python -m specflow +experiment=debug 'convert.formats=[npz_format.NpzFormat]'
"""

import json

import numpy as np

from specflow import Format


class NpzFormat(Format):
    name = "npz"  # the subfolder of convert's output

    def obstacles(self, header, target):
        # This is asked before training, so nobody waits for a draft that the runtime cannot use.
        return [] if header.algorithm == "eagle3" else [f"draft={header.algorithm}"]

    def write(self, folder, export):
        tensors = export.weights | {"embedding": export.embedding()}
        offsets = tensors.pop("d2t").numpy()
        # NumPy has no bfloat16.
        arrays = {name: tensor.float().numpy() for name, tensor in tensors.items()}
        # The target's id of each token in the draft's vocabulary.
        arrays["target_ids"] = np.arange(len(offsets)) + offsets

        folder.mkdir()
        np.savez(folder / "draft.npz", **arrays)
        config = {"target": export.target.path, **export.header.architecture}
        (folder / "config.json").write_text(json.dumps(config, indent=2))
