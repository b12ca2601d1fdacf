_target_: medusa.Medusa
heads: 3
vocab_size: 32000
path: null
