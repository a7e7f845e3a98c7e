/* Just enough of protobuf's encoding to read and write table entries without allocating. */
#ifndef SOFTSWITCH_PROTOBUF_H
#define SOFTSWITCH_PROTOBUF_H

#include "bits.h"

struct bytes {
    const u8 *start;
    const u8 *end;
};

/* One field of a message. A varint sets `number`; a string or a nested message sets `bytes`. */
struct item {
    u64 tag;
    u64 number;
    struct bytes bytes;
    struct bytes encoded;
};

enum wire_type { WIRE_VARINT = 0, WIRE_FIXED64 = 1, WIRE_BYTES = 2, WIRE_FIXED32 = 5 };

INLINE size_t length_of(struct bytes bytes)
{
    return bytes.start ? (size_t)(bytes.end - bytes.start) : 0;
}

INLINE bool take_varint(struct bytes *from, u64 *value)
{
    *value = 0;
    for (unsigned shift = 0; shift < 64 && from->start != from->end; shift += 7) {
        u8 byte = *from->start++;
        *value |= (u64)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return true;
    }
    return false;
}

/* False at the end of the message, or where it is malformed. */
static inline bool take_item(struct bytes *message, struct item *item)
{
    const u8 *start = message->start;
    u64 key;
    u64 length = 0;
    if (!take_varint(message, &key))
        return false;
    *item = (struct item){.tag = key >> 3};
    switch (key & 7) {
    case WIRE_VARINT:
        if (!take_varint(message, &item->number))
            return false;
        break;
    case WIRE_BYTES:
        if (!take_varint(message, &length))
            return false;
        break;
    case WIRE_FIXED64:
        length = 8;
        break;
    case WIRE_FIXED32:
        length = 4;
        break;
    default:
        return false;
    }
    if (length > length_of(*message))
        return false;
    if ((key & 7) == WIRE_BYTES)
        item->bytes = (struct bytes){message->start, message->start + length};
    message->start += length;
    item->encoded = (struct bytes){start, message->start};
    return true;
}

/* Puts the last field with each tag below `count` at items[tag]. Absent ones keep tag 0. */
INLINE void index_items(struct bytes message, struct item *items, size_t count)
{
    memset(items, 0, sizeof *items * count);
    for (struct item item; take_item(&message, &item);)
        if (item.tag < count)
            items[item.tag] = item;
}

enum { RESPONSE_BYTES = 1 << 15, MAX_VARINT_BYTES = 10 };

/* An output buffer. Once `full` is set it ignores writes, and its last message is incomplete. */
struct writer {
    size_t length;
    bool full;
    u8 bytes[RESPONSE_BYTES];
};

INLINE bool has_room(struct writer *out, size_t length)
{
    out->full |= length > RESPONSE_BYTES - out->length;
    return !out->full;
}

INLINE void put_raw(struct writer *out, const u8 *bytes, size_t length)
{
    if (has_room(out, length)) {
        memcpy(out->bytes + out->length, bytes, length);
        out->length += length;
    }
}

static inline void put_varint(struct writer *out, u64 value)
{
    if (!has_room(out, MAX_VARINT_BYTES))
        return;
    for (; value >= 0x80; value >>= 7)
        out->bytes[out->length++] = (u8)value | 0x80;
    out->bytes[out->length++] = (u8)value;
}

INLINE void put_number(struct writer *out, u32 tag, u64 value)
{
    put_varint(out, tag << 3 | WIRE_VARINT);
    put_varint(out, value);
}

/* Starts a nested message with a one-byte length. Returns the body's offset, for close_message. */
INLINE size_t open_message(struct writer *out, u32 tag)
{
    put_varint(out, tag << 3 | WIRE_BYTES);
    put_varint(out, 0);
    return out->length;
}

static inline void close_message(struct writer *out, size_t start)
{
    size_t length = out->length - start;
    size_t extra = (length >= 1 << 7) + (length >= 1 << 14);
    if (!has_room(out, extra + MAX_VARINT_BYTES))
        return;
    if (extra)
        memmove(out->bytes + start + extra, out->bytes + start, length);
    out->length = start - 1;
    put_varint(out, length);
    out->length += length;
}

#endif
