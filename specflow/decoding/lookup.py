"""Draft by n-gram lookup: what followed the same tokens before. The rule is that of vLLM 0.35."""


def look_up(tokens: list[int], sizes: tuple[int, int], count: int, fill: bool = True) -> list[int]:
    """What follows the latest earlier match of the longest ending that has one.

    With `fill`, the last token is guessed again in each of the `count` places that stay empty.
    """
    text = "".join(map(chr, tokens))  # so that str.rfind does the search
    found = []
    for size in range(min(sizes[1], len(tokens) - 1), sizes[0] - 1, -1):
        if (start := text.rfind(text[-size:], 0, len(text) - 1)) >= 0:
            found = tokens[start + size : start + size + count]
            break
    return found + tokens[-1:] * (count - len(found)) if fill else found
