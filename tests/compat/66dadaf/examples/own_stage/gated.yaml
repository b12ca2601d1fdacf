# python -m specflow +experiment=debug pipeline=examples/own_stage/gated.yaml +extra.floor=1.5
extends: train
stages:
  package:
    _target_: package_draft.PackageDraft
    needs: [convert, evaluate]
    settings:
      floor: ${oc.select:extra.floor,1.5}
