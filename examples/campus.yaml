# A college's edge: two providers, DHCP, a BGP peer, and servers published on both uplinks.
interfaces:
  fibre: {port: 1, zone: outside, addresses: [198.51.100.1/24, "2001:db8:f::1/64"]}
  dsl: {port: 2, zone: outside, addresses: 192.0.2.1/29, mtu: 1492}
  offices:
    port: 3
    zone: offices
    addresses: [10.1.0.1/20, "2001:db8:1::1/64"]
    dhcp: {range: 10.1.1.0-10.1.14.255, dns: 10.4.0.53}
    router_advertisements: true
  halls:
    port: 4
    vlan: 20
    zone: halls
    addresses: 10.2.0.1/18
    dhcp: {relay: 10.4.0.53}
  servers: {port: 5, zone: servers, addresses: [10.4.0.1/24, "2001:db8:4::1/64"]}

routes:
  # While the probe's target does not answer over the fibre, new sessions take the DSL line.
  - {to: 0.0.0.0/0, via: 198.51.100.2, probe: 203.0.113.10}
  - {to: 0.0.0.0/0, via: 192.0.2.2, metric: 20}
  - {to: "::/0", via: "2001:db8:f::2"}
  # The unused part of our own space must not leak to a provider.
  - {to: 10.0.0.0/8, blackhole: true}

addresses:
  resolver: [10.4.0.53, "2001:db8:4::53"]
  website: [10.4.0.80, "2001:db8:4::80"]
  mail: 10.4.0.25
  admins: 10.1.0.16/28

rules:
  # The firewall's own stack is closed but for these, and for the DHCP above.
  - {name: bgp, from: outside, to: self, source: 198.51.100.2, service: bgp, action: allow}
  - {name: monitoring, from: offices, to: self, source: admins, service: snmp, action: allow}
  - {name: ping, from: not outside, service: ping, action: allow}
  # A client renews its lease with the server itself, and not through the relay.
  - {name: renewals, from: halls, destination: resolver, service: dhcp, action: allow}
  - {name: names, from: [offices, halls], destination: resolver, service: dns, action: allow}
  - {name: no-direct-mail, from: [offices, halls], to: outside, service: smtp, action: reject, log: true}
  - {name: offices-out, from: offices, to: outside, action: inspect}
  # The halls prefer the DSL line, and fall back on the fibre.
  - {name: halls-out, from: halls, to: outside, action: inspect, via: dsl, rate_limit: 200Mbit/s}
  - {name: website, destination: website, service: [http, https], action: inspect}
  - {name: mail-in, destination: mail, service: [smtp, submission, imaps], action: inspect}
  - {name: servers-out, from: servers, to: outside, service: [dns, ntp, smtp, http, https], action: inspect}
  - {name: admin, from: offices, to: servers, source: admins, service: ssh, action: allow, log: true}
  - {name: vendor-support, from: outside, to: servers, source: 203.0.113.64/28, service: ssh, action: inspect, disabled: true}

nat:
  - one_to_one: {inside: 10.4.0.25, outside: 198.51.100.25}
  - {destination: [198.51.100.1, 192.0.2.1], service: [http, https], forward_to: 10.4.0.80}
  - {to: outside, masquerade: true}

inspection:
  servers:
    ids1: {port: 11}
    ids2: {port: 12}
