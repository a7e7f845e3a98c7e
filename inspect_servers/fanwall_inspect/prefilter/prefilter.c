/* Finds the rules that a packet could match, by its ports and by Hyperscan, and tries each. */
#include "prefilter.h"

#include <hs/hs.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "chain.h"

struct prefilter {
    const struct program *program;
    hs_database_t **databases; /* by scanner; each is loaded when first needed */
    hs_scratch_t *scratch;
    struct regexes *regexes;
    struct suspicion suspicion;
};

/* A packet's ends, in the form of a set's keys. */
struct keys {
    uint8_t port[2][PORT_KEY_BYTES];
    uint8_t address[2][ADDRESS_KEY_BYTES];
};

struct scan {
    struct prefilter *prefilter;
    struct keys keys;
    struct subject subject;
    const struct span *triggers; /* of the scanner that is running */
    /* Neighbouring rules mostly share a header, so the last answer is kept. */
    uint32_t ends;
    bool ends_match;
};

struct prefilter *prefilter_open(int file, uint64_t digest)
{
    struct stat status;
    if (fstat(file, &status) != 0 || (size_t)status.st_size < sizeof(struct program))
        return NULL;
    const struct program *program = mmap(NULL, status.st_size, PROT_READ, MAP_SHARED, file, 0);
    if (program == MAP_FAILED)
        return NULL;
    bool is_right = program->digest == digest && program->bytes == (uint64_t)status.st_size;
    struct prefilter *prefilter = is_right ? calloc(1, sizeof *prefilter) : NULL;
    if (!prefilter) {
        munmap((void *)program, status.st_size);
        return NULL;
    }
    prefilter->program = program;
    prefilter->databases = (hs_database_t **)calloc(program->scanners + 1, sizeof(void *));
    prefilter->regexes = regexes_open(program->regexes);
    if (prefilter->databases && prefilter->regexes)
        return prefilter;
    prefilter_close(prefilter);
    return NULL;
}

void prefilter_close(struct prefilter *prefilter)
{
    if (!prefilter)
        return;
    for (uint32_t i = 0; prefilter->databases && i < prefilter->program->scanners; i++)
        hs_free_database(prefilter->databases[i]);
    free((void *)prefilter->databases);
    hs_free_scratch(prefilter->scratch);
    regexes_close(prefilter->regexes);
    munmap((void *)prefilter->program, prefilter->program->bytes);
    free(prefilter);
}

static struct keys keys_of(const struct tuple *tuple, int first)
{
    struct keys keys = {0};
    for (int end = 0; end < 2; end++) {
        store_bytes(keys.port[end], PORT_KEY_BYTES, tuple->port[end ^ first]);
        keys.address[end][0] = tuple->version;
        memcpy(keys.address[end] + 1, tuple->address[end ^ first], IPV6_ADDRESS_BYTES);
    }
    return keys;
}

