"""One domain, however people write it."""

import re
import unicodedata

from fanwall.policy.problems import Invalid, quote

LONGEST_NAME = 253
LABEL = r"[a-z0-9_-]{1,63}"

_NAME = re.compile(rf"(?:{LABEL}\.)*{LABEL}")
_SUBDOMAINS = re.compile(r"^\*{0,2}\.")
_SITE_URL = re.compile(r"(?:https?:)?//([^/]*)/?")
# What IDNA ignores, and the full stop of Chinese and Japanese text.
_IGNORED = dict.fromkeys(map(ord, "\u00ad\u200b\u2060\ufeff\ufe0e\ufe0f"))
_SPELLINGS = _IGNORED | {0x3002: "."}


def parse_domain(text: str) -> str:
    """The name as it travels: lower-case ASCII with no final dot. `*.x` and `.x` mean `x`."""
    name = unicodedata.normalize("NFKC", text).translate(_SPELLINGS).strip().lower()
    if url := _SITE_URL.fullmatch(name):
        name = url[1]
    name = _SUBDOMAINS.sub("", name).removesuffix(".")
    if not name.isascii():
        name = ".".join(map(_ascii_label, name.split(".")))
    if len(name) > LONGEST_NAME or not _NAME.fullmatch(name):
        raise Invalid(f"{quote(text)} is not a domain; {_advice(name)}")
    if name.rpartition(".")[2].isdigit():
        raise Invalid(f"{quote(text)} is an address, not a domain; name it in a rule instead")
    return name


def _ascii_label(label: str) -> str:
    # Python's own IDNA codec turns "ß" into "ss", which is another domain to today's clients.
    is_text = len(label) <= 63 and label.isprintable() and "\ufffd" not in label
    return label if label.isascii() or not is_text else f"xn--{label.encode('punycode').decode()}"


def _advice(name: str) -> str:
    if "\ufffd" in name:
        return "save the file as UTF-8"
    if "/" in name or ":" in name:
        return "a profile goes by the name alone, so leave out any port or path"
    if "*" in name:
        return 'a domain includes its subdomains, and there is no other use for "*"'
    return "write it like example.org"
