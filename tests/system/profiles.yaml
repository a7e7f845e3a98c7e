# A campus's four profiles, each on a network of its own.
interfaces:
  isp1: {port: 1, zone: outside, addresses: [198.51.100.1/24, "2001:db8:f::1/64"]}
  staff: {port: 3, zone: staff, addresses: [10.10.0.1/16, "2001:db8:10::1/64"]}
  guests: {port: 4, vlan: 30, zone: guests, addresses: 10.30.0.1/20}
  dmz: {port: 5, zone: dmz, addresses: 10.40.0.1/24}

routes:
  - {to: 0.0.0.0/0, via: 198.51.100.2}
  - {to: "::/0", via: "2001:db8:f::2"}

profiles:
  staff:
    block_domains: [games.example, tracker.example.net]
  guests:
    applications: [http, tls, quic, dns]
    block_domains: games.example
  updates:
    allow_domains: mirror.example.org
  trial:
    signatures: alert

rules:
  - {name: staff-out, from: staff, to: outside, action: inspect, profile: staff}
  - {name: guests-out, from: guests, to: outside, action: inspect, profile: guests}
  - {name: updates, from: dmz, to: outside, service: [http, https], action: inspect, profile: updates}
  - {name: transfers, to: dmz, service: tcp/50000, action: inspect, profile: trial}

nat:
  - {to: outside, masquerade: true}

inspection:
  servers:
    ids1: {port: 11}
    ids2: {port: 12}
