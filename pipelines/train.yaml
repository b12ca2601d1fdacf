# From a target to a measured draft.
stages:
  prepare:
    _target_: specflow.stages.Prepare
    settings:
      target: ${target}
      data: ${data}
      generate: ${generate}
  generate:
    _target_: specflow.stages.Generate
    needs: [prepare]
    settings:
      target: ${target}
      draft: ${draft}
      data: ${data}
      generate: ${generate}
  train:
    _target_: specflow.stages.Train
    needs: [generate]
    settings:
      target: ${target}
      draft: ${draft}
      data: ${data}
      generate: ${generate}
      train: ${train}
      trainer: ${trainer}
      seed: ${seed}
  convert:
    _target_: specflow.stages.Convert
    needs: [train]
    settings:
      target: ${target}
      draft: ${draft}
      data: ${data}
      convert: ${convert}
      engine: ${engine}
  evaluate:
    _target_: specflow.stages.Evaluate
    needs: [prepare, train, convert]
    settings:
      target: ${target}
      draft: ${draft}
      engine: ${engine}
      eval: ${eval}
      data: ${data}
      train: ${train}
      generate: ${generate}
      seed: ${seed}
