interfaces:
  laptop: {port: 1, zone: inside, addresses: [10.0.1.1/24]}
  internet: {port: 2, zone: outside, addresses: [198.51.100.1/24]}

routes:
  - {to: 0.0.0.0/0, via: 198.51.100.2}

rules:
  - {name: web, from: inside, to: outside, service: tcp/80, action: inspect}
  - {name: transfers, from: inside, to: outside, service: tcp/5201, action: inspect}
  - {name: no-telnet, from: inside, service: tcp/23, action: deny}

nat:
  - {from: inside, to: outside, masquerade: true}

inspection:
  servers:
    ids1: {port: 11}
    ids2: {port: 12}
    ids3: {port: 13}
    ids4: {port: 14}
