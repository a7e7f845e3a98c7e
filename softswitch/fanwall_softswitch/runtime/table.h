/* Match tables. One thread changes them, under the pipeline's lock, while another looks up.
 *
 * Entries lie in a pool and never move. A `group` is a hash index over some bits of the key. An
 * exact table has one group, or a plain array when its key is short. An LPM or ternary ("masked")
 * table has several, as in tuple space search. An entry joins any group whose mask is a subset of
 * its own, so that many masks share one probe. A prefix is a ternary entry ranked by its length. */
#ifndef SOFTSWITCH_TABLE_H
#define SOFTSWITCH_TABLE_H

#include <pthread.h>

#include "bits.h"

enum {
    MAX_KEY_WORDS = 16,
    MAX_ENTRY_WORDS = 160,
    CACHE_BITS = 9,
    LARGE_TABLE = 2048, /* more entries than the nearest caches are likely to hold */
    DEFAULT_ENTRY = 0,  /* also ends a chain, and stands for a miss */
};

/* These two enums are numbered as in P4Info. */
enum match { MATCH_EXACT = 2, MATCH_LPM, MATCH_TERNARY, MATCH_RANGE, MATCH_OPTIONAL };
enum scope { SCOPE_TABLE_AND_DEFAULT, SCOPE_TABLE_ONLY, SCOPE_DEFAULT_ONLY };

enum table_kind { TABLE_ARRAY, TABLE_HASHED, TABLE_PREFIX, TABLE_TERNARY };

/* A match field or action parameter. It lies within one word, or starts a word if over 64 bits. */
struct field {
    u32 id;
    u32 offset;
    u32 width;
    enum match match;
    u128 ignored; /* bits that the program masks out of this key */
};

struct action_shape {
    u32 id;
    enum scope scope;
    u32 param_count;
    const struct field *params;
};

/* A table's constant description. An entry's words are its key; then, if the table is masked, its
 * mask, priority and any low and high range bounds; then its parameters, counter and meter. */
struct table_shape {
    u32 id; /* 0: hidden from P4Runtime */
    enum table_kind kind;
    u32 capacity;
    u32 key_bits, key_words;
    u32 params_at, counter_at, meter_at, entry_words; /* each part ends where the next begins */
    bool has_ranges, fixed_entries, fixed_default, ages;
    u32 field_count, action_count, initial_count;
    const struct field *fields;
    const struct action_shape *actions;
    const u64 *initial; /* whole entries, the default first */
};

struct __attribute__((may_alias)) entry {
    u32 next;   /* the next with this hash, by falling priority; or the next free entry */
    u32 action; /* counts from 1 in the table's actions; 0 in a free entry */
    u64 words[];
};

struct slot {
    u32 hash;
    u32 first;
};

struct group {
    struct slot *slots;
    u32 last_slot; /* a power of two, less one */
    u32 chains;
    u64 top_priority; /* no entry in the group has a higher priority */
    u64 mask[MAX_KEY_WORDS];
};

/* An entry's `metadata` and `controller_metadata` fields, kept encoded for reads to return. */
struct metadata {
    size_t length;
    u8 bytes[];
};

struct table {
    u64 *pool;
    struct metadata **metadata;
    u32 used; /* pool entries from this index on have never been used */
    u32 count;
    u32 first_free;
    u32 group_count;
    struct group *groups; /* by falling top_priority */
    u32 *array;
    u64 *cache;  /* struct cached: a masked table's recent lookups, direct-mapped */
    u64 version; /* starts at 1, and rises with each change, which invalidates the cache */
    u64 seed;
    const struct table_shape *shape;
    pthread_mutex_t *lock;
};

struct cached {
    u64 version;
    u64 found;
    u64 key[];
};

/* A lookup whose index slot is being prefetched. */
struct awaited {
    const struct table *table; /* NULL if there is none */
    u32 hash;                  /* in a TABLE_ARRAY, the key itself */
};

/* Returns zeroed memory that takes up space only once it is written, or NULL. */
void *reserve_memory(size_t bytes);
void release_memory(void *memory, size_t bytes);

bool table_open(struct table *table, const struct table_shape *shape, pthread_mutex_t *lock);
void table_close(struct table *table);

/* The entry with the same match and priority, or DEFAULT_ENTRY. */
u32 table_find(const struct table *table, const struct entry *like);

/* Adds an entry that table_find does not find. Returns it, or DEFAULT_ENTRY if there is no room. */
u32 table_insert(struct table *table, const struct entry *entry);
void table_delete(struct table *table, u32 index);

/* Lookups take the shape as an argument of its own, so that the compiler sees it as a constant. */

INLINE struct entry *entry_at(const struct table *table, const struct table_shape *shape, u32 index)
{
    return (struct entry *)(table->pool + (size_t)index * (1 + shape->entry_words));
}

INLINE const u64 *entry_mask(const struct table_shape *shape, const struct entry *entry)
{
    return entry->words + shape->key_words;
}

INLINE size_t priority_at(const struct table_shape *shape)
{
    return (size_t)2 * shape->key_words;
}

INLINE bool has_counter(const struct table_shape *shape)
{
    return shape->meter_at > shape->counter_at;
}

INLINE bool has_meter(const struct table_shape *shape)
{
    return shape->entry_words > shape->meter_at;
}

INLINE u128 get_field(const u64 *words, u32 offset, u32 width)
{
    const u64 *word = words + offset / 64;
    return width > 64 ? U128(word[1], word[0]) : *word >> offset % 64 & (u64)low_bits(width);
}

