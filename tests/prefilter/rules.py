"""Random payload keywords and payloads, from so few bytes that they often match."""

from fanwall_inspect.suricata.program import series

WORDS = [b"ab", b"AB", b"a", b"b", b"cde", b"12", b"3", b"\n", b" ", b"-1", b"0x", b"\xff\xfe"]
WORDS += [b"\0", b"\0", b"\1", b"\2", b"\0\3", b"\5\0", "É".encode()]
REGEXES = r"""
    ab ^ab a.b b$ ^.{2}a (a|b)\1 (?<n>a)(b)\1 a\Kb [0-9]+ a*? \x00\x01 (?<=a)b \bab ^ c\sd a\/?b
    (a+)+b \d{2}\n? .* a\#b b\\ É+ a\;?\"?b
"""


def payload(rng):
    longest = rng.choice((3, 8, 8, 30))
    return b"".join(rng.choices(WORDS, k=rng.randint(1, longest)))


def keywords(rng):
    """One rule's options. Suricata rejects some of them."""
    names = []
    makers = [_content] * 8 + [_pcre, _pcre, _isdataat, _isdataat, _test, _test, _jump, _jump]
    makers += [_extract, _extract, _math] + [_entropy] * (series() >= 8)
    options = [_content(rng, names)] if rng.random() < 0.5 else []
    options += [rng.choice(makers)(rng, names) for _ in range(rng.choice((1, 1, 2, 2, 3, 4)))]
    if rng.random() < 0.1:
        options.append(rng.choice(("nocase", "endswith", "within:4", "offset:1")))
    if rng.random() < 0.15:
        size = rng.choice(("6", "<9", ">9", "<=9", ">=9", "4<>12", "!6", "!0"))
        options.insert(rng.randrange(len(options) + 1), f"dsize:{size}")
    if rng.random() < 0.03:
        options.insert(rng.randrange(len(options) + 1), "base64_decode")
        options += ["base64_data", "isdataat:0", "pkt_data", _content(rng, names)]
    return "; ".join(options)


def _some(rng, *choices):
    """Each choice is words of which at most one is taken."""
    return [rng.choice(words.split("|")) for words in choices if rng.random() < 0.35]


def _number(rng, names, *choices):
    if names and rng.random() < 0.5:
        return rng.choice(names)
    return rng.choice(("010", "0x2", "65535") if rng.random() < 0.03 else choices)


def _content(rng, names):
    text = b"".join(rng.choices(WORDS, k=rng.choice((1, 1, 1, 2))))
    spelled = text.decode() if text.isalnum() else f"|{text.hex(rng.choice(' ,'))}|"
    options = [f'content:{rng.choice(("", "", "", "!"))}"{spelled}"']
    length = len(text)
    if rng.random() < 0.6:
        window = (
            f"distance:{_number(rng, names, 0, 0, 1, 2, -1, -3, -9)}",
            f"within:{_number(rng, names, length, length + 1, 6)}",
        )
    else:
        window = (
            f"offset:{_number(rng, names, 0, 1, 3)}",
            rng.choice(("startswith", f"depth:{_number(rng, names, length, 5, 9)}")),
        )
    options += rng.sample(window, rng.randrange(3))
    extras = ("nocase", "nocase", "endswith", "rawbytes", "fast_pattern")
    return "; ".join(options + [each for each in extras if rng.random() < 0.1])


def _pcre(rng, _):
    flags = "".join(rng.sample("RRRimsxAEGBO", rng.randrange(4)))
    flags += rng.choice(('" content:"HTTP', ", alert:URI", ", flow:URI")) * (rng.random() < 0.05)
    return f'pcre:{rng.choice(("", "", "!"))}"/{rng.choice(REGEXES.split())}/{flags}"'


def _isdataat(rng, names):
    place = f"{rng.choice(('', '!'))}{_number(rng, names, 0, 1, 1, 2, 5, 12)}"
    return f"isdataat:{place}{rng.choice(('', ',relative', ', relative', ',relative,rawbytes'))}"


def _reading(rng):
    return _some(rng, "relative", "big|little|little", "string,dec|string,hex|string,oct|string")


def _test(rng, names):
    operator = rng.choice(("=", "!=", "!", "<", ">", "<=", ">=", "&", "!&", "^", "!>"))
    value, offset = _number(rng, names, 0, 1, 3, 12, 97, "0x6162"), _number(rng, names, 0, 1, -1, 4)
    words = [*_reading(rng), *_some(rng, "relative", "bitmask 0x0e|bitmask 0xff00")]
    parts = (rng.choice((1, 1, 2, 4, 8)), operator, value, offset, *dict.fromkeys(words))
    return f"byte_test:{','.join(map(str, parts))}"


def _jump(rng, names):
    words = _some(
        rng,
        "multiplier 2|align",
        "from_beginning|from_end",
        "post_offset -1|post_offset 2|post_offset -99",
    )
    parts = (rng.choice((0, 1, 1, 1, 2, 8)), _number(rng, names, 0, 1, -1, -2), *_reading(rng))
    return f"byte_jump:{','.join(map(str, (*parts, *words)))}"


def _name(rng, names):
    names.append(rng.choice(names) if names and rng.random() < 0.1 else f"v{len(names)}")
    return names[-1]


def _extract(rng, names):
    words = [*_reading(rng), *_some(rng, "multiplier 2|align 2|align 4")]
    parts = (rng.choice((1, 1, 1, 2, 8)), rng.choice((0, 1, -1)), _name(rng, names), *words)
    return f"byte_extract:{','.join(map(str, parts))}"


def _math(rng, names):
    operator, value = rng.choice(("+", "-", "*", "/", "<<", ">>")), _number(rng, names, 1, 2, 96)
    parts = [f"bytes {rng.choice((1, 1, 2))}", f"offset {rng.randrange(2)}", f"oper {operator}"]
    parts += [f"rvalue {value}", f"result {_name(rng, names)}"]
    parts += _some(rng, "relative", "endian little|endian big", "string dec|bitmask 0x0e")
    return f"byte_math:{', '.join(parts)}"


def _entropy(rng, _):
    value = f"value {rng.choice(('<', '>', '<=', '>=', '!='))}{rng.choice((0, 1, 2, 2.5, 1.585))}"
    return f"entropy:{', '.join([*_some(rng, 'offset 1|offset 4', 'bytes 2|bytes 4'), value])}"
