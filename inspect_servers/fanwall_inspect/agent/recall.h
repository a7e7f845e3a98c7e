/* Fetches packets from their helpers, when the home Suricata must see them after all. */
#ifndef FANWALL_RECALL_H
#define FANWALL_RECALL_H

#include "home.h"

/* Gathers the packets of one stripe and helper into one message. It starts zeroed. */
struct recall {
    struct session *session;
    uint32_t tag;
    uint8_t helper;
    uint64_t places;
};

void recall_add(struct home *home, struct recall *recall, struct held *held);
void recall_send(struct home *home, struct recall *recall);

/* Repeats the recalls that hold the session up, or gives those packets up with their helper. */
void recall_chase(struct home *home, struct session *session);

#endif
