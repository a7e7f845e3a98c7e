"""The profiles section."""

from collections.abc import Mapping
from pathlib import Path

from fanwall.applications import APPLICATIONS
from fanwall.policy import schema, values
from fanwall.policy.document import Node
from fanwall.policy.domains import parse_domain
from fanwall.policy.ids import IdPool
from fanwall.policy.load_selector import Selectors
from fanwall.policy.model import Action, Rule
from fanwall.policy.problems import Invalid, quote, unknown
from fanwall.policy.profiles import MAX_PROFILES, Domains, Exemption, Profile
from fanwall.policy.reader import Fields, Reader

MAX_EXEMPTIONS = 1000

_FILE_ENDINGS = (".txt", ".list", ".lst", ".hosts", ".csv", ".tsv", ".json", ".conf", ".rpz")
_OTHER_NAMES = {
    "https": "tls",
    "ssl": "tls",
    "http2": "http",
    "http3": "quic",
    "websocket": "http",
    "krb5": "kerberos",
    "vnc": "rfb",
}
_SEVERITIES = {"high": 1, "medium": 2, "low": 3}


def read_profiles(
    reader: Reader, section: Node | None, selectors: Selectors, base: Path, known: Mapping[str, int]
) -> dict[str, Profile]:
    """`known` has the ids of the running policy's profiles."""
    ids = IdPool("profiles", MAX_PROFILES, known)
    profiles = {}
    for name, node in reader.named(section, "profiles", MAX_PROFILES).items():
        reader.attempt(node.line, values.identifier, name)
        fields = reader.fields(node, f"profile {quote(name)}", schema.PROFILE)
        applications = frozenset(fields.each("applications", _application))
        alert_only, drop_severity = _read_signatures(reader, fields)
        exemptions = reader.items(fields.node("exceptions"), "exceptions", MAX_EXEMPTIONS)
        profiles[name] = Profile(
            name=name,
            id=reader.attempt(node.line, ids.take, name) or 0,
            applications=applications if "applications" in fields else None,
            block_domains=_read_domains(reader, fields, "block_domains", base),
            allow_domains=_read_domains(reader, fields, "allow_domains", base),
            alert_only=alert_only,
            drop_severity=drop_severity,
            exemptions=tuple(_read_exemption(reader, each, selectors) for each in exemptions),
            line=node.line,
        )
    return profiles


def check_profile(rule: Rule, fields: Fields) -> None:
    """Reports a rule whose profile would not be enforced."""
    if rule.profile is None:
        return
    if not rule.action.inspects:
        fields.report("profile", f"a profile goes with inspect or monitor, not {rule.action}")
    elif rule.express_after and rule.action is Action.INSPECT and rule.profile.refuses:
        fields.report(
            "express_after",
            f"profile {quote(rule.profile.name)} could refuse nothing once inspection has stopped; "
            "remove express_after, or the profile's applications and domains",
        )


def _application(text: str) -> str:
    name = text.lower()
    if name in _OTHER_NAMES:
        raise Invalid(f"the application {quote(text)} is called {_OTHER_NAMES[name]} here")
    if name not in APPLICATIONS:
        raise unknown(
            "application", text, APPLICATIONS, f"choose from {', '.join(sorted(APPLICATIONS))}"
        )
    return name


def _read_domains(reader: Reader, fields: Fields, key: str, base: Path) -> Domains | None:
    if (node := fields.node(key)) is None:
        return None
    names: list[str | None] = []
    files: list[str | None] = []
    for item in node.value if node.value and isinstance(node.value, list) else [node]:
        if item.value and isinstance(item.value, dict):
            files.append(reader.fields(item, key, schema.DOMAIN_FILE).get("file", values.file_name))
        else:
            names += (reader.attempt(line, _domain, word) for word, line in reader.words(item, key))
    paths = dict.fromkeys((base / name).absolute() for name in files if name)
    return Domains(frozenset(name for name in names if name), tuple(paths))


def _domain(text: str) -> str:
    is_path = text.startswith(("/", "./", "../")) and not text.startswith("//")
    if is_path or (text.lower().endswith(_FILE_ENDINGS) and "//" not in text):
        raise Invalid(f"{quote(text)} looks like a file; write {{file: {quote(text)}}}")
    if text.lower() == "any":
        raise Invalid('"any" is not a domain; to refuse all but a few, use allow_domains')
    return parse_domain(text)


def _read_signatures(reader: Reader, fields: Fields) -> tuple[bool, int | None]:
    node = fields.node("signatures")
    if node is not None and node.value and isinstance(node.value, dict):
        return False, reader.fields(node, "signatures", schema.DROP).get("drop_severity", _severity)
    return fields.get("signatures", _is_alert_only, False), None


def _is_alert_only(text: str) -> bool:
    word = text.lower().replace(" ", "_").replace("-", "_")
    if word not in ("alert", "as_written"):
        raise Invalid(
            f"unknown signatures {quote(text)}; use alert, as_written or {{drop_severity: 1}}"
        )
    return word == "alert"


def _severity(text: str) -> int:
    return _SEVERITIES.get(text.lower()) or values.integer(
        text, 1, 255, "high, medium, low or a severity"
    )


def _read_exemption(reader: Reader, node: Node, selectors: Selectors) -> Exemption:
    fields = reader.fields(node, "an exception", schema.EXCEPTION)
    sids = frozenset(fields.each("sid", values.between(1, 2**32 - 1, "a sid")))
    addresses = fields.node("address")
    if "sid" not in fields and addresses is None:
        fields.report("", "an exception needs a sid, an address or both")
    return Exemption(sids or None, selectors.addresses(addresses, "address") if addresses else None)
