// Bodies that servers and the controller exchange through the switch, which never parses them.
// A frame is ethernet_h, shim_h, TYPE_MESSAGE, then the body of the shim's kind.

const bit<16> HEARTBEAT_INTERVAL_MS = 100;
const bit<8> MAX_WORKERS = 16;  // in one server

enum bit<8> spread_t {
    AUTO = 0,    // while home is falling behind
    ALWAYS = 1,  // every tail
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
    SURICATA_LOST = 11,     // it never came back, and Suricata logged no drop
    BAD_CHECKSUM = 12,
    MALFORMED = 13,
    OVERSIZE = 14,
    PROBE_MARK = 15,
    MONITORED = 16,         // a copy, for any cause above. The packet itself had left
    // Counted in `shed`
    SERVER_FULL = 17,       // no buffer
    SERVER_BEHIND = 18,     // its session's queue was too old
    SERVER_RESTART = 19,    // the home Suricata was down, or exited
    STALE = 20              // held when the controller gave the server up
}

// Why a session stays home.
enum bit<8> stay_t {
    NONE = 0,
    HEAD = 1,        // no tail has been found yet
    SPREADING = 2,   // it does not stay
    KEEPS_UP = 3,    // its home needs no help
    ALONE = 4,       // there is no other server or worker
    SPREAD_OFF = 5,
    RULE = 6,        // a rule or a setting forbids spreading
    PINNED = 7,      // in its head, or held by a rule with state
    PARSED = 8,      // UDP with a protocol that Suricata knows
    IRREGULAR = 9,   // TCP that the agent's shadow state cannot follow
    ENCRYPTED = 10,  // home releases it unread
    RELOADING = 11,
    BLOCKED = 12
}

// The first byte of a HEARTBEAT's body.
enum bit<8> topic_t {
    SERVER = 0,   // heartbeat_h
    SESSIONS = 1  // reports_h
}

// Counters count packets since the agent started. A cause_count_h for each cause_t follows.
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
    bit<64> late;      // sent there for want of a verdict
    bit<64> overruns;  // frames that the link's ring had no room for, and so never received
    bit<64> unsent;    // frames that the link would not take, released or not
}

header cause_count_h {
    bit<64> packets;
}

// This is followed by `count` of report_h.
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
    bit<8> term;     // changes each time the server is given up. It then discards all that it holds
}

enum bit<8> finding_t {
    CLEAN = 0,
    SUSPECT = 1,
    UNJUDGED = 2  // the helper is busy or reloading. Only this finding may overtake others
}

// The body of a VERDICT is this, then `count` of verdict_h in the order that the packets came.
// The shim's `helper` names the sender.
header verdicts_h {
    bit<64> digest;
    bit<16> count;
}

header verdict_h {
    bit<32> slot;
    bit<32> tag;
    bit<16> epoch;
    finding_t finding;
    bit<8> other_workers;  // in the helper. Verdicts keep their order within tag % workers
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
