defaults:
  - dflash  # its settings can be overridden as usual
  - _self_

_target_: markov.MarkovDFlash
rank: 32
confidence_weight: 1.0
