/* SYN cookies: has the sender of a SYN prove its address, and keeps nothing until it has.
 *
 * The answer to a SYN is a SYN-ACK with a wrong acknowledgement, which holds the cookie. TCP makes
 * the real owner of the address send that number back in an RST, and then repeat its SYN. */
#ifndef FANWALL_COOKIES_H
#define FANWALL_COOKIES_H

#include "proven.h"
#include "siphash.h"

#define KEY_LIFETIME (60 * SECOND)
#define KEY_OVERLAP (5 * SECOND) /* for which the previous key's cookies still hold */

struct cookies {
    struct server *server;
    struct siphash_key key, previous_key;
    uint64_t key_changed;
    struct siphash_key source_key; /* for the table, whose proofs outlast a change of `key` */
    struct proven proven;
};

/* `cookies` must be all zeros. */
void cookies_open(struct cookies *cookies, struct server *server);

/* Changes the key when that is due. */
void cookies_tick(struct cookies *cookies);

/* Takes a CHALLENGE, of at least MESSAGE_AT bytes. Sends at most one frame, and no longer one. */
void cookies_take(struct cookies *cookies, const uint8_t *frame, size_t length);

#endif
