from ipaddress import ip_address

import pytest

from fanwall.policy import PolicyError
from fanwall.policy.block_list import parse_block_list, read_block_list
from fanwall.policy.model import AddressSet


def run(first, last=None):
    return int(ip_address(first)), int(ip_address(last or first))


@pytest.mark.parametrize(
    "line",
    [
        "192.0.2.0/24",
        "  192.0.2.0/24\t# a comment with 10.0.0.1",
        "192.0.2.0/24 ; SBL123",
        "192.0.2.0/24;added 2030",
        "192.0.2.0/24 // scanners",
        "192.0.2.77/24",
        "192.0.2.0/255.255.255.0",
        "192.0.2.0-192.0.2.255",
        "192.0.2.0 - 192.0.2.255",
        "192.000.002.000 - 192.000.002.255",
        '"192.0.2.0/24","botnet",2030-01-31 08:00:00',
        "192.0.2.0/24,2030-01-31",
        "192.0.2.0/24,",
        "\ufeff192.0.2.0/24",
        "192.0.2.0/25\n192.0.2.128/25\n192.0.2.9",
    ],
)
def test_forms_of_one_network(line):
    assert parse_block_list(line, "feed") == AddressSet((run("192.0.2.0", "192.0.2.255"),))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_file_with_a_bom_comments_and_both_versions(newline, tmp_path):
    lines = ["# café", "; a heading", "", "2001:DB8::/127 ; x", "192.0.2.1", ",,"]
    (tmp_path / "feed").write_bytes(newline.join(lines).encode("utf-8-sig"))
    expected = AddressSet((run("192.0.2.1"),), (run("2001:db8::", "2001:db8::1"),))
    assert read_block_list(tmp_path / "feed") == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("192.0.2.1 192.0.2.9", "cannot tell"),
        ("192.0.2.1,192.0.2.9", "cannot tell"),
        ("192.0.2.1;192.0.2.9", "cannot tell"),
        ("192.0.2.1;192.0.2.5-192.0.2.9", "cannot tell"),
        ("192.0.2.1; 192.0.2.9 192.0.2.10", "cannot tell"),
        ("192.0.2.0 24", "cannot tell"),
        ("192.0.2.0 /24", "cannot tell"),
        ("192.0.2.0 -", "cannot tell"),
        ("192.0.2.1 " + "x" * 2000 + " 192.0.2.9", "cannot tell"),
        ("192.0.2.256", "not an IP address"),
        ("192.0.2.010", "leading zeros"),
        ("192.0.2.0/33", "prefix length"),
        ("0.0.0.0/0", "every IPv4 address"),
        ("<html>", 'comment with "#"'),
        ("192.0.2.0/2", "cut short"),
        ("2001:db8::/3", "cut short"),
    ],
    ids=lambda value: value[:30],
)
def test_a_doubtful_line_is_refused(line, message):
    with pytest.raises(PolicyError, match=f"^feed:2: .*{message}"):
        parse_block_list(f"198.51.100.7\n{line}\n", "feed")


def test_too_long_a_list_is_refused():
    with pytest.raises(PolicyError, match="more than 4,000,000 lines"):
        parse_block_list("\n" * 4_000_001, "feed")
