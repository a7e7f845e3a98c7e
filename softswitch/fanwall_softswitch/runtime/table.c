/* Changes to tables. Only the control thread alters an index, so it reads one without the lock,
 * and takes the lock just to link or unlink an entry. */
#include "table.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>

enum {
    FIRST_SLOTS = 16,
    CHAIN_LIMIT = 6, /* at this length, an entry goes to a group with a finer mask */
    HUGE_PAGE_BYTES = 2 << 20,
    SMALL_START_BYTES = 1 << 17,
    COARSEST_STEP = 16,
};

static size_t whole_huge_pages(size_t bytes)
{
    return (bytes / HUGE_PAGE_BYTES + 1) * HUGE_PAGE_BYTES;
}

/* The start uses small pages, so that a nearly empty table stays small. The rest uses huge ones. */
void *reserve_memory(size_t bytes)
{
    size_t size = SMALL_START_BYTES + whole_huge_pages(bytes);
    u8 *mapped = mmap(NULL, size + HUGE_PAGE_BYTES, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED)
        return NULL;
    size_t before = -((uintptr_t)mapped + SMALL_START_BYTES) % HUGE_PAGE_BYTES;
    u8 *memory = mapped + before;
    munmap(mapped, before);
    munmap(memory + size, HUGE_PAGE_BYTES - before);
    (void)madvise(memory + SMALL_START_BYTES, size - SMALL_START_BYTES, MADV_HUGEPAGE);
    return memory;
}

void release_memory(void *memory, size_t bytes)
{
    if (memory)
        munmap(memory, SMALL_START_BYTES + whole_huge_pages(bytes));
}

static size_t entry_bytes(const struct table_shape *shape)
{
    return sizeof(struct entry) + sizeof(u64) * shape->entry_words;
}

static size_t pool_entries(const struct table_shape *shape)
{
    return (size_t)shape->capacity + 1;
}

static bool is_masked(const struct table_shape *shape)
{
    return shape->kind == TABLE_PREFIX || shape->kind == TABLE_TERNARY;
}

static u64 priority_of(const struct table_shape *shape, const struct entry *entry)
{
    return is_masked(shape) ? entry->words[priority_at(shape)] : 0;
}

static u32 hash_in(const struct table *table, const struct group *group, const struct entry *entry)
{
    return hash_key(table->seed, entry->words, group->mask, table->shape->key_words);
}

static bool may_hold(const struct table_shape *shape, const struct group *group,
                     const struct entry *entry)
{
    for (u32 i = 0; is_masked(shape) && i < shape->key_words; i++)
        if (group->mask[i] & ~entry_mask(shape, entry)[i])
            return false;
    return true;
}

/* The link that points to the group's entry with the same match and priority, or NULL. */
static u32 *link_in(const struct table *table, const struct group *group, const struct entry *like)
{
    const struct table_shape *shape = table->shape;
    if (!may_hold(shape, group, like))
        return NULL;
    u32 *link = &group_slot(group, hash_in(table, group, like))->first;
    while (*link != DEFAULT_ENTRY) {
        struct entry *entry = entry_at(table, shape, *link);
        if (memcmp(entry->words, like->words, sizeof(u64) * shape->params_at) == 0)
            return link;
        link = &entry->next;
    }
    return NULL;
}

u32 table_find(const struct table *table, const struct entry *like)
{
    if (table->shape->kind == TABLE_ARRAY)
        return table->array[like->words[0]];
    for (u32 i = 0; i < table->group_count; i++) {
        const u32 *link = link_in(table, &table->groups[i], like);
        if (link)
            return *link;
    }
    return DEFAULT_ENTRY;
}

static struct group *roomiest_group(const struct table *table, const struct entry *entry)
{
    struct group *best = NULL;
    u32 shortest = CHAIN_LIMIT;
    for (u32 i = 0; i < table->group_count && shortest > 0; i++) {
        struct group *group = &table->groups[i];
        if (!may_hold(table->shape, group, entry))
            continue;
        u32 length = 0;
        u32 index = group_slot(group, hash_in(table, group, entry))->first;
        for (; index != DEFAULT_ENTRY && length < shortest; length++)
            index = entry_at(table, table->shape, index)->next;
        if (length < shortest) {
            shortest = length;
            best = group;
        }
    }
    return best;
}

