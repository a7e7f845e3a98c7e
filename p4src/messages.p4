// Bodies that servers and the controller exchange through the switch, which never parses them.
// A frame is ethernet_h, shim_h, TYPE_MESSAGE, then the body of the shim's kind.

const bit<16> HEARTBEAT_INTERVAL_MS = 100;
const bit<8> MAX_WORKERS = 16;  // in one server

// When a home shares a session's packets with helpers.
enum bit<8> spread_t {
    AUTO = 0,    // only while the home is falling behind
    ALWAYS = 1,  // as soon as the session reaches its tail
    NEVER = 2
}

// Which sessions must share a home, because the rules keep state across them.
enum bit<8> affinity_t {
    PAIR = 0,    // those between the same two addresses
    CLIENT = 1,  // those from one address
    ALL = 2
}

// Why a home did not release a packet.
enum bit<8> cause_t {
    NONE = 0,
    // Counted in `dropped`
    SIGNATURE = 1,
    BLOCKED_EARLIER = 2,    // its session was dropped, here or at an earlier home
    PARSER_ERROR = 3,
    FLOW_MEMCAP = 4,
    STREAM_MEMCAP = 5,
    REASSEMBLY_MEMCAP = 6,
    DEFRAG_MEMCAP = 7,
    STREAM_ERROR = 8,
    FORGOTTEN = 9,          // Suricata had lost the flow, and it could not be adopted again
    SURICATA_OTHER = 10,    // a reason that the agent does not know
    SURICATA_LOST = 11,     // the packet never came back from Suricata, which logged no drop
    BAD_CHECKSUM = 12,
    MALFORMED = 13,
    OVERSIZE = 14,
    PROBE_MARK = 15,        // the packet bears the secret that marks the agent's own probes
    APPLICATION = 16,       // its profile does not permit the protocol
    DOMAIN = 17,            // nor the name
    NO_NAME = 18,           // its profile needs a name, and Suricata saw none
    NO_PROFILE = 19,        // the server does not have the profile that the packet names
    MONITORED = 20,         // a monitored copy, for any cause above; the original had already left
    // Counted in `shed`
    SERVER_FULL = 21,       // no packet buffer was free
    SERVER_BEHIND = 22,     // its session's queue had waited too long
    SERVER_RESTART = 23,    // the home Suricata was down, or exited
    STALE = 24,             // still waiting when the server was declared dead or its session ended
    HELPER_LOST = 25        // the helper that held it has failed
}

// Why a session's packets are all inspected at its home, and not spread to helpers.
enum bit<8> stay_t {
    NONE = 0,
    HEAD = 1,        // no tail has been found yet
    SPREADING = 2,   // no reason: the session is being spread
    KEEPS_UP = 3,    // its home needs no help
    ALONE = 4,       // there is no other server or worker
    SPREAD_OFF = 5,  // the spread mode is NEVER
    RULE = 6,        // a rule or a setting forbids spreading
    PINNED = 7,      // it is still in its head, or a rule with state needs all its packets
    PARSED = 8,      // UDP with a protocol that Suricata knows
    IRREGULAR = 9,   // TCP that the agent's shadow state cannot follow
    ENCRYPTED = 10,  // it needs no inspection, and its home keeps up with releasing it
    RELOADING = 11,
    BLOCKED = 12,
    SUSPECTS = 13    // the prefilter suspects too many of its packets
}

// The first byte of a HEARTBEAT's body.
enum bit<8> topic_t {
    SERVER = 0,    // heartbeat_h
    SESSIONS = 1,  // reports_h
    NAMES = 2      // reports_h
}

// What a session speaks, as Suricata detects it. NONE: it is too early to say.
enum bit<8> application_t {
    NONE = 0,
    UNKNOWN = 1,
    HTTP = 2,
    TLS = 3,
    QUIC = 4,
    DNS = 5,
    SSH = 6,
    SMTP = 7,
    FTP = 8,
    IMAP = 9,
    POP3 = 10,
    TELNET = 11,
    RFB = 12,
    BITTORRENT_DHT = 13,
    DCERPC = 14,
    DHCP = 15,
    DNP3 = 16,
    ENIP = 17,
    IKE = 18,
    KERBEROS = 19,
    LDAP = 20,
    MODBUS = 21,
    MQTT = 22,
    NFS = 23,
    NTP = 24,
    PGSQL = 25,
    RDP = 26,
    SIP = 27,
    SMB = 28,
    SNMP = 29,
    TFTP = 30
}

