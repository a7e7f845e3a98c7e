# The ports are filled in from ptf's --interface options.
interfaces:
  lan: {port: $lan, zone: inside, addresses: [10.0.1.1/24, "2001:db8:1::1/64"]}
  wan: {port: $wan, zone: outside, addresses: [192.0.2.1/24, "2001:db8:f::1/64"], mtu: 1400}
  dmz: {port: $trunk, vlan: 10, zone: dmz, addresses: [10.0.2.1/24]}
  guest: {port: $trunk, vlan: 20, zone: guest, addresses: [10.0.3.1/24]}
  near: {port: $near, zone: near, wire_to: far}
  far: {port: $far, zone: far}

zones:
  guest: {check_source: false}

routes:
  - {to: 198.51.100.0/24, via: 192.0.2.2}
  - {to: 198.51.100.128/25, via: 10.0.2.2}
  - {to: "2001:db8:a::/48", via: "2001:db8:f::2"}

rules:
  - {name: printer, source: [10.0.1.200, "2001:db8:1::200"], action: deny}
  - {name: bad-site, destination: [198.51.100.66, "2001:db8:a::66"], action: deny}
  - {name: telnet, service: tcp/23, action: reject}
  - {name: time, service: udp/123, source_port: 123, action: allow}
  - {name: asymmetric, service: [udp/7000, tcp/7000], action: allow, stateless: true}
  - {name: out, from: [inside, near], service: [tcp/443, udp/4000, ping, gre], action: allow}
  - {name: guests, from: guest, to: outside, service: udp/4000, action: allow}
  - {name: web, destination: 10.0.2.2, service: tcp/8080, action: allow}

nat:
  - {destination: 192.0.2.1, service: tcp/80, forward_to: "10.0.2.2:8080"}

inspection:
  servers:
    first: {port: $first}
    second: {port: $second}
