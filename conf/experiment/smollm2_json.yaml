# @package _global_
# The prompts of smollm2_chat, answered in JSON: a draft for constrained traffic, with no data set.
defaults:
  - smollm2_chat

generate:
  max_new_tokens: 96
  held_out_tokens: 96
  grammar:
    type: object
    properties:
      topic: {type: string, maxLength: 40}
      difficulty: {enum: [easy, medium, hard]}
      answer: {type: string, maxLength: 160}
      keywords: {type: array, items: {type: string, maxLength: 20}, minItems: 1, maxItems: 3}
      needs_more_information: {type: boolean}
    required: [topic, difficulty, answer, keywords, needs_more_information]
    additionalProperties: false
    x-guidance: {whitespace_flexible: false, item_separator: ", ", key_separator: ": "}
