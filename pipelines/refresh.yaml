# Fine-tune the draft at draft.path, and judge the result against it.
# With refresh.earlier, also mix in the earlier data, and measure what the draft forgot of it.
extends: train
stages:
  prepare_earlier:
    _target_: specflow.stages.Prepare
    when: ${if:${refresh.earlier},true,false}
    settings:
      target: ${target}
      path_setting: refresh.earlier
      data:  # read as data.path is, but whole: without its period and its max_samples
        path: ${refresh.earlier}
        format: ${data.format}
        columns: ${data.columns}
        encoding: ${data.encoding}
        images: ${data.images}
        image_folder: ${data.image_folder}
        model: ${data.model}
        max_length: ${data.max_length}
        held_out: ${data.held_out}
        validation: ${data.validation}
        max_skipped: ${data.max_skipped}
        seed: ${data.seed}
  prepare:
    needs: ${if:${refresh.earlier},{earlier:prepare_earlier},null}
  mix:
    _target_: specflow.stages.Mix
    when: ${if:${refresh.earlier},${if:${refresh.earlier_share},true,false},false}
    needs: {prepare: prepare, earlier: prepare_earlier}
    settings:
      earlier_share: ${refresh.earlier_share}
      seed: ${data.seed}
  generate:
    needs:
      prepare: ${if:${refresh.earlier},${if:${refresh.earlier_share},mix,prepare},prepare}
  train:
    settings:
      new_tokens: ${refresh.new_tokens}
      publish: ${publish}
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
    settings: &comparing
      target: ${target}
      draft: ${draft}
      engine: ${engine}
      eval: ${eval}
      generate: ${generate}
      gate: ${gate}
      seed: ${seed}
  forgetting:
    _target_: specflow.stages.Gate
    when: ${if:${refresh.earlier},true,false}
    needs: {prepare: prepare_earlier, convert: convert, baseline: convert_baseline}
    settings: {<<: *comparing, on_earlier_data: true}