/* Cuts each field of a mask into pieces of `step` bits, and keeps the pieces that are all ones. */
static void coarsen(const struct table_shape *shape, const u64 *mask, u32 step, u64 *coarse)
{
    memset(coarse, 0, sizeof(u64) * MAX_KEY_WORDS);
    for (u32 i = 0; i < shape->field_count; i++) {
        const struct field *field = &shape->fields[i];
        u128 bits = get_field(mask, field->offset, field->width);
        for (u32 top = field->width; top > 0;) {
            u32 bottom = top > step ? top - step : 0;
            u128 piece = low_bits(top) & ~low_bits(bottom);
            if ((bits & piece) == piece)
                put_field(coarse, field, piece);
            top = bottom;
        }
    }
}

static struct group *group_with_mask(const struct table *table, const u64 *mask)
{
    for (u32 i = 0; i < table->group_count; i++)
        if (key_matches(table->groups[i].mask, mask, NULL, table->shape->key_words))
            return &table->groups[i];
    return NULL;
}

static size_t slot_bytes(const struct group *group)
{
    return sizeof(struct slot) * ((size_t)group->last_slot + 1);
}

static bool allocate_slots(struct group *group, u32 count)
{
    group->last_slot = count - 1;
    size_t bytes = slot_bytes(group);
    group->slots = bytes < HUGE_PAGE_BYTES ? calloc(1, bytes) : reserve_memory(bytes);
    return group->slots != NULL;
}

static void free_slots(const struct group *group)
{
    if (slot_bytes(group) < HUGE_PAGE_BYTES)
        free(group->slots);
    else
        release_memory(group->slots, slot_bytes(group));
}

static struct group *add_group(struct table *table, const u64 *mask)
{
    struct group group = {0};
    memcpy(group.mask, mask, sizeof group.mask);
    if (!allocate_slots(&group, FIRST_SLOTS))
        return NULL;
    pthread_mutex_lock(table->lock);
    struct group *groups = realloc(table->groups, sizeof group * (table->group_count + 1));
    if (groups) {
        table->groups = groups;
        groups[table->group_count++] = group;
    }
    pthread_mutex_unlock(table->lock);
    if (!groups)
        free_slots(&group);
    return groups ? &groups[table->group_count - 1] : NULL;
}

/* Picks or adds a group. Each costs every lookup a probe, so a new one is as coarse as possible. */
static struct group *group_for(struct table *table, const struct entry *entry)
{
    u64 mask[MAX_KEY_WORDS];
    if (!is_masked(table->shape)) {
        memset(mask, 0xff, sizeof mask);
        return table->group_count ? table->groups : add_group(table, mask);
    }
    struct group *group = roomiest_group(table, entry);
    if (group)
        return group;
    for (u32 step = COARSEST_STEP; step > 0; step /= 2) {
        coarsen(table->shape, entry_mask(table->shape, entry), step, mask);
        group = group_with_mask(table, mask);
        if (!group)
            return add_group(table, mask);
    }
    return group;
}

static bool make_room(struct table *table, struct group *group)
{
    /* Most probes of a masked table miss, and a miss is quickest in a sparse index. */
    u32 slots_per_chain = is_masked(table->shape) ? 4 : 2;
    if (group->chains <= group->last_slot / slots_per_chain)
        return true;
    struct group old = *group;
    struct group larger = old;
    if (!allocate_slots(&larger, 2 * (old.last_slot + 1)))
        return false;
    for (u32 i = 0; i <= old.last_slot; i++)
        if (old.slots[i].first != DEFAULT_ENTRY)
            *group_slot(&larger, old.slots[i].hash) = old.slots[i];
    pthread_mutex_lock(table->lock);
    *group = larger;
    pthread_mutex_unlock(table->lock);
    free_slots(&old);
    return true;
}

static void raise_group(struct table *table, struct group *group, u64 priority)
{
    struct group raised = *group;
    raised.top_priority = priority;
    for (; group > table->groups && group[-1].top_priority < priority; group--)
        group[0] = group[-1];
    *group = raised;
}

static void link_entry(struct table *table, struct group *group, u32 index)
{
    const struct table_shape *shape = table->shape;
    struct entry *entry = entry_at(table, shape, index);
    u64 priority = priority_of(shape, entry);
    u32 hash = hash_in(table, group, entry);
    struct slot *slot = group_slot(group, hash);
    group->chains += slot->first == DEFAULT_ENTRY;
    slot->hash = hash;

    u32 *link = &slot->first;
    while (*link != DEFAULT_ENTRY && priority_of(shape, entry_at(table, shape, *link)) >= priority)
        link = &entry_at(table, shape, *link)->next;
    entry->next = *link;
    *link = index;
    if (priority > group->top_priority)
        raise_group(table, group, priority);
}