/* How many of the sorted keys are no greater than this one. */
FOLDED uint32_t rank(const struct program *program, struct span set, const uint8_t *key,
                     unsigned width)
{
    const uint8_t *members = program_at(program, set.at);
    unsigned lead = (unsigned)smaller(width, sizeof(uint32_t));
    uint64_t wanted = load_bytes(key, lead);
    uint32_t low = 0;
    for (uint32_t high = set.count; low < high;) {
        uint32_t middle = (low + high) / 2;
        const uint8_t *member = members + (size_t)middle * width;
        uint64_t found = load_bytes(member, lead);
        if (found == wanted ? memcmp(member, key, width) <= 0 : found < wanted)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool ends_match(const struct program *program, const struct ends *ends,
                       const struct keys *keys)
{
    for (int end = 0; end < 2; end++)
        if (rank(program, ends->ports[end], keys->port[end], PORT_KEY_BYTES) % 2 == 0 ||
            rank(program, ends->addresses[end], keys->address[end], ADDRESS_KEY_BYTES) % 2 == 0)
            return false;
    return true;
}

static bool could_match(struct scan *scan, const struct rule *rule, uint64_t trigger_end)
{
    const struct program *program = scan->subject.program;
    if (trigger_end > rule->trigger_end || scan->subject.length < rule->shortest ||
        scan->subject.length > rule->longest)
        return false;
    if (rule->ends != scan->ends) {
        scan->ends = rule->ends;
        scan->ends_match = ends_match(program, program_at(program, rule->ends), &scan->keys);
    }
    return scan->ends_match && chain_could_match(&scan->subject, rule);
}

/* Hyperscan calls this at a trigger's first place in the payload, and stops unless it returns 0. */
static int take_trigger(unsigned trigger, unsigned long long start, unsigned long long end,
                        unsigned flags, void *context)
{
    (void)start, (void)flags;
    struct scan *scan = context;
    const struct rule *rules = program_at(scan->subject.program, scan->triggers[trigger].at);
    for (uint32_t i = 0; i < scan->triggers[trigger].count; i++) {
        if (could_match(scan, &rules[i], end)) {
            scan->prefilter->suspicion = (struct suspicion){rules[i].number, scan->subject.gave_up};
            return 1;
        }
    }
    return 0;
}

static const hs_database_t *database_of(struct prefilter *prefilter, const struct scanner *scanner)
{
    hs_database_t **database = &prefilter->databases[scanner->number];
    if (!*database &&
        hs_deserialize_database(program_at(prefilter->program, scanner->database.at),
                                scanner->database.count, database) == HS_SUCCESS)
        hs_alloc_scratch(*database, &prefilter->scratch); /* hs_scan fails if this did */
    return *database;
}

static bool scanners_clear(struct scan *scan, struct span scanners)
{
    struct prefilter *prefilter = scan->prefilter;
    const struct scanner *scanner = program_at(prefilter->program, scanners.at);
    for (uint32_t i = 0; i < scanners.count; i++, scanner++) {
        scan->triggers = program_at(prefilter->program, scanner->triggers.at);
        if (scanner->database.count == 0) {
            if (take_trigger(0, 0, 0, 0, scan))
                return false;
            continue;
        }
        const hs_database_t *database = database_of(prefilter, scanner);
        unsigned length = (unsigned)smaller(scan->subject.length, scanner->reach);
        if (hs_scan(database, (const char *)scan->subject.bytes, length, 0, prefilter->scratch,
                    take_trigger, scan) != HS_SUCCESS)
            return false;
    }
    return true;
}

static const struct transport *transport_of(const struct program *program,
                                            const struct tuple *tuple)
{
    return tuple->protocol == PROTOCOL_TCP ? &program->tcp : &program->udp;
}

bool prefilter_clears(struct prefilter *prefilter, const struct tuple *tuple,
                      const uint8_t *payload, size_t length)
{
    const struct program *program = prefilter->program;
    const struct transport *transport = transport_of(program, tuple);
    struct scan scan = {.prefilter = prefilter, .keys = keys_of(tuple, 0)};
    scan.subject = chain_subject(program, prefilter->regexes, payload, length);
    prefilter->suspicion = (struct suspicion){UINT32_MAX, true};
    for (int end = 0; end < 2; end++) {
        const struct port_map *map = &transport->by_port[end];
        const struct span *scanners = program_at(program, map->scanners.at);
        uint32_t index = rank(program, map->starts, scan.keys.port[end], PORT_KEY_BYTES);
        if (!scanners_clear(&scan, scanners[index]))
            return false;
    }
    return scanners_clear(&scan, transport->scanners);
}

struct suspicion prefilter_suspicion(const struct prefilter *prefilter)
{
    return prefilter->suspicion;
}

static bool any_header_matches(const struct program *program, struct span headers,
                               const struct tuple *tuple)
{
    const struct ends *ends = program_at(program, headers.at);
    struct keys forth = keys_of(tuple, 0);
    struct keys back = keys_of(tuple, 1);
    for (uint32_t i = 0; i < headers.count; i++)
        if (ends_match(program, &ends[i], &forth) || ends_match(program, &ends[i], &back))
            return true;
    return false;
}

bool prefilter_keeps_home(const struct prefilter *prefilter, const struct tuple *tuple)
{
    const struct program *program = prefilter->program;
    return any_header_matches(program, transport_of(program, tuple)->stay_home, tuple);
}

bool prefilter_may_pin(const struct prefilter *prefilter, const struct tuple *tuple)
{
    const struct program *program = prefilter->program;
    return any_header_matches(program, transport_of(program, tuple)->pins, tuple);
}
