# Staff and guests share a trunk. All that they send out is inspected, over IPv4 and IPv6.
interfaces:
  staff: {port: 1, vlan: 10, zone: inside, addresses: [10.0.1.1/24, "2001:db8:1::1/64"]}
  guests: {port: 1, vlan: 20, zone: guests, addresses: [10.8.0.1/16]}
  tunnel: {port: 2, mtu: 1280, zone: inside, addresses: [10.0.3.1/24, "2001:db8:3::1/64"]}
  wan: {port: 3, zone: outside, addresses: [198.51.100.1/24, "2001:db8:f::1/64"]}

routes:
  - {to: 0.0.0.0/0, via: 198.51.100.2}
  - {to: "::/0", via: "2001:db8:f::2"}

rules:
  - {name: out, from: [inside, guests], to: outside, action: inspect}
  - {name: web-in, from: outside, to: inside, service: tcp/8080, action: inspect}

nat:
  - {from: [inside, guests], to: outside, masquerade: true}
  - {destination: 198.51.100.1, service: tcp/8080, forward_to: "10.0.1.2:8080"}

inspection:
  servers:
    ids1: {port: 11}
    ids2: {port: 12}
