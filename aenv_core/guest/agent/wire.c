// Byte queues, and the fields of a payload.
#include "agent.h"

_Noreturn void die(const char *what) {
    dprintf(2, "aenv-agent: %s: %s\n", what, strerror(errno));
    _exit(125);
}

static void compact(struct buffer *b) {
    if (b->start) memmove(b->data, buffer_front(b), buffer_size(b));
    b->end -= b->start;
    b->start = 0;
}

static void resize(struct buffer *b, size_t capacity) {
    b->capacity = capacity;
    b->data = realloc(b->data, capacity);
    if (!b->data) die("realloc");
}

char *buffer_room(struct buffer *b, size_t wanted) {
    if (!b->data || b->capacity - b->end < wanted) {
        compact(b);
        // Leaving as much room as was moved keeps the moving linear.
        size_t needed = 2 * b->end + wanted + 64;
        if (b->capacity < needed) resize(b, needed);
    }
    return b->data + b->end;
}

void buffer_add(struct buffer *b, const void *data, size_t size) {
    if (size) memcpy(buffer_room(b, size), data, size);
    b->end += size;
}

void buffer_drop(struct buffer *b, size_t size) {
    b->start += size;
    if (b->start == b->end) b->start = b->end = 0;
}

void buffer_shrink(struct buffer *b) {
    compact(b);
    resize(b, b->end + 64);
}

void put_u32(struct buffer *b, uint32_t value) { buffer_add(b, &value, sizeof value); }
void put_u64(struct buffer *b, uint64_t value) { buffer_add(b, &value, sizeof value); }
void put_text(struct buffer *b, const char *text) { put_bytes(b, text, strlen(text)); }

void put_bytes(struct buffer *b, const void *data, size_t size) {
    put_u32(b, size);
    buffer_add(b, data, size);
    buffer_add(b, "", 1);
}

// Past the end of a short payload, every field reads as zero or empty.
static char *take(struct cursor *c, size_t size) {
    bool fits = (size_t)(c->end - c->at) >= size;
    char *field = c->at;
    c->at = fits ? c->at + size : c->end;
    return fits ? field : NULL;
}

uint32_t take_u32(struct cursor *c) {
    uint32_t value = 0;
    char *field = take(c, sizeof value);
    if (field) memcpy(&value, field, sizeof value);
    return value;
}

uint64_t take_u64(struct cursor *c) {
    uint64_t low = take_u32(c);
    return low | (uint64_t)take_u32(c) << 32;
}

char *take_bytes(struct cursor *c, size_t *length) {
    static char empty[1];
    *length = take_u32(c);
    char *field = take(c, *length + 1);
    if (field && !field[*length]) return field;
    *length = 0;
    return empty;
}

char *take_text(struct cursor *c) {
    size_t length;
    return take_bytes(c, &length);
}

bool write_all(int fd, const void *data, size_t size) {
    for (const char *at = data; size;) {
        ssize_t written = write(fd, at, size);
        if (written < 0) return false;
        at += written;
        size -= written;
    }
    return true;
}
