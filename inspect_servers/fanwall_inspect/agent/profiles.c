#include "profiles.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static bool map_file(int directory, const uint8_t *hash, struct mapping *out)
{
    char name[sizeof FETCHED_PREFIX + 2 * (size_t)HASH_BYTES] = FETCHED_PREFIX;
    for (size_t i = 0; i < HASH_BYTES; i++)
        (void)snprintf(name + sizeof FETCHED_PREFIX - 1 + 2 * i, 3, "%02x", hash[i]);
    int file = openat(directory, name, O_RDONLY | O_CLOEXEC);
    struct stat status;
    if (file < 0)
        return false;
    bool is_mapped = fstat(file, &status) == 0;
    if (is_mapped && status.st_size > 0) {
        /* Populated, so that no packet waits for the disk. */
        size_t length = (size_t)status.st_size;
        void *bytes = mmap(NULL, length, PROT_READ, MAP_SHARED | MAP_POPULATE, file, 0);
        is_mapped = bytes != MAP_FAILED;
        if (is_mapped)
            *out = (struct mapping){bytes, length};
    }
    close(file);
    return is_mapped;
}

static void unmap(struct mapping mapping)
{
    if (mapping.length > 0)
        munmap((void *)mapping.bytes, mapping.length);
}

static const uint8_t *term_at(const struct profile *profile, size_t index)
{
    return profile->terms + index * TERM_BYTES;
}

static bool is_list(const uint8_t *term)
{
    return term_kind(term) == TERM_KIND_BLOCK_LIST || term_kind(term) == TERM_KIND_ALLOW_LIST;
}

/* Its lists are its first terms. */
static bool open_lists(struct profile *profile, int directory)
{
    uint32_t count = 0;
    while (count < profile->term_count && is_list(term_at(profile, count)))
        count++;
    profile->has_exceptions = count < profile->term_count;
    profile->lists = calloc(count + 1, sizeof *profile->lists);
    for (; profile->lists && profile->list_count < count; profile->list_count++) {
        const uint8_t *term = term_at(profile, profile->list_count);
        struct domain_list *list = &profile->lists[profile->list_count];
        list->allows = term_kind(term) == TERM_KIND_ALLOW_LIST;
        profile->has_allow_list |= list->allows;
        if (!map_file(directory, term + TERM_VALUE_AT, &list->lines))
            return false;
    }
    return profile->lists != NULL;
}

static bool read_table(struct profiles *profiles, int directory)
{
    const uint8_t *at = (const uint8_t *)profiles->table.bytes;
    for (size_t left = profiles->table.length; left > 0;) {
        if (left < PROFILE_BYTES || profile_terms(at) > (left - PROFILE_BYTES) / TERM_BYTES ||
            profile_id(at) >= PROFILE_IDS || profiles->by_id[profile_id(at)].is_defined) {
            errno = EBADMSG;
            return false;
        }
        struct profile *profile = &profiles->by_id[profile_id(at)];
        *profile = (struct profile){
            .applications = profile_applications(at),
            .terms = at + PROFILE_BYTES,
            .term_count = profile_terms(at),
            .drop_severity = profile_drop_severity(at),
            .alert_only = profile_alert_only(at),
            .is_defined = true,
        };
        if (!open_lists(profile, directory))
            return false;
        size_t length = PROFILE_BYTES + (size_t)profile->term_count * TERM_BYTES;
        at += length;
        left -= length;
    }
    return true;
}

struct profiles *profiles_open(int directory, const uint8_t *hash)
{
    struct profiles *profiles = calloc(1, sizeof *profiles);
    if (profiles && map_file(directory, hash, &profiles->table) && read_table(profiles, directory))
        return profiles;
    int cause = errno;
    profiles_close(profiles);
    errno = cause;
    return NULL;
}

void profiles_close(struct profiles *profiles)
{
    if (!profiles)
        return;
    for (struct profile *each = profiles->by_id; each < profiles->by_id + PROFILE_IDS; each++) {
        for (size_t i = 0; i < each->list_count; i++)
            unmap(each->lists[i].lines);
        free(each->lists);
    }
    unmap(profiles->table);
    free(profiles);
}

const struct profile *profiles_find(const struct profiles *profiles, uint8_t id)
{
    static const struct profile none = {.applications = UINT64_MAX};
    if (id == 0)
        return &none;
    return profiles && id < PROFILE_IDS && profiles->by_id[id].is_defined ? &profiles->by_id[id]
                                                                          : NULL;
}

/* A binary search among lines. Both bounds stay at the start of a line. */
static bool has_line(struct mapping lines, const char *text)
{
    size_t length = strlen(text);
    for (size_t low = 0, high = lines.length; low < high;) {
        size_t start = low + (high - low) / 2;
        while (start > low && lines.bytes[start - 1] != '\n')
            start--;
        const char *line = lines.bytes + start;
        const char *end = memchr(line, '\n', high - start);
        size_t line_length = end ? (size_t)(end - line) : high - start;
        int order = memcmp(text, line, smaller(length, line_length));
        if (order == 0 && length == line_length)
            return true;
        if (order < 0 || (order == 0 && length < line_length))
            high = start;
        else
            low = start + line_length + 1;
    }
    return false;
}

static bool has_domain_of(struct mapping lines, const char *name)
{
    while (!has_line(lines, name)) {
        name = strchr(name, '.');
        if (!name++)
            return false;
    }
    return true;
}

bool profile_refuses_name(const struct profile *profile, const char *name)
{
    bool is_allowed = !profile->has_allow_list;
    for (size_t i = 0; i < profile->list_count; i++) {
        if (!has_domain_of(profile->lists[i].lines, name))
            continue;
        if (!profile->lists[i].allows)
            return true;
        is_allowed = true;
    }
    return !is_allowed;
}

static bool in_range(const uint8_t *term, const struct tuple *tuple)
{
    const uint8_t *first = term + TERM_VALUE_AT;
    if (tuple->version != (term_kind(term) == TERM_KIND_RANGE4 ? 4 : 6))
        return false;
    size_t length = tuple->version == 4 ? IPV4_ADDRESS_BYTES : IPV6_ADDRESS_BYTES;
    for (size_t end = 0; end < 2; end++)
        if (memcmp(tuple->address[end], first, length) >= 0 &&
            memcmp(tuple->address[end], first + IPV6_ADDRESS_BYTES, length) <= 0)
            return true;
    return false;
}

static bool is_excepted(const struct profile *profile, const struct tuple *tuple, uint32_t sid)
{
    for (size_t i = profile->list_count; i < profile->term_count;) {
        enum { BY_SID, BY_ADDRESS };
        bool narrowed[2] = {false, false};
        bool matched[2] = {false, false};
        while (++i < profile->term_count && term_kind(term_at(profile, i)) != TERM_KIND_EXCEPTION) {
            const uint8_t *term = term_at(profile, i);
            size_t way = term_kind(term) == TERM_KIND_SID ? BY_SID : BY_ADDRESS;
            narrowed[way] = true;
            matched[way] |= way == BY_SID ? load_bytes(term + TERM_VALUE_AT, sizeof sid) == sid
                                          : in_range(term, tuple);
        }
        if (matched[BY_SID] == narrowed[BY_SID] && matched[BY_ADDRESS] == narrowed[BY_ADDRESS])
            return true;
    }
    return false;
}

bool profile_drops(const struct profile *profile, const struct tuple *tuple, struct alert alert)
{
    bool is_severe = alert.severity > 0 && alert.severity <= profile->drop_severity;
    return (alert.drops || is_severe) && !profile->alert_only &&
           !is_excepted(profile, tuple, alert.signature);
}
