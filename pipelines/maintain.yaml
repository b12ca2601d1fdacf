# Keep the draft of the server at maintain.url fresh. If its logs have enough that is new, the one
# stage runs pipeline=refresh with these settings, and swaps the result in.
stages:
  maintain:
    _target_: specflow.cli.Maintain
    settings:
      config:
        show_text: ${show_text}
        seed: ${seed}
        plan: ${plan}
        target: ${target}
        data: ${data}
        generate: ${generate}
        draft: ${draft}
        train: ${train}
        trainer: ${trainer}
        convert: ${convert}
        engine: ${engine}
        eval: ${eval}
        gate: ${gate}
        refresh: ${refresh}
        publish: ${publish}
        maintain: ${maintain}
        extra: ${extra}
