"""What the firewall counts and says of its own addresses."""

from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import ARP

from fanwall_lab.waiting import wait_until
from tests.controller.harness import MASQUERADE, C, policy


def test_a_rule_to_self_gets_its_hits_wherever_it_stands(wall):
    rule = "{name: own-%d, to: self, service: udp/%d, action: deny}"
    wall.commit(policy(rule % (7, 7), "{from: inside, action: allow}", rule % (8, 8)))
    for port in (7, 8):
        wall.send("lan", IP(src=C, dst="10.0.0.1") / UDP(sport=5000, dport=port))
    wait_until(lambda: wall.call("sync")["rules"]["own-8"])
    hits = wall.call("sync")["rules"]
    assert (hits["own-7"], hits["own-8"]) == (1, 1)


def test_nat_addresses_are_announced_when_they_or_the_mac_address_are_new(wall):
    mapped, mac = "192.0.2.51", "02:00:00:00:00:77"
    text = policy(nat=(f"{{one_to_one: {{inside: {C}, outside: {mapped}}}}}", MASQUERADE))

    def announced():
        return [each.hwsrc for each in wall.announcements if ARP in each and each.psrc == mapped]

    wall.commit(text)
    wall.commit(text.replace("no-telnet", "renamed"))
    wall.commit(text.replace("wan: {", f'wan: {{mac: "{mac}", '))
    wait_until(lambda: mac in announced())
    assert len(announced()) == 2
