// The agent, PID 1 of every sandbox. docs/agent-protocol.md describes its protocol and its terms.
#pragma once
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/capability.h>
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
    REATTACHED,                                               // from the agent
};
enum stream_flag {
    WITH_STDIN = 1, WITH_TERMINAL = 2, IS_HELPER = 4, BULK = 8, PACE = 16, QUIET = 32,  // from the host
    IS_PACED = 64, WAS_CUT = 128,                                                       // from the agent
    KILL_OTHERS = 256, CONFINED = 512, SEALED = 1024, MOUNTS = 2048,                    // from the host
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
// The host reads this as signed, so a time after the year 2262 stays at that limit.
static inline uint64_t nanoseconds(struct timespec time) {
    return time.tv_sec >= INT64_MAX / 1000000000 ? INT64_MAX : (uint64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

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

// replay.c: the output of a command that no client has confirmed yet, kept to be sent again.
// Positions count from the stream's start.
struct replay { struct buffer pieces; uint64_t front, sent, end; size_t next_piece, sent_of_piece; };
static inline bool replay_has_unsent(const struct replay *replay) { return replay->sent < replay->end; }
ssize_t replay_read(struct replay *, int which, int fd, size_t limit);
size_t replay_send(struct replay *, uint32_t stream, size_t limit);
void replay_drop_until(struct replay *, uint64_t position);
void replay_rewind(struct replay *);  // for a new stream, which starts with all that is kept
void replay_clear(struct replay *);

// jobs.c and job_frames.c. job.h says what a job is.
void jobs_handle(const struct header *, struct cursor);
void jobs_drop_streams(void);
void jobs_reap(void);
void jobs_watch(struct buffer *pollfds, int *timeout_ms);
void jobs_serve(const struct pollfd *);
void jobs_describe(void);
void jobs_shrink(void);
bool jobs_pid_awaits_reader(pid_t);

// spawn.c
struct child { pid_t pid; int input, output[2], report; };
struct spawn_request { uint32_t flags, rows, columns; char *user; struct cursor rest; };
bool spawn(const struct spawn_request *, struct child *);

// users.c
struct user { uid_t uid; gid_t gid, groups[256]; int group_count; char *name, *home; };
bool user_find(const char *spec, struct user *);
const char *user_name(uid_t);
const char *group_name(gid_t);
char *user_path(const struct user *, const char *path);

// capabilities.c
enum { MARK_CAPABILITY = CAP_BLOCK_SUSPEND };
bool limit_capabilities(uint32_t flags);
bool become_user(const struct user *, uint32_t flags);

// seal.c
#define SEALED_STORE "sys/.aenv-sealed"
bool enter_sealed_view(void);

// guest_processes.c
void kill_guest_processes(bool only_sealed);

// changes.c
int changes_main(char **layers);
int open_in(int folder, const char *name, int flags);
bool has_same_rights(const struct stat *, const struct stat *);
bool may_have_same_content(const struct stat *, const struct stat *);
bool has_same_bytes(int one, int other);

// hard_links.c. `changed_link` gives the name in overlayfs's index of a lower file that was found, or NULL.
bool find_changed_links(int index, const int *layers, int count, uint64_t since);
const char *changed_link(int layer, uint32_t inode);

// helper.c: what the operations that run in a forked helper share.
typedef void helper_fn(const struct user *, struct cursor *);
typedef void entry_fn(const char *path, const char *name);
_Noreturn void helper_run(const struct user *, struct cursor *);
_Noreturn void fail(const char *path);
void emit(struct buffer *record);
void emit_flush(void);
void put_xattrs(struct buffer *, const char *path, bool all);
bool put_info(struct buffer *, const char *path);
void emit_info(const char *path);
void make_parents(const struct user *, const char *path);
char *join(const char *folder, const char *name);
int is_real_entry(const struct dirent *);
bool for_each_entry(const char *folder, const char *folder_name, entry_fn *);
void require_regular(const struct stat *, const char *path);
void copy_bytes(int from, int to, uint64_t length, const char *path);
void wait_for_writer(int fd);                    // in write.c
bool remove_tree(int parent, const char *name);  // in files.c

// temp_files.c: a temporary file holds an upload until the whole upload has arrived. A helper has
// at most one, which is removed when the helper fails or gets SIGTERM.
#define TEMP_FOLDER "/.aenv-uploads"
extern char temp_path[];
int open_temp_file(void);
const char *temp_path_beside(const char *path);
void remove_temp_file(void);
void remove_stale_temp_files(void);

helper_fn helper_stat, helper_list, helper_mkdir, helper_move, helper_remove, helper_read, helper_write;
helper_fn helper_match, helper_pack, helper_tree, helper_unpack, helper_ensure_files, helper_watch, helper_forward;
helper_fn helper_share_ports, helper_guard, helper_seal, helper_unseal, helper_examine, helper_unlink;
helper_fn helper_count, helper_hold, helper_volume;

// relay.c
int relay_main(char **cgroup_files);
void relay(int first, int second);
int dial(const void *address, size_t size);
