// A command's output, kept until the host says that a client has it.
#include "agent.h"

// Each piece is this, and then its bytes.
struct piece { uint32_t size : 31, which : 1; };

static struct piece piece_at(const struct kept *kept, size_t offset) {
    struct piece piece;
    memcpy(&piece, buffer_front(&kept->pieces) + offset, sizeof piece);
    return piece;
}

ssize_t kept_read(struct kept *kept, int which, int fd, size_t limit) {
    // Through this, so that a command which prints little costs little memory.
    static char data[MAX_CHUNK];
    ssize_t count = read(fd, data, limit);
    if (count <= 0) return count;
    buffer_add(&kept->pieces, &(struct piece){count, which}, sizeof(struct piece));
    buffer_add(&kept->pieces, data, count);
    kept->end += count;
    return count;
}

size_t kept_send(struct kept *kept, uint32_t stream, size_t limit) {
    struct piece piece = piece_at(kept, kept->next_piece);
    size_t left = piece.size - kept->sent_of_piece, count = left < limit ? left : limit;
    char *data = buffer_front(&kept->pieces) + kept->next_piece + sizeof piece + kept->sent_of_piece;
    channel_send(stream, STDOUT + piece.which, data, count);
    kept->sent += count;
    kept->sent_of_piece += count;
    if (count == left) {
        kept->next_piece += sizeof piece + piece.size;
        kept->sent_of_piece = 0;
    }
    return count;
}

void kept_drop_until(struct kept *kept, uint64_t position) {
    if (position > kept->sent) position = kept->sent;
    while (kept->front < position) {
        struct piece piece = piece_at(kept, 0);
        size_t count = position - kept->front < piece.size ? position - kept->front : piece.size;
        size_t dropped = count == piece.size ? sizeof piece + count : count;
        buffer_drop(&kept->pieces, dropped);
        if ((piece.size -= count)) memcpy(buffer_front(&kept->pieces), &piece, sizeof piece);
        if (kept->next_piece) kept->next_piece -= dropped;
        else kept->sent_of_piece -= count;
        kept->front += count;
    }
}

void kept_rewind(struct kept *kept) {
    *kept = (struct kept){.pieces = kept->pieces, .end = kept->end - kept->front};
}

void kept_clear(struct kept *kept) {
    free(kept->pieces.data);
    *kept = (struct kept){.front = kept->sent, .sent = kept->sent, .end = kept->sent};
}
