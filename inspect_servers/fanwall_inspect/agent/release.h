/* Settles the fate of a session's judged packets, and keeps its flags in the switch current. */
#ifndef FANWALL_RELEASE_H
#define FANWALL_RELEASE_H

#include "home.h"

void release_packets(struct home *home, struct session *session);

#endif
