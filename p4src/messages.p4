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

// Counters count packets since the agent started.
header heartbeat_h {
    bit<64> digest;    // of the rules and variables in force; 0 during a reload
    bit<32> boot;      // changes whenever the server forgets its sessions
    bit<32> capacity;  // packets a second that it could judge as a helper; 0 until measured
    bit<8> server;     // its id from the last roster, or 0
    bit<8> ready;      // 1: its Suricatas answer, and it can be a home
    affinity_t affinity;
    bit<8> pad;
    bit<32> held;      // packets now waiting in it, as their home
    bit<64> received;  // as home; equals released + dropped + shed + held
    bit<64> released;
    bit<64> dropped;   // by Suricata's decision, or as unfit to inspect
    bit<64> shed;      // for lack of room
    bit<64> inspected; // judged by the home Suricata
    bit<64> spread;    // released on a helper's clean verdict
    bit<64> helped;    // judged as a helper
    bit<64> adopted;   // sessions taken over midstream, without their old home's memory
    bit<64> suspect;   // sent to the home Suricata by a helper's verdict
    bit<64> late;      // sent there for want of a verdict
}

// The controller's answer to a heartbeat whose `server` is wrong, repeated every second.
// The shim's `home` is the server's id.
header roster_h {
    bit<8> helpers;  // servers that now take a share of spread packets, this one included
    spread_t spread;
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

// One part of a batch of a server's alerts: lines of EVE JSON, compressed with zlib. The server
// repeats a batch until it has the receipt, and only then sends the next.
header alerts_h {
    bit<64> batch;  // counts up from a random start
    bit<16> part;
    bit<16> parts;
    bit<16> length;  // of the bytes that follow
}

header receipt_h {
    bit<64> batch;
}