// A server's state, and its packet counts since the agent started. One cause_count_h follows for
// each cause_t.
header heartbeat_h {
    topic_t topic;
    bit<64> digest;    // of the rules and variables in force; 0 during a reload
    bit<32> boot;      // changes whenever the server forgets its sessions
    bit<32> capacity;  // packets a second that it could carry as a helper; 0 until measured
    bit<8> server;     // its id from the last roster; 0 if it has none, or is stopping
    bit<8> ready;      // 1: its Suricata answers, and it can be a home
    affinity_t affinity;
    bit<8> term;       // from the last roster
    bit<8> helper_term;  // from the last roster
    bit<8> stalled;    // 1: one of its workers has fallen silent, so it must be fenced
    bit<32> held;      // packets whose home it is that are now waiting, here or at a helper
    bit<64> received;  // as home; equals released + dropped + shed + held
    bit<64> released;
    bit<64> dropped;   // by Suricata's decision, or as unfit to inspect
    bit<64> shed;      // for lack of room or time
    bit<64> inspected; // judged by the home Suricata
    bit<64> spread;    // data that skipped the home Suricata by way of a helper
    bit<64> helped;    // judged as a helper
    bit<64> adopted;   // sessions taken over midstream, without their old home's memory
    bit<64> suspect;   // sent to the home Suricata by a prefilter's verdict
    bit<64> late;      // sent to the home Suricata because no prefilter judged it
    bit<64> offloaded; // of `released`, those that another server held and sent
    bit<64> carried;   // received as a helper
    bit<64> carrying;  // of those, the ones that it still holds
    bit<64> abandoned; // of those, the ones that it discarded because no home wanted them
    bit<64> overruns;  // frames that the link's ring had no room for, and so never received
    bit<64> unsent;    // frames of any kind that the link refused to send
    bit<64> cleared;   // data that skipped the home Suricata by a prefilter's verdict
    bit<64> names_lost;  // name_h reports that found no room in their queue
    bit<64> challenged;  // SYNs answered with a cookie
    bit<64> proofs;      // RSTs that bore the right cookie
    bit<64> bad_proofs;  // other RSTs
    bit<64> vouched;     // SYNs returned as PROVEN
    bit<64> unfit;       // CHALLENGEs that must not be answered, as for a wrong checksum
    bit<64> unanswered;  // CHALLENGEs that their ring had no room for
}

header cause_count_h {
    bit<64> packets;
}

// The start of a SESSIONS or NAMES heartbeat. `count` report_h or name_h headers follow.
header reports_h {
    topic_t topic;
    bit<8> count;
}

// What has happened to a session since its last report: drops of one cause, or a new `stay`.
header report_h {
    bit<32> slot;
    bit<16> epoch;
    cause_t cause;
    stay_t stay;
    bit<32> packets;    // 0 if Suricata made the drop on one of the agent's probes
    bit<32> signature;  // the sid of the rule that made the drop, or 0
    bit<8> reset;       // 1: the agent answered with a reset to both ends
}

// A session's application and first domain, or what its profile has just refused.
header name_h {
    bit<32> slot;
    bit<16> epoch;
    application_t application;
    cause_t refusal;
    bit<8> profile;
    bit<8> length;  // of the domain, which follows
}

// The controller's answer to a heartbeat whose `server` or either term is wrong. It is also sent
// every second. The shim's `home` is the server's id.
header roster_h {
    bit<8> helpers;  // servers that now take a share of spread packets, this one included
    spread_t spread;
    bit<8> term;     // changes when the server is declared dead, so that it discards its queues
    bit<8> helper_term;  // changes when it is fenced as a helper, so that it discards its stripes
    bit<32> trusted;     // bit id - 1 for each helper that is not fenced, and so may hold packets
}

// The messages between servers follow. Each is about the session in its shim's `slot` and `epoch`.
// In those to a helper, the shim's `tag` is in the stripe concerned, and so picks the worker.

// What a prefilter made of a packet.
enum bit<8> verdict_t {
    NONE = 0,     // it was not asked, as for an empty ACK or an encrypted session
    CLEAN = 1,
    SUSPECT = 2,
    UNJUDGED = 3  // the helper had no room or time for it, or was reloading
}

