"""The built-in decoder, plain and speculative.

Start with `loop`, which runs the steps. In each, `drafter` grows a `tree` of draft tokens from a
`proposer` and from `lookup`, and `sampling` makes the target's choices that verify it.
"""
