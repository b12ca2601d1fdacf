# Find the draft length for each load: for the draft at draft.path, or else the one trained here.
extends: train
stages:
  convert:
    settings:
      from_path: if_set
  evaluate: null
  tune:
    _target_: specflow.stages.Tune
    needs: [prepare, convert]
    settings:
      target: ${target}
      draft: ${draft}
      engine: ${engine}
      eval: ${eval}
      generate: ${generate}
      tune: ${tune}
      seed: ${seed}
