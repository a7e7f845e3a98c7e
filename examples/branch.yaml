# A branch office behind a modem. The uplink takes its address by DHCP, and the hosts take theirs.
interfaces:
  wan: {port: 1, zone: outside, addresses: [dhcp, "2001:db8:f::1/64"]}
  lan:
    port: 2
    zone: inside
    addresses: [10.0.1.1/24, "2001:db8:1::1/64"]
    dhcp:
      range: 10.0.1.100-10.0.1.199
      domain: branch.example
      fixed: {"02:00:00:00:01:02": 10.0.1.2}
    router_advertisements: true

# The lease brings the IPv4 default route.
routes:
  - {to: "::/0", via: "2001:db8:f::2"}

rules:
  - {name: out, from: inside, to: outside, action: inspect}
  - {name: web-in, from: outside, destination: 10.0.1.2, service: http, action: inspect}

nat:
  - {to: outside, masquerade: true}
  - {interface: wan, service: http, forward_to: 10.0.1.2}

inspection:
  servers:
    ids1: {port: 11}
