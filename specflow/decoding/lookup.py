"""Draft by n-gram lookup: what followed the same tokens before. The rule is that of vLLM 0.35."""


def look_up(tokens: list[int], sizes: tuple[int, int], count: int, fill: bool = True) -> list[int]:
    """Up to `count` tokens that followed an earlier occurrence of the ending of `tokens`.

    `sizes` are the shortest and longest ending to try. The longest that has a match wins, and of
    its matches the latest: [1, 2, 3, 9, 2, 4, 1, 2] ends in [1, 2], which [3, 9] followed.
    With `fill`, the result is padded to `count` with repeats of the last of `tokens`.
    """
    shortest, longest = sizes
    text = "".join(map(chr, tokens))  # a character per token, so that str.rfind does the search
    continuation = []
    for size in range(min(longest, len(tokens) - 1), shortest - 1, -1):
        start = text.rfind(text[-size:], 0, len(text) - 1)
        if start >= 0:
            continuation = tokens[start + size : start + size + count]
            break
    if fill:
        continuation += tokens[-1:] * (count - len(continuation))
    return continuation
