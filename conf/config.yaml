# Every setting and its default: `python -m specflow --cfg job`, and docs/configuration.md.
defaults:
  - defaults/config@_here_  # not a file: specflow/cli/config.py makes /defaults from the classes
  - target: null
  - data: null
  - draft: eagle3
  - trainer: single
  - engine: auto
  - logger: wandb
  - override hydra/job_logging: none
  - _self_

eval:  # `suite` gives the suite's value if there is one, and else the last argument
  temperature: ${suite:${eval.suite},temperature,null}
  top_k: ${suite:${eval.suite},top_k,null}
  top_p: ${suite:${eval.suite},top_p,null}
  draft_sample_method: ${suite:${eval.suite},draft_sample_method,null}
  turns: ${suite:${eval.suite},turns,null}
  max_new_tokens: ${suite:${eval.suite},max_new_tokens,null}
  prompts_model: ${data.model}
  images: ${data.images}

compare:
  openvino:
    weights: ${convert.openvino_weights}

hydra:
  job:
    name: specflow
    chdir: false
  callbacks:
    before_saving:
      _target_: specflow.cli.BeforeSaving
    quiet_failures:
      _target_: specflow.cli.QuietFailures
  run:
    dir: outputs/runs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: outputs/sweeps/${now:%Y-%m-%d_%H-%M-%S_%f}
    subdir: ${hydra.job.num}
  help:
    template: |
      specflow trains a speculative-decoding draft, converts it and measures it in an engine.

        specflow +experiment=smollm2_eagle3                 the demo, on any CPU
        specflow +experiment=llama3_eagle3 train.lr=2e-3    override any setting
        specflow -m +experiment=debug train.lr=1e-3,3e-3    a sweep
        specflow stream --draft FOLDER "A prompt"           watch a draft at work
        specflow store list                                 what is stored; also pin, unpin, prune
        specflow store show KEY_OR_RUN_FOLDER               its settings, and the command for it
        specflow status --url URL                           the draft in a running vLLM, and how it does
        specflow swap --url URL --draft FOLDER              replace the draft in a running vLLM
        specflow dashboard --entity NAME                    a W&B workspace

      Groups (GROUP=OPTION, and +experiment=OPTION):

      $APP_CONFIG_GROUPS
      Settings:

      $CONFIG
