_target_: transformers_engine.TransformersEngine
attention: sdpa
args: {}
