# Judge the draft at draft.path against the one at gate.baseline.
extends: evaluate
stages:
  evaluate: null
  convert_baseline:
    _target_: specflow.stages.Convert
    settings:
      target: ${target}
      draft: ${gate.baseline_draft}
      convert: ${convert}
      engine: ${engine}
      from_path: true
  gate:
    _target_: specflow.stages.Gate
    needs: {prepare: prepare, convert: convert, baseline: convert_baseline}
    settings:
      target: ${target}
      draft: ${draft}
      engine: ${engine}
      eval: ${eval}
      generate: ${generate}
      gate: ${gate}
      seed: ${seed}
