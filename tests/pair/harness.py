"""Two running firewalls on shared segments, whose every neighbour is played by the test."""

import shutil
from contextlib import ExitStack, closing, contextmanager

from fanwall.policy import parse_policy
from fanwall.policy.load_pair import as_member
from fanwall_controller.pair.key import make_key
from fanwall_lab.firewall import SERVER_INTERFACE, Firewall, Settings, switch_interface
from fanwall_lab.namespaces import Namespace, add_veth
from fanwall_lab.nodes import set_silent
from fanwall_lab.pair import Pair
from fanwall_lab.rig import Rig, bare_end
from ptf_tests.harness.packets import mac_text
from tests.controller.harness import MASQUERADE, Harness, R

MEMBERS = {"a": "192.168.9.1", "b": "192.168.9.2"}
_LINK = "pair0"

NETWORK = f"""
pair: {{members: {{a: {MEMBERS["a"]}, b: {MEMBERS["b"]}}}, key: pair.pem}}
interfaces:
  lan: {{port: 1, zone: inside, addresses: [10.0.0.1/24, "2001:db8:1::1/64"]}}
  wan: {{port: 2, zone: outside, addresses: [192.0.2.1/24, "2001:db8:2::1/64"]}}
routes:
  - {{to: 0.0.0.0/0, via: {R}}}
"""


def policy(*rules, nat=(MASQUERADE,), action="allow", more=""):
    """Outbound is permitted, unless `rules` say otherwise."""
    rules += (f"{{name: outbound, from: inside, action: {action}}}",)
    return f"{NETWORK}rules: [{', '.join(rules)}]\nnat: [{', '.join(nat)}]\n{more}"


class PairRig(Pair):
    """`wall` is a Harness, for a Talk too. `follow` aims it at whichever member is active."""

    def __init__(self, members, segments, ports):
        self.members, self._segments = members, segments
        self.wall = Harness(Rig(members["a"], ports))

    def follow(self, name=None):
        wall, name = self.wall, name or self.active
        wall.firewall = self[name]
        wall.policy = as_member(
            parse_policy(wall.text, ids=wall.policy.ids), list(MEMBERS).index(name)
        )
        return wall

    def commit(self, text, **arguments):
        report = self.follow().commit(text, **arguments)
        self.follow()
        return report

    def failover(self):
        self.wait_settled()
        self[self.active].call("failover")
        self.wait_settled()
        return self.follow()

    def _set_cut(self, what, is_cut):
        """Cuts "link", "vrrp", or a member's cable, which is named as in "a:lan"."""
        if what == "link":
            for member in self.members.values():
                set_silent(member.switch.pid, is_cut, _LINK, sides=["ingress"])
        elif what == "vrrp":  # a bridge passes nothing from one isolated port to another
            setting = f"type bridge_slave isolated {'on' if is_cut else 'off'}"
            ports = {each.port for each in self.wall.policy.interfaces.values()}
            lines = [f"link set dev {name}{port} {setting}\n" for name in MEMBERS for port in ports]
            self._segments.run("ip", "-batch", "-", stdin="".join(lines))
        else:
            name, interface = what.split(":")
            end = f"{name}{self.wall.policy.interfaces[interface].port}"
            self._segments.run("ip", "link", "set", "dev", end, "down" if is_cut else "up")


@contextmanager
def running_pair(switch_kind, directory, text=None, signatures=None, **more_settings):
    """Yields a settled pair in which `a` is active. Servers run only if given `signatures`.

    Each member has a folder of its own, with its policy file, its key, its state and its logs.
    """
    text = text or policy()
    parsed = parse_policy(text)
    data_ports = {each.port: parsed.port_mtus[each.port] for each in parsed.interfaces.values()}
    make_key(directory / "pair.pem")
    with ExitStack() as stack:
        segments, members = stack.enter_context(Namespace.create()), {}
        for name in MEMBERS:
            (folder := directory / name).mkdir(exist_ok=True)
            (folder / "policy.yaml").write_text(text)
            shutil.copy(directory / "pair.pem", folder)
            settings = Settings(
                policy_file=folder / "policy.yaml",
                switch=switch_kind,
                signatures=signatures,
                profile="standard",
                **more_settings,
            )
            namespace, servers = stack.enter_context(Namespace.create()), {}
            for port, mtu in data_ports.items():
                add_veth(namespace, switch_interface(port), segments, f"{name}{port}", mtu)
            for server in parsed.servers:
                far, end = namespace, bare_end(server.port)
                if signatures:
                    far = servers[server.name] = stack.enter_context(Namespace.create())
                    end = SERVER_INTERFACE
                mtu = parsed.port_mtus[server.port]
                add_veth(namespace, switch_interface(server.port), far, end, mtu)
            members[name] = Firewall(settings, folder, namespace, servers)
            stack.callback(members[name].stop)
        add_veth(members["a"].namespace, _LINK, members["b"].namespace, _LINK)
        for name, address in MEMBERS.items():
            members[name].namespace.run("ip", "address", "add", f"{address}/24", "dev", _LINK)
        ports = {}
        for port, mtu in data_ports.items():
            _bridge(segments, port, mtu, parsed)
            ports[port] = stack.enter_context(segments.packet_socket(bare_end(port)))
        pair = PairRig(members, segments, ports)
        stack.enter_context(closing(pair.wall))
        pair.start_both(lambda late: None)
        pair.follow()
        yield pair


def _bridge(segments, port, mtu, parsed):
    add_veth(segments, f"hosts{port}", segments, bare_end(port), mtu)
    lines = [f"link add name bridge{port} up type bridge mcast_snooping 0"]
    lines += [f"link set dev {end}{port} master bridge{port}" for end in ("hosts", *MEMBERS)]
    segments.run("ip", "-batch", "-", stdin="\n".join(lines) + "\n")
    # A silent standby's MAC address is never learnt, so the test would get the VRRP sent to it.
    for index, name in enumerate(MEMBERS):
        for interface in as_member(parsed, index).interfaces.values():
            if interface.port == port:
                entry = mac_text(interface.mac), "dev", f"{name}{port}", "master", "static"
                segments.run("bridge", "fdb", "replace", *entry)
