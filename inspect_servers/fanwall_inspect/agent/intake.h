/* Takes what the switch and the helpers send to a home, and finds its session. */
#ifndef FANWALL_INTAKE_H
#define FANWALL_INTAKE_H

#include "home.h"

/* Takes an INSPECT frame that names no helper. */
void intake_packet(struct home *home, const uint8_t *frame, size_t length);

/* Takes a RECORDS, FORWARD, DONE or ANSWER frame. */
void intake_message(struct home *home, const uint8_t *frame, size_t length);

#endif
