# Train a draft without the prompts of eval.suite, and measure it on them.
# With compare.published, also measure that draft, in the same engine and on the same prompts.
extends: train
stages:
  evaluate:
    settings:
      generate: null  # so that Transformers makes the prediction, and no further engine starts
  convert_published:
    _target_: specflow.stages.Convert
    when: ${if:${compare.published},true,false}
    settings:
      target: ${target}
      draft: ${published_draft:${compare.published}}
      convert: ${convert}
      engine: ${engine}
      from_path: true
  evaluate_published:
    _target_: specflow.stages.Evaluate
    when: ${if:${compare.published},true,false}
    needs: {prepare: prepare, convert: convert_published}
    settings:
      target: ${target}
      draft: ${published_draft:${compare.published}}
      engine: ${engine}
      eval: ${eval}
      seed: ${seed}
      from_path: true
