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
    MONITORED = 16,         // a monitored copy, for any cause above; the original had already left
    // Counted in `shed`
    SERVER_FULL = 17,       // no packet buffer was free
    SERVER_BEHIND = 18,     // its session's queue had waited too long
    SERVER_RESTART = 19,    // the home Suricata was down, or exited
    STALE = 20              // still waiting when the controller declared the server dead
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
    ENCRYPTED = 10,  // its home releases the packets without inspecting them
    RELOADING = 11,
    BLOCKED = 12
}

// The first byte of a HEARTBEAT's body.
enum bit<8> topic_t {
    SERVER = 0,   // heartbeat_h
    SESSIONS = 1  // reports_h
}

// A server's state, and its packet counts since the agent started. One cause_count_h follows for
// each cause_t.
header heartbeat_h {
    topic_t topic;
    bit<64> digest;    // of the rules and variables in force; 0 during a reload
    bit<32> boot;      // changes whenever the server forgets its sessions
    bit<32> capacity;  // packets a second that it could judge as a helper; 0 until measured
    bit<8> server;     // its id from the last roster, or 0
    bit<8> ready;      // 1: its Suricatas answer, and it can be a home
    affinity_t affinity;
    bit<8> term;       // from the last roster
    bit<32> held;      // packets now waiting in it, as their home
    bit<64> received;  // as home; equals released + dropped + shed + held
    bit<64> released;
    bit<64> dropped;   // by Suricata's decision, or as unfit to inspect
    bit<64> shed;      // for lack of room or time
    bit<64> inspected; // judged by the home Suricata
    bit<64> spread;    // released on a helper's clean verdict
    bit<64> helped;    // judged as a helper
    bit<64> adopted;   // sessions taken over midstream, without their old home's memory
    bit<64> suspect;   // sent to the home Suricata by a helper's verdict
    bit<64> late;      // sent to the home Suricata because no verdict came in time
    bit<64> overruns;  // frames that the link's ring had no room for, and so never received
    bit<64> unsent;    // frames of any kind that the link refused to send
}

header cause_count_h {
    bit<64> packets;
}

// The start of a SESSIONS heartbeat. `count` report_h headers follow.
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

// The controller's answer to a heartbeat whose `server` or `term` is wrong, repeated every second.
// The shim's `home` is the server's id.
header roster_h {
    bit<8> helpers;  // servers that now take a share of spread packets, this one included
    spread_t spread;
    bit<8> term;     // changes when the server is declared dead, so that it discards its queues
}

// A helper's verdict on one packet.
enum bit<8> verdict_t {
    CLEAN = 0,
    SUSPECT = 1,
    UNJUDGED = 2  // the helper is busy or reloading. Only this verdict may arrive out of order
}

// The start of a VERDICT's body. `count` verdict_h headers follow, in the order of their packets.
// The shim's `helper` names the sender.
header verdicts_h {
    bit<64> digest;
    bit<16> count;
}

header verdict_h {
    bit<32> slot;
    bit<32> tag;
    bit<16> epoch;
    verdict_t result;
    bit<8> other_workers;  // the helper's workers less one. Each worker's verdicts are in order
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

header receipt_h {
    bit<64> batch;
}