u32 table_insert(struct table *table, const struct entry *entry)
{
    const struct table_shape *shape = table->shape;
    if (table->count == shape->capacity)
        return DEFAULT_ENTRY;
    struct group *group = NULL;
    if (shape->kind != TABLE_ARRAY) {
        group = group_for(table, entry);
        if (!group || !make_room(table, group))
            return DEFAULT_ENTRY;
    }
    u32 index = table->first_free;
    if (index == DEFAULT_ENTRY)
        index = table->used++;
    else
        table->first_free = entry_at(table, shape, index)->next;
    memcpy(entry_at(table, shape, index), entry, entry_bytes(shape));

    pthread_mutex_lock(table->lock);
    if (group)
        link_entry(table, group, index);
    else
        table->array[entry->words[0]] = index;
    table->count++;
    table->version++;
    pthread_mutex_unlock(table->lock);
    return index;
}

/* Backward-shift deletion: fills the gap, so that linear probing still reaches later slots. */
static void close_gap(struct group *group, u32 gap)
{
    u32 last = group->last_slot;
    for (u32 i = (gap + 1) & last; group->slots[i].first != DEFAULT_ENTRY; i = (i + 1) & last) {
        if (((i - group->slots[i].hash) & last) >= ((i - gap) & last)) {
            group->slots[gap] = group->slots[i];
            gap = i;
        }
    }
    group->slots[gap] = (struct slot){0};
}

static void unlink_entry(struct table *table, const struct entry *entry)
{
    struct group *group = table->groups;
    u32 *link;
    while (!(link = link_in(table, group, entry)))
        group++;
    struct slot *slot = group_slot(group, hash_in(table, group, entry));
    *link = entry->next;
    if (slot->first != DEFAULT_ENTRY)
        return;
    close_gap(group, (u32)(slot - group->slots));
    if (--group->chains == 0) {
        free_slots(group);
        const struct group *last = &table->groups[--table->group_count];
        memmove(group, group + 1, sizeof *group * (size_t)(last - group));
    }
}

void table_delete(struct table *table, u32 index)
{
    struct entry *entry = entry_at(table, table->shape, index);
    pthread_mutex_lock(table->lock);
    if (table->shape->kind == TABLE_ARRAY)
        table->array[entry->words[0]] = DEFAULT_ENTRY;
    else
        unlink_entry(table, entry);
    table->count--;
    table->version++;
    pthread_mutex_unlock(table->lock);
    entry->action = 0;
    entry->next = table->first_free;
    table->first_free = index;
}

bool table_open(struct table *table, const struct table_shape *shape, pthread_mutex_t *lock)
{
    u64 seed;
    if (getrandom(&seed, sizeof seed, 0) < 0)
        return false;
    *table = (struct table){.shape = shape, .lock = lock, .seed = seed, .used = 1, .version = 1};
    table->cache = calloc(is_masked(shape) ? 1 << CACHE_BITS : 1, sizeof(u64) * cache_words(shape));
    table->pool = reserve_memory(pool_entries(shape) * entry_bytes(shape));
    table->metadata = calloc(pool_entries(shape), sizeof(struct metadata *));
    if (shape->kind == TABLE_ARRAY)
        table->array = reserve_memory(sizeof(u32) << shape->key_bits);
    if (!table->pool || !table->metadata || !table->cache ||
        (shape->kind == TABLE_ARRAY && !table->array))
        return false;

    memcpy(table->pool, shape->initial, entry_bytes(shape));
    for (size_t i = 1; i < shape->initial_count; i++) {
        u64 copy[1 + MAX_ENTRY_WORDS];
        memcpy(copy, shape->initial + i * (1 + shape->entry_words), entry_bytes(shape));
        const struct entry *entry = (const struct entry *)copy;
        if (table_find(table, entry) == DEFAULT_ENTRY &&
            table_insert(table, entry) == DEFAULT_ENTRY)
            return false;
    }
    return true;
}

void table_close(struct table *table)
{
    const struct table_shape *shape = table->shape;
    if (!shape)
        return;
    for (u32 i = 0; i < table->group_count; i++)
        free_slots(&table->groups[i]);
    for (u32 i = 0; table->metadata && i < table->used; i++)
        free(table->metadata[i]);
    free(table->groups);
    free(table->cache);
    release_memory(table->pool, pool_entries(shape) * entry_bytes(shape));
    free(table->metadata);
    if (table->array)
        release_memory(table->array, sizeof(u32) << shape->key_bits);
}
