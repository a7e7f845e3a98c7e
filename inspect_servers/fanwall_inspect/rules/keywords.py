"""What each Suricata keyword reads or does. A rule with an unlisted one keeps sessions at home."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Keywords that describe the rule or its alert, and do not affect what matches.
DESCRIPTIVE = _names(
    "alert classtype gid metadata msg noalert prefilter priority reference requires rev sid target"
)

# Keywords that act on a match, or limit its alerts.
EFFECTS = _names(
    """
    bypass config detection_filter nfq_set_mark replace tag threshold tls.store tls_store
    """
)

# Keywords that read only the current buffer, which by default is the packet's payload.
PAYLOAD_MATCHES = _names("byte_extract byte_jump byte_math byte_test content entropy isdataat pcre")
PAYLOAD_MODIFIERS = _names(
    "depth distance endswith fast_pattern nocase offset rawbytes startswith within"
)

# Keywords that point later matches at a buffer other than the payload, until `pkt_data`.
PACKET_BUFFERS = _names(
    "base64_data icmpv4.hdr icmpv6.hdr ip.dst ip.src ipv4.hdr ipv6.hdr tcp.hdr udp.hdr"
)
TRANSFORMS = _names(
    """
    compress_whitespace domain dotprefix from_base64 gunzip header_lowercase luaxform pcrexform
    strip_pseudo_headers strip_whitespace tld to_lowercase to_md5 to_sha1 to_sha256 to_uppercase
    url_decode xor zlib_deflate
    """
)

# Keywords that may read the current buffer, or move in it, as the prefilter cannot.
OPAQUE = _names("absent base64_decode bsize datarep dataset lua luajit")
SCRIPTS = _names("lua luajit luaxform")

# Keywords that test packet headers or Suricata's state. Leaving one out only widens a rule.
CONDITIONS = _names(
    """
    ack app-layer-protocol app-layer-state asn1 dsize flags flow flow.age flowbits flowint flowvar
    fragbits fragoffset geoip hostbits id ip_proto iprep l3_proto pktvar rpc sameip seq stream_size
    tcp.ack tcp.flags tcp.mss tcp.seq tcp.session tcp.window tcp.wscale template2 tos ttl vlan.id
    vlan.layers window xbits
    """
)
CHECKSUMS = _names("ipv4-csum tcpv4-csum tcpv6-csum udpv4-csum udpv6-csum")

# Keywords that count a flow's packets or bytes. Probes and spreading would falsify the counts.
COUNTERS = _names(
    """
    flow.bytes flow.bytes_toclient flow.bytes_toserver flow.elephant flow.pkts flow.pkts_toclient
    flow.pkts_toserver
    """
)

# Keywords that match only packets that the agent always sends to the home Suricata.
ANOMALIES = _names("app-layer-event decode-event engine-event ipopts stream-event")
ICMP = _names(
    "icmp_id icmp_seq icmpv4-csum icmpv4.hdr icmpv6-csum icmpv6.hdr icmpv6.mtu icode itype"
)

# Keywords and pcre flags that read an application parser's output. No parser runs in a tail.
PCRE_APPLICATION_FLAGS = frozenset("CDHIMPQSUVWYZ")
PCRE_PLAIN_FLAGS = frozenset("ABEGORimsx")
APPLICATION = _names(
    """
    cip_service dce_iface dce_opnum dce_stub_data dcerpc.iface dcerpc.opnum dcerpc.stub_data
    dhcp.leasetime dhcp.rebinding_time dhcp.renewal_time dnp3.data dnp3.func dnp3.ind dnp3.obj
    dnp3_data dnp3_func dnp3_ind dnp3_obj dns.additionals.rrname dns.answer.name dns.answers.rrname
    dns.authorities.rrname dns.opcode dns.queries.rrname dns.query dns.query.name dns.rcode
    dns.response.rrname dns.rrtype dns_query email.cc email.date email.from email.message_id
    email.received email.subject email.to email.url email.x_mailer enip.capabilities
    enip.cip_attribute enip.cip_class enip.cip_extendedstatus enip.cip_instance enip.cip_status
    enip.device_type enip.identity_status enip.product_code enip.product_name enip.protocol_version
    enip.revision enip.serial enip.service_name enip.state enip.status enip.vendor_id enip_command
    file.data file.magic file.name file_data fileext filemagic filemd5 filename filesha1 filesha256
    filesize filestore frame ftp.command ftp.command_data ftp.completion_code ftp.dynamic_port
    ftp.mode ftp.reply ftp.reply_received ftpbounce ftpdata_command http.accept http.accept_enc
    http.accept_lang http.connection http.content_len http.content_type http.cookie http.header
    http.header.raw http.header_names http.host http.host.raw http.location http.method
    http.protocol http.referer http.request_body http.request_header http.request_line
    http.response_body http.response_header http.response_line http.server http.start http.stat_code
    http.stat_msg http.uri http.uri.normalized http.uri.raw http.user_agent http2.errorcode
    http2.frametype http2.header_name http2.priority http2.settings http2.size_update http2.window
    http_accept http_accept_enc http_accept_lang http_client_body http_connection http_content_len
    http_content_type http_cookie http_header http_header_names http_host http_method http_protocol
    http_raw_header http_raw_host http_raw_uri http_referer http_request_line http_response_line
    http_server_body http_start http_stat_code http_stat_msg http_uri http_user_agent
    ike.chosen_sa_attribute ike.exchtype ike.init_spi ike.key_exchange_payload
    ike.key_exchange_payload_length ike.nonce_payload ike.nonce_payload_length ike.resp_spi
    ike.vendor ja3.hash ja3.string ja3_hash ja3_string ja3s.hash ja3s.string ja4.hash ja4_hash
    krb5.cname krb5.sname krb5.ticket_encryption krb5_cname krb5_err_code krb5_msg_type krb5_sname
    ldap.request.attribute_type ldap.request.dn ldap.request.operation ldap.responses.attribute_type
    ldap.responses.count ldap.responses.dn ldap.responses.message ldap.responses.operation
    ldap.responses.result_code mdns.additionals.rrname mdns.answers.rrname mdns.authorities.rrname
    mdns.queries.rrname mdns.response.rrname modbus mqtt.connack.return_code
    mqtt.connack.session_present mqtt.connect.clientid mqtt.connect.flags mqtt.connect.password
    mqtt.connect.protocol_string mqtt.connect.username mqtt.connect.willmessage
    mqtt.connect.willtopic mqtt.flags mqtt.protocol_version mqtt.publish.message mqtt.publish.topic
    mqtt.qos mqtt.reason_code mqtt.subscribe.topic mqtt.type mqtt.unsubscribe.topic nfs.version
    nfs_procedure nfs_version ntp.mode ntp.reference_id ntp.stratum ntp.version pgsql.query
    quic.cyu.hash quic.cyu.string quic.sni quic.ua quic.version rfb.name rfb.secresult rfb.sectype
    sdp.attribute sdp.bandwidth sdp.connection_data sdp.email sdp.encryption_key
    sdp.media.connection_data sdp.media.encryption_key sdp.media.media sdp.media.media_info
    sdp.origin sdp.phone_number sdp.repeat_time sdp.session_info sdp.session_name sdp.time
    sdp.timezone sdp.uri sip.content_length sip.content_type sip.from sip.method sip.protocol
    sip.request_line sip.response_line sip.stat_code sip.stat_msg sip.to sip.uri sip.user_agent
    sip.via smb.named_pipe smb.ntlmssp_domain smb.ntlmssp_user smb.share smb.version smtp.helo
    smtp.mail_from smtp.rcpt_to snmp.community snmp.pdu_type snmp.trap_type snmp.usm snmp.version
    ssh-hassh ssh-hassh-server ssh-hassh-server-string ssh-hassh-string ssh.hassh ssh.hassh.server
    ssh.hassh.server.string ssh.hassh.string ssh.proto ssh.protoversion ssh.software
    ssh.softwareversion ssh_proto ssh_software ssl_state ssl_version tls.alpn tls.cert_chain_len
    tls.cert_fingerprint tls.cert_issuer tls.cert_serial tls.cert_subject tls.certs tls.fingerprint
    tls.issuerdn tls.random tls.random_bytes tls.random_time tls.sni tls.subject tls.subjectaltname
    tls.version tls_cert_expired tls_cert_fingerprint tls_cert_issuer tls_cert_notafter
    tls_cert_notbefore tls_cert_serial tls_cert_subject tls_cert_valid tls_sni uricontent urilen
    websocket.flags websocket.mask websocket.opcode websocket.payload
    """
)

KNOWN = frozenset({"pkt_data"}).union(
    APPLICATION,
    CHECKSUMS,
    CONDITIONS,
    COUNTERS,
    DESCRIPTIVE,
    EFFECTS,
    ICMP,
    ANOMALIES,
    OPAQUE,
    PACKET_BUFFERS,
    PAYLOAD_MATCHES,
    PAYLOAD_MODIFIERS,
    TRANSFORMS,
)

# Keywords that Suricata's IP-only engine can take; it runs on a direction's first packet alone.
ADDRESS_ONLY = _names("detection_filter iprep tag threshold") | DESCRIPTIVE

# Keywords whose meaning does not change when a guard (a `tcp.hdr` match) is added to their rule.
GUARDABLE = ADDRESS_ONLY | CONDITIONS
