// PID 1 of every sandbox. docs/agent-protocol.md describes what it speaks.
#pragma once
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/limits.h>
#include <poll.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { PROTOCOL_VERSION = 1, MAGIC = 0x766e6561 };
enum { MAX_REQUEST = 4 << 20, MAX_CHUNK = 256 << 10, WINDOW = 2 << 20, SMALL_WINDOW = 64 << 10 };

enum frame_type {
    ACK, CREDIT,
    SPAWN, ATTACH, INPUT, INPUT_END, SIGNAL, RESIZE, MUTE,  // from the host
    STARTED, FAILED, STDOUT, STDERR, INPUT_CLOSED, EXIT,    // from the agent
    HOLD, DELIVERED,                                        // from the host
    TAKEN_UP,                                               // from the agent
};
enum stream_flag {
    WITH_STDIN = 1, WITH_TERMINAL = 2, IS_HELPER = 4, BULK = 8, PACE = 16, QUIET = 32,  // from the host
    IS_PACED = 64, WAS_CUT = 128,                                                       // from the agent
};
enum delivery { SO_FAR, CUT, ALL };
enum failure { FAILED_SPAWN, FAILED_USER, FAILED_CWD, FAILED_EXEC, FAILED_NO_PROCESS };

// Both architectures are little-endian, like the wire.
struct header { uint32_t length, stream, ack, type; };

// wire.c: byte queues, and the fields of a payload.
struct buffer { char *data; size_t start, end, capacity; };
struct cursor { char *at, *end; };
static inline size_t buffer_size(const struct buffer *b) { return b->end - b->start; }
static inline char *buffer_front(const struct buffer *b) { return b->data + b->start; }
char *buffer_room(struct buffer *, size_t);
void buffer_add(struct buffer *, const void *, size_t);
void buffer_drop(struct buffer *, size_t);
void buffer_shrink(struct buffer *);
void put_u32(struct buffer *, uint32_t);
void put_u64(struct buffer *, uint64_t);
void put_bytes(struct buffer *, const void *, size_t);
void put_text(struct buffer *, const char *);
uint32_t take_u32(struct cursor *);
uint64_t take_u64(struct cursor *);
char *take_bytes(struct cursor *, size_t *length);
char *take_text(struct cursor *);
bool write_all(int fd, const void *, size_t);
_Noreturn void die(const char *what);

// channel.c: one resumable session with the host.
void channel_accept(int listener);
struct pollfd channel_pollfd(void);
void channel_receive(void);
void channel_flush(void);
bool channel_has_room(void);
bool channel_is_connected(void);
void channel_send(uint32_t stream, enum frame_type, const void *, size_t);
ssize_t channel_send_from(uint32_t stream, enum frame_type, int fd, size_t limit);
void channel_shrink(void);

// kept.c: a command's output, from what a client last got. Positions count from the stream's start.
struct kept { struct buffer pieces; uint64_t front, sent, end; size_t next_piece, sent_of_piece; };
static inline bool kept_has_unsent(const struct kept *kept) { return kept->sent < kept->end; }
ssize_t kept_read(struct kept *, int which, int fd, size_t limit);
size_t kept_send(struct kept *, uint32_t stream, size_t limit);
void kept_drop_until(struct kept *, uint64_t position);
void kept_rewind(struct kept *);  // for a new stream, which starts with all that is kept
void kept_clear(struct kept *);

// jobs.c: children, and the streams that carry their input and output.
struct child { pid_t pid; int input, output[2], report; };
struct spawn_request { uint32_t flags, rows, columns; char *user; struct cursor rest; };
void jobs_handle(const struct header *, struct cursor);
void jobs_drop_streams(void);
void jobs_reap(void);
void jobs_watch(struct buffer *pollfds, int *timeout_ms);
void jobs_serve(const struct pollfd *);
void jobs_describe(void);
void jobs_shrink(void);
bool jobs_await_reader(pid_t);

// spawn.c
bool spawn(const struct spawn_request *, struct child *);

// users.c
struct user { uid_t uid; gid_t gid, groups[256]; int group_count; char *name, *home; };
bool user_find(const char *spec, struct user *);
const char *user_name(uid_t);
const char *group_name(gid_t);
char *user_path(const struct user *, const char *path);

// helper.c: what the operations that run in a forked helper share.
typedef void helper_fn(const struct user *, struct cursor *);
_Noreturn void helper_run(const struct user *, struct cursor *);
_Noreturn void fail(const char *path);
void emit(struct buffer *record);
void emit_flush(void);
bool put_info(struct buffer *, const char *path);
void emit_info(const char *path);
void make_parents(const struct user *, const char *path);
char *join(const char *folder, const char *name);
int is_named(const struct dirent *);
void copy_input(int fd, uint64_t length, const char *path);

helper_fn help_stat, help_list, help_mkdir, help_move, help_remove, help_read, help_write;
helper_fn help_match, help_pack, help_tree, help_unpack, help_settle, help_watch, help_forward;

// relay.c
int relay_main(char **cgroup_files);
