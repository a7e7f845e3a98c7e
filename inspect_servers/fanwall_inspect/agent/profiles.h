/* The policy's profiles, as the controller compiled them; see profile_h in messages.p4. */
#ifndef FANWALL_PROFILES_H
#define FANWALL_PROFILES_H

#include "packet.h"
#include "sighting.h"

enum { HASH_BYTES = 32, PROFILE_IDS = 64 };

struct mapping {
    const char *bytes;
    size_t length;
};

struct domain_list {
    struct mapping lines;
    bool allows;
};

struct profile {
    uint64_t applications;
    const uint8_t *terms;
    uint32_t term_count;
    uint32_t list_count;
    struct domain_list *lists;
    uint8_t drop_severity;
    bool is_defined;
    bool alert_only;
    bool has_allow_list;
    bool has_exceptions;
};

struct profiles {
    struct mapping table;
    struct profile by_id[PROFILE_IDS];
};

/* Maps the table with this hash, and its lists, from a directory. Returns NULL with errno set. */
struct profiles *profiles_open(int directory, const uint8_t *hash);
void profiles_close(struct profiles *profiles);

/* Id 0 is a profile that changes nothing. Returns NULL if there is no such profile. */
const struct profile *profiles_find(const struct profiles *profiles, uint8_t id);

static inline bool profile_permits(const struct profile *profile, enum application application)
{
    return profile->applications >> application & 1;
}

/* Whether it refuses anything by application or name. */
static inline bool profile_screens(const struct profile *profile)
{
    return profile->list_count > 0 || profile->applications != UINT64_MAX;
}

bool profile_refuses_name(const struct profile *profile, const char *name);

/* Whether a session with this profile and these addresses loses a packet to that signature. */
bool profile_drops(const struct profile *profile, const struct tuple *tuple, struct alert alert);

#endif
