# A Science DMZ: data transfer nodes beside the campus network, with jumbo frames and no NAT.
mtu: 9000

interfaces:
  wan: {port: 1, zone: research, addresses: [192.0.2.1/30, "2001:db8:f::1/64"]}
  dtn: {port: 2, zone: science, addresses: [203.0.113.1/26, "2001:db8:5::1/64"]}
  campus: {port: 3, zone: campus, addresses: [10.9.0.1/24], mtu: 1500}

routes:
  - {to: 0.0.0.0/0, via: 192.0.2.2}
  - {to: "::/0", via: "2001:db8:f::2"}
  - {to: 10.0.0.0/8, via: 10.9.0.2}

zones:
  research: {new_sessions_per_source: 200}

addresses:
  transfer-nodes: [203.0.113.2-203.0.113.15, "2001:db8:5::2-2001:db8:5::f"]
  perfsonar: [203.0.113.20, "2001:db8:5::20"]
  partners: [198.51.100.0/24, "2001:db8:a000::/36"]
  admins: [10.9.0.0/24]

services:
  gridftp: [tcp/2811, tcp/50000-51000]
  transfer: [gridftp, tcp/443, tcp/1094]
  measurement: [tcp/443, tcp/861, tcp/5201, udp/5201, udp/8760-9960, udp/33434-33634, ping]

schedules:
  working-hours: {days: mon-fri, hours: 08:00-18:00, timezone: UTC}

rules:
  # Measurements must see the network as it is, so they stay in the switch.
  - {name: measure-in, from: research, to: science, destination: perfsonar, service: measurement, action: allow}
  - {name: measure-out, from: science, to: research, source: perfsonar, service: measurement, action: allow}
  # A single large transfer is spread over all the servers.
  - {name: partners-in, from: research, source: partners, destination: transfer-nodes, service: transfer, action: inspect, log: true}
  # Our own nodes are trusted further: past 100 MB, their transfers stay in the switch.
  - {name: transfers-out, from: science, to: research, source: transfer-nodes, service: transfer, action: inspect, express_after: 100MB, log: true}
  - {name: campus-by-day, from: campus, to: science, service: transfer, schedule: working-hours, action: inspect, rate_limit: 2Gbit/s}
  - {name: campus-by-night, from: campus, to: science, service: transfer, action: inspect}
  - {name: admin, from: campus, to: science, source: admins, service: [tcp/22, ping], action: allow, log: true}
  - {name: names-and-time, from: science, to: campus, service: [udp/53, tcp/53, udp/123], action: allow}
  - {name: stay-off-campus, from: science, to: campus, action: reject, log: true}

timeouts:
  services:
    tcp/2811: 24h  # the control channel is idle for as long as a transfer runs

inspection:
  servers:
    ids1: {port: 11}
    ids2: {port: 12}
    ids3: {port: 13}
    ids4: {port: 14}
