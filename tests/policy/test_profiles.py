"""The profiles section, and files of domains."""

from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanwall.policy.check import check
from fanwall.policy.domain_list import parse_domain_list
from fanwall.policy.domains import parse_domain
from fanwall.policy.explain import explain, parse_flow
from fanwall.policy.loader import parse_policy
from fanwall.policy.problems import PolicyError

START = """\
interfaces:
  lan: {port: 1, zone: inside, addresses: 10.0.0.1/24}
  wan: {port: 2, zone: outside, addresses: 192.0.2.1/24}
inspection: {servers: {ids1: {port: 11}}}
"""


def text_with(profile, rule="action: inspect, profile: p"):
    return f"{START}profiles:\n  p: {profile}\nrules:\n  - {{{rule}}}\n"


def domains(text):
    return parse_domain_list(text, "list").lines.decode().split()


def test_a_rule_gets_its_profile_with_every_key():
    text = text_with(
        "{applications: [HTTP, unknown], block_domains: ['*.A.example.', {file: lists/ads.txt}],"
        " allow_domains: 'b.example, edu', signatures: {drop_severity: medium},"
        " exceptions: [{sid: [1, 2], address: 10.0.0.0/30}]}"
    )
    profile = parse_policy(text, base_dir="/etc").rules[0].profile
    assert profile.applications == {"http", "unknown"}
    assert profile.block_domains.names == {"a.example"}
    assert profile.block_domains.files == (Path("/etc/lists/ads.txt"),)
    assert profile.allow_domains.names == {"b.example", "edu"}
    near, far = [(4, 0x0A000002)], [(4, 0x0A000009)]
    asked = [(1, 2, far), (1, 3, far), (1, 1, near), (3, 1, near)]
    assert [profile.drops(*each, as_written=False) for each in asked] == [True, False, False, True]


def test_a_profile_keeps_its_id_and_a_new_one_takes_none_that_was_in_use():
    old = parse_policy(START + "profiles: {a: , b: }")
    new = parse_policy(START + "profiles: {c: , b: }", ids=old.ids)
    assert new.ids["profiles"] == {"c": 3, "b": 2}


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (text_with("{}", "action: allow, profile: p"), "8: .*inspect or monitor, not allow"),
        (text_with("{}", "action: inspect, profile: q"), "8: .*declare it under profiles"),
        (
            text_with("{applications: ssh}", "action: inspect, profile: p, express_after: 1MB"),
            "remove express_after",
        ),
        (text_with("{applications: https}"), "6: .*is called tls"),
        (text_with("{applications: []}"), "is empty"),
        (text_with("{allow_domains: }"), "is empty"),
        (text_with("{block_domains: ads.txt}"), r'write \{file: "ads.txt"\}'),
        (text_with("{block_domains: 192.0.2.7}"), "name it in a rule"),
        (text_with("{block_domains: 'a.example/path'}"), "leave out any port or path"),
        (text_with("{block_domains: 'ads*.example'}"), "includes its subdomains"),
        (text_with("{signatures: drop}"), "drop_severity"),
        (text_with("{exceptions: [{}]}"), "needs a sid, an address or both"),
    ],
)
def test_a_mistake_gets_advice(text, advice):
    with pytest.raises(PolicyError, match=advice):
        parse_policy(text)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("https://WWW.Example.org/", "www.example.org"),
        (".example.org.", "example.org"),
        ("B\u00dcCHER.example", "xn--bcher-kva.example"),
        ("bu\u0308cher\u3002example", "xn--bcher-kva.example"),
        ("fa\u00df.example", "xn--fa-hia.example"),
    ],
)
def test_a_domain_is_spelled_as_it_travels(written, meant):
    assert parse_domain(written) == meant


@pytest.mark.parametrize(
    "text",
    [
        "b.example\na.example\nb.example",
        "\ufeff# a title\r\n\r\n  A.Example.  # a note\r\n*.b.example\r\n",
        "127.0.0.1 localhost\n::1 ip6-loop\n0.0.0.0 0.0.0.0\n0.0.0.0\ta.example b.example #x\n",
        "127.0.0.1 localhost.localdomain\nfe80::1%lo0 localhost\n:: a.example\n0 b.example\n",
        "[Adblock Plus 2.0]\n! Title\n||a.example^\n||b.example^$important\n",
        "address=/a.example/0.0.0.0\nlocal=/b.example/\n",
        'server:\nlocal-zone: "a.example." always_nxdomain\nlocal-data: "b.example A 0.0.0.0"\n',
        "$TTL 30\n@ SOA a. b. 1 2 3 4 5\n NS localhost.\na.example CNAME .\n*.b.example CNAME .\n",
        'Rank;Domain name;Source\n1;a.example;c.example\n;;\n2;"b.example";\n',
        "1,a.example\n2,b.example\n",
        '"domain"\n"a.example",\n"b.example"\n',
        '["a.example",\n "b.example"]',
    ],
)
def test_lists_are_read_as_people_save_them(text):
    assert domains(text) == ["a.example", "b.example"]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("com", r'write "\*.com"'),
        ("My list of ads", 'start anything else with "#"'),
        ("a.example,b.example", "one a line"),
        ("@@||a.example^", "not about a whole domain"),
        ("||a.example/ads.js", "not about a whole domain"),
        ("server=/a.example/192.0.2.53", "is not a domain"),
        ("192.0.2.7", "is an address"),
    ],
)
def test_an_ambiguous_line_is_an_error(line, advice):
    with pytest.raises(PolicyError, match=f"list:2: .*{advice}"):
        domains(f"c.example\n{line}\n")


@given(st.text() | st.text('ab0.:*|^"/,;=[]{}# \t\n\0\u00e9'))
def test_any_text_gives_domains_or_an_error(text):
    with suppress(PolicyError):
        found = domains(text)
        assert found == sorted({parse_domain(each) for each in found})


def test_check_reads_the_files_and_explain_names_the_profile(tmp_path):
    path = tmp_path / "policy.yaml"
    path.write_text(text_with("{block_domains: [a.example, {file: hosts}]}"))
    (tmp_path / "hosts").write_text("<!DOCTYPE html>\n")
    report = check(path)
    assert ["web page" in error.cause for error in report.errors] == [True]
    policy, flow = report.policy, parse_flow("tcp", "10.0.0.2", "192.0.2.2:443")
    lines = list(explain(policy, policy.interfaces["lan"], flow, 0).as_lines())
    assert f"profile:     p ({path}:6)" in lines
    assert f"             refuses the domains a.example, those in {tmp_path}/hosts" in lines
