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
#ifndef PREFIXES4
#define PREFIXES4 12288
#endif
#ifndef PREFIXES6
#define PREFIXES6 1024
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

// Room for 65,536 static routes, the connected networks and the addresses that are never routed.
#ifndef ROUTES4
#define ROUTES4 69632
#endif
#ifndef ROUTES6
#define ROUTES6 69632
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
#define OUTCOMES 4096         // a counter for each of 64 reasons in each of 64 zones
#ifndef SESSION_ROUTES
#define SESSION_ROUTES FLOWS
#endif
