"""The applications that a profile can name, and Suricata's names for their protocols."""

UNKNOWN = "unknown"

_PLAIN = (
    "bittorrent-dht dcerpc dhcp dnp3 enip ike imap modbus mqtt nfs ntp pgsql quic rdp rfb sip smb"
    " smtp snmp ssh telnet tftp tls"
)
PROTOCOLS: dict[str, tuple[str, ...]] = {name: (name,) for name in _PLAIN.split()} | {
    "dns": ("dns", "mdns"),
    "ftp": ("ftp", "ftp-data"),
    "http": ("http1", "http2", "doh2", "websocket"),
    "kerberos": ("krb5",),
}
APPLICATIONS = sorted([*PROTOCOLS, UNKNOWN])