// RECORDS describes packets that the helper holds. `count` record_h headers follow. The shim's
// `tag` is that of the first, and its `session_flags` are those that the switch put on the latest.
header records_h {
    bit<64> digest;  // of the rules that gave the verdicts
    bit<128> client;
    bit<128> server;
    bit<16> client_port;
    bit<16> server_port;
    bit<8> version;
    bit<8> protocol;
    bit<32> vlan;    // the ids of the packets' tags
    bit<16> age;     // milliseconds for which the helper has held the first
    bit<8> reminder; // 1: a repetition that the home did not ask for
    bit<8> count;
}

// What the home's TCP shadow state needs of one packet. Of UDP it has only the length.
header record_h {
    bit<32> seq;
    bit<32> ack;
    bit<32> timestamp;
    bit<16> length;
    bit<16> window;
    bit<8> place;  // in the stripe: the tag's low bits
    bit<5> pad;
    bit<1> clean;
    bit<1> has_timestamp;
    bit<1> reply;
}

// FORWARD hands a packet to its home, under the packet's own shim. The packet follows this header,
// from its VLAN tag or type on. It is missing if it was recalled and the helper does not have it.
header forward_h {
    verdict_t verdict;
    bit<8> recalled;
}

// ORDER settles a run: the packets of one stripe, at one helper, from the shim's `tag` to `last`.
// The helper acts when the run's turn has come. It then passes the turn on, by a GO to the next
// run's helper or a DONE to the home.
header order_h {
    bit<64> release;  // a bit for each place in the stripe. The run's other packets are dropped
    bit<32> last;
    bit<32> next_tag;
    bit<8> next_helper;  // 0: the home
    bit<8> go;           // 1: the turn has come, so no GO will
    bit<8> repeat;       // 1: the home wants a DONE even if there is a next helper
}

// GO and DONE say that every packet before the shim's `tag` has left, or never will.
header go_h {
    bit<8> home;
}

// RECALL asks for a FORWARD of each of these packets.
header recall_h {
    bit<64> places;
}

// ASK is about a gap in the tags, from `first` up to but not including the shim's `tag`. Every
// worker repeats its records in the gap or, if it holds none, sends an ANSWER with the same `tag`.
header ask_h {
    bit<32> first;
    bit<8> sync;  // 1: from a new home. Discard what is before the gap's end, and cancel all orders
}

header answer_h {
    bit<8> sync;
    bit<8> worker;
    bit<8> workers;
}

// One part of a batch, compressed with zlib and repeated until it is acknowledged. ALERTS carries
// a server's lines of JSON, which a RECEIPT acknowledges. SITE carries the controller's description
// of the site, which the server's next report acknowledges.
header alerts_h {
    bit<64> batch;  // counts up from a random start
    bit<16> part;
    bit<16> parts;
    bit<16> length;  // of the bytes that follow
}

// In place of alerts_h, for a compressed file that the site names. In ALERTS a server asks for
// `size` bytes from `offset`, in pieces of at most `length`. Each SITE in answer is one piece.
header piece_h {
    bit<64> file;    // the start of the SHA-256 of its contents
    bit<32> zero;    // where alerts_h counts its parts
    bit<16> length;  // of the bytes that follow
    bit<32> offset;
    bit<32> size;    // of the whole compressed file
}

header receipt_h {
    bit<64> batch;
}

// The controller compiles the profiles to a file, which agents map. It has a profile_h for each,
// followed by that profile's terms.
header profile_h {
    bit<64> applications;  // a bit for each application_t that is permitted
    bit<32> terms;
    bit<8> id;
    bit<8> alert_only;
    bit<8> drop_severity;  // 0 for none
}

enum bit<8> term_kind_t {
    // The value is the SHA-256 of a file of domains, one a line, sorted by their bytes.
    BLOCK_LIST = 1,
    ALLOW_LIST = 2,
    EXCEPTION = 3,  // the terms up to the next one narrow it
    SID = 4,        // in the value's first 32 bits
    RANGE4 = 5,     // each half of the value starts with an address: the first, then the last
    RANGE6 = 6
}

header term_h {
    term_kind_t kind;
    bit<256> value;
}
