/* Sessions' applications and domains, and their profiles' refusals, queued for the controller. */
#ifndef FANWALL_NAMES_H
#define FANWALL_NAMES_H

#include "server.h"

enum { NAME_QUEUE_BYTES = 1 << 17 };

struct names {
    size_t length;
    uint8_t queue[NAME_QUEUE_BYTES];
};

/* Queues a name_h, whose length it fills in, and its domain. Counts it if there is no room. */
void names_add(struct names *names, struct server *server, uint8_t *header, const char *domain);

/* Sends the oldest, in at most that many frames. */
void names_send(struct names *names, struct server *server, unsigned frames);

#endif