/* Seeded at random, so that senders cannot choose keys that collide. */
INLINE u32 hash_key(u64 seed, const u64 *key, const u64 *mask, u32 words)
{
    u64 state = seed;
#pragma GCC unroll 16
    for (u32 i = 0; i < words; i++) {
        u128 product = (u128)(state ^ (mask ? key[i] & mask[i] : key[i])) * GOLDEN_RATIO;
        state = (u64)product ^ (u64)(product >> 64);
    }
    return (u32)(state * 0xd6e8feb86659fd93 >> 32);
}

/* The slot that holds this hash, or the empty one where it would go. */
INLINE struct slot *group_slot(const struct group *group, u32 hash)
{
    for (u32 i = hash;; i++) {
        struct slot *slot = &group->slots[i & group->last_slot];
        if (slot->hash == hash || slot->first == DEFAULT_ENTRY)
            return slot;
    }
}

INLINE bool key_matches(const u64 *key, const u64 *wanted, const u64 *mask, u32 words)
{
    u64 difference = 0;
#pragma GCC unroll 16
    for (u32 i = 0; i < words; i++)
        difference |= (mask ? key[i] & mask[i] : key[i]) ^ wanted[i];
    return difference == 0;
}

INLINE bool within_ranges(const struct table_shape *shape, const struct entry *entry,
                          const u64 *key)
{
    const u64 *lows = entry->words + priority_at(shape) + 1;
    const u64 *highs = lows + shape->key_words;
    for (u32 i = 0; shape->has_ranges && i < shape->field_count; i++) {
        const struct field *field = &shape->fields[i];
        u128 value = get_field(key, field->offset, field->width);
        if (field->match == MATCH_RANGE && (value < get_field(lows, field->offset, field->width) ||
                                            value > get_field(highs, field->offset, field->width)))
            return false;
    }
    return true;
}

INLINE u32 lookup_hashed(const struct table *table, const struct table_shape *shape, const u64 *key)
{
    u32 index =
        group_slot(table->groups, hash_key(table->seed, key, NULL, shape->key_words))->first;
    while (index != DEFAULT_ENTRY) {
        const struct entry *entry = entry_at(table, shape, index);
        if (key_matches(key, entry->words, NULL, shape->key_words))
            break;
        index = entry->next;
    }
    return index;
}

INLINE u32 search_groups(const struct table *table, const struct table_shape *shape, const u64 *key)
{
    u32 best = DEFAULT_ENTRY;
    u64 best_priority = 0;
    for (u32 i = 0; i < table->group_count && table->groups[i].top_priority > best_priority; i++) {
        const struct group *group = &table->groups[i];
        u32 hash = hash_key(table->seed, key, group->mask, shape->key_words);
        for (u32 index = group_slot(group, hash)->first; index != DEFAULT_ENTRY;) {
            const struct entry *entry = entry_at(table, shape, index);
            u64 priority = entry->words[priority_at(shape)];
            if (priority <= best_priority)
                break;
            if (key_matches(key, entry->words, entry_mask(shape, entry), shape->key_words) &&
                within_ranges(shape, entry, key)) {
                best = index;
                best_priority = priority;
                break;
            }
            index = entry->next;
        }
    }
    return best;
}

INLINE size_t cache_words(const struct table_shape *shape)
{
    return sizeof(struct cached) / sizeof(u64) + shape->key_words;
}

INLINE u32 lookup_masked(const struct table *table, const struct table_shape *shape, const u64 *key)
{
    u64 mixed = 0;
#pragma GCC unroll 16
    for (u32 i = 0; i < shape->key_words; i++)
        mixed = (mixed ^ key[i]) * GOLDEN_RATIO;
    u64 line = mixed >> (64 - CACHE_BITS);
    struct cached *last = (void *)(table->cache + line * cache_words(shape));
    if (last->version != table->version || !key_matches(key, last->key, NULL, shape->key_words)) {
        last->version = table->version;
        last->found = search_groups(table, shape, key);
#pragma GCC unroll 16
        for (u32 i = 0; i < shape->key_words; i++)
            last->key[i] = key[i];
    }
    return (u32)last->found;
}

/* Only an array may be empty. The caller tests the others first, which spares it making a key. */
INLINE u32 table_lookup(const struct table *table, const struct table_shape *shape, const u64 *key)
{
    if (shape->kind == TABLE_ARRAY)
        return table->array[key[0]];
    if (shape->kind == TABLE_HASHED)
        return lookup_hashed(table, shape, key);
    return lookup_masked(table, shape, key);
}

INLINE bool is_large(const struct table *table)
{
    return table->count > LARGE_TABLE;
}

INLINE struct awaited prefetch_slot(const struct table *table, const struct table_shape *shape,
                                    const u64 *key)
{
    if (shape->kind == TABLE_ARRAY) {
        __builtin_prefetch(&table->array[key[0]]);
        return (struct awaited){table, (u32)key[0]};
    }
    u32 hash = hash_key(table->seed, key, NULL, shape->key_words);
    __builtin_prefetch(&table->groups->slots[hash & table->groups->last_slot]);
    return (struct awaited){table, hash};
}

/* Prefetches the entry whose slot prefetch_slot asked for, if it was called. */
INLINE void prefetch_entry(struct awaited *awaited)
{
    const struct table *table = awaited->table;
    if (!table)
        return;
    u32 hash = awaited->hash;
    u32 first = table->array ? table->array[hash] : group_slot(table->groups, hash)->first;
    awaited->table = NULL;
    const struct entry *entry = entry_at(table, table->shape, first);
    prefetch_ends(entry, entry->words + table->shape->entry_words);
}

INLINE void put_field(u64 *words, const struct field *field, u128 value)
{
    u64 *word = words + field->offset / 64;
    *word |= (u64)value << field->offset % 64;
    if (field->width > 64)
        word[1] |= (u64)(value >> 64);
}

#endif
