// Table sizes. The build profiles in fanwall.p4c override some of them with -D.
#pragma once

#ifndef SLOT_BITS
#define SLOT_BITS 16
#endif
#ifndef SESSIONS6
#define SESSIONS6 8192
#endif
// The policy tables hold two policies, because a commit writes the new one beside the old.
#ifndef RULE_ENTRIES
#define RULE_ENTRIES 6144
#endif
// Each route may take a prefix too, for the zone that it leads to.
#ifndef PREFIXES4
#define PREFIXES4 278528
#endif
#ifndef PREFIXES6
#define PREFIXES6 278528
#endif
#ifndef SERVICE_ENTRIES
#define SERVICE_ENTRIES 5120
#endif
#ifndef BLOCKS4
#define BLOCKS4 4096
#endif
#ifndef BLOCKS6
#define BLOCKS6 512
#endif
#ifndef FORWARD_ENTRIES
#define FORWARD_ENTRIES 1024
#endif
#ifndef RULE_COUNTERS
#define RULE_COUNTERS 8192
#endif

// Room for 131,072 routes, the connected networks and the addresses that are never routed.
#ifndef ROUTES4
#define ROUTES4 139264
#endif
#ifndef ROUTES6
#define ROUTES6 139264
#endif
#ifndef INTERFACE_ENTRIES
#define INTERFACE_ENTRIES 2048
#endif
#ifndef MTU_ENTRIES
#define MTU_ENTRIES 1024
#endif

#ifndef SESSIONS
#define SESSIONS (1 << SLOT_BITS)
#endif
#define FLOWS (2 * SESSIONS)  // a flow is one direction of a session
#define FLOODS 512
#define OUTCOMES 4096         // a counter for each of 64 reasons in each of 64 zones
#ifndef SESSION_ROUTES
#define SESSION_ROUTES FLOWS
#endif
